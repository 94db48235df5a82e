//! What became of a corpus's pairs.

use std::fmt;

use lockstep_spec::is_default;
use lockstep_spec::setting::{BATCH_SIZE, CLEAN, MAX_LENGTH, SKIP_BAD_LINES, SKIP_INVALID_UTF8, VALIDATION_PAIRS};
use serde::{Deserialize, Serialize};

/// Why a pair is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Dropped {
    Blank,
    TooLong,
    OverBudget,
    InvalidUtf8,
    HeldOut,
    BadRecord,
    Untranslated,
    InTestSet,
    Copy,
    WrongScript,
    LengthRatio,
    Duplicate,
    NearDuplicate,
}

impl Dropped {
    const UNFIT: [Self; 7] = [
        Self::Blank,
        Self::TooLong,
        Self::OverBudget,
        Self::InvalidUtf8,
        Self::HeldOut,
        Self::BadRecord,
        Self::Untranslated,
    ];
    /// What cleaning drops, in the order in which it asks.
    pub(crate) const NOISE: [Self; 6] =
        [Self::InTestSet, Self::Copy, Self::WrongScript, Self::LengthRatio, Self::Duplicate, Self::NearDuplicate];

    /// It follows a count.
    pub(crate) fn reason(self) -> String {
        match self {
            Self::Blank => "with a blank side".into(),
            Self::TooLong => format!("longer than {MAX_LENGTH}"),
            Self::OverBudget => format!("longer than {BATCH_SIZE}"),
            Self::InvalidUtf8 => "with invalid UTF-8".into(),
            Self::HeldOut => format!("held out by {VALIDATION_PAIRS}"),
            Self::BadRecord => "on bad lines".into(),
            Self::Untranslated => "untranslated".into(),
            Self::InTestSet => "in a test set".into(),
            Self::Copy => "copies of the source".into(),
            Self::WrongScript => "in the wrong script".into(),
            Self::LengthRatio => "with an absurd length ratio".into(),
            Self::Duplicate => "duplicates".into(),
            Self::NearDuplicate => "near duplicates".into(),
        }
    }
}

/// What became of the pairs. A dropped pair counts under one reason: the first of unreadable, noise, held out, blank,
/// too long and over budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub kept: u64,
    pub blank: u64,
    pub too_long: u64,
    pub over_budget: u64,
    pub invalid_utf8: u64,
    /// The validation pairs, and all others with their sources.
    #[serde(default, skip_serializing_if = "is_default")]
    pub held_out: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub bad_records: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub untranslated: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub in_test_set: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub copies: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub wrong_script: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub length_ratio: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub duplicates: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub near_duplicates: u64,
    pub source_tokens: u64,
    pub target_tokens: u64,
    /// The longest side of a kept pair.
    pub longest: usize,
    /// Some tagged source has other ids than its tag and its text have when each is encoded alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub joins_tags: bool,
}

impl Report {
    pub(crate) fn count_mut(&mut self, reason: Dropped) -> &mut u64 {
        match reason {
            Dropped::Blank => &mut self.blank,
            Dropped::TooLong => &mut self.too_long,
            Dropped::OverBudget => &mut self.over_budget,
            Dropped::InvalidUtf8 => &mut self.invalid_utf8,
            Dropped::HeldOut => &mut self.held_out,
            Dropped::BadRecord => &mut self.bad_records,
            Dropped::Untranslated => &mut self.untranslated,
            Dropped::InTestSet => &mut self.in_test_set,
            Dropped::Copy => &mut self.copies,
            Dropped::WrongScript => &mut self.wrong_script,
            Dropped::LengthRatio => &mut self.length_ratio,
            Dropped::Duplicate => &mut self.duplicates,
            Dropped::NearDuplicate => &mut self.near_duplicates,
        }
    }

    fn dropped(mut self) -> impl Iterator<Item = (u64, Dropped)> {
        Dropped::UNFIT.into_iter().chain(Dropped::NOISE).map(move |reason| (*self.count_mut(reason), reason))
    }

    /// The pairs that were kept or dropped.
    pub(crate) fn pairs(&self) -> u64 {
        self.dropped().map(|(count, _)| count).fold(self.kept, u64::saturating_add)
    }

    /// For a corpus of which most is dropped.
    pub(crate) fn warning(&self) -> Option<String> {
        let pairs = self.pairs();
        let dropped = pairs - self.kept;
        (dropped > self.kept).then(|| format!("most pairs are dropped, {dropped} of {pairs}; {}", self.remedy()))
    }

    /// What to do about the main reason for dropping pairs.
    pub(crate) fn remedy(&self) -> String {
        match self.dropped().max_by_key(|&(count, _)| count) {
            Some((1.., Dropped::BadRecord)) => return format!("without {SKIP_BAD_LINES}, the first bad line is named"),
            Some((1.., reason)) if Dropped::NOISE.contains(&reason) => {
                return format!("check the corpus and the test sets, or leave out {CLEAN}");
            }
            _ => {}
        }
        let long = self.too_long.saturating_add(self.over_budget);
        if self.held_out > long.max(self.blank).max(self.invalid_utf8) {
            return format!("remove the duplicates, or lower {VALIDATION_PAIRS}");
        }
        if self.invalid_utf8 > long.max(self.blank) {
            return format!("convert the text to UTF-8; without {SKIP_INVALID_UTF8}, its first bad line is named");
        }
        match (self.too_long > 0, self.over_budget > 0) {
            (true, true) if long >= self.blank => format!("raise {MAX_LENGTH} or {BATCH_SIZE}"),
            (true, false) if long >= self.blank => {
                format!("raise {MAX_LENGTH}, or check that each line is one sentence")
            }
            (false, true) if long >= self.blank => format!("raise {BATCH_SIZE}, which counts tokens"),
            _ => "check that both the sources and the targets hold text".into(),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "kept {} of {} pairs", self.kept, self.pairs())?;
        if self.kept > 0 {
            write!(formatter, " ({} source and {} target tokens)", self.source_tokens, self.target_tokens)?;
        }
        let mut lead = "; dropped";
        for (count, reason) in self.dropped().filter(|(count, _)| *count > 0) {
            write!(formatter, "{lead} {count} {}", reason.reason())?;
            lead = ",";
        }
        Ok(())
    }
}

/// What there is to tell beyond the counts.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    pub details: Vec<String>,
    /// Signs of misaligned or swapped files, or of a vocabulary that does not suit them.
    pub warnings: Vec<String>,
    /// The tags that start the sources, if every source has one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub source_tag_ids: Vec<u32>,
}
