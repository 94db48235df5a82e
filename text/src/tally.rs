//! Counting the pairs that are kept and dropped, and their lengths.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_spec::DecodeOptions;
use lockstep_spec::setting::EXTRA_DECODE_LENGTH;

use crate::corpus::Pair;
use crate::raw_corpus::RawPair;
use crate::report::{Dropped, Report};
use crate::spool::Sentence;

const PLACES_SHOWN: u64 = 3;
const CHARACTERS_SHOWN: usize = 40;
const PERCENTILES: [u64; 4] = [50, 90, 99, 100];

#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) report: Report,
    /// For each side, the number of kept sentences of each length.
    lengths: [Vec<u64>; 2],
    /// The same for [`Pair::extra_length`].
    extra_lengths: Vec<u64>,
    tag_ids: BTreeSet<u32>,
    has_untagged_source: bool,
    /// For each reason, the first pairs that were dropped.
    places: BTreeMap<Dropped, Vec<String>>,
}

impl Tally {
    pub(crate) fn keep(&mut self, pair: Pair, is_tagged: bool) {
        self.report.kept += 1;
        self.report.source_tokens += pair.source.len() as u64;
        self.report.target_tokens += pair.target.len() as u64;
        for (counts, length) in self.lengths.iter_mut().zip([pair.source.len(), pair.target.len()]) {
            self.report.longest = self.report.longest.max(length);
            count(counts, length);
        }
        count(&mut self.extra_lengths, pair.extra_length());
        self.tag_ids.extend(is_tagged.then_some(pair.source[0]));
        self.has_untagged_source |= !is_tagged;
    }

    pub(crate) fn source_tag_ids(&self) -> Vec<u32> {
        self.tag_ids.iter().copied().filter(|_| !self.has_untagged_source).collect()
    }

    /// One pair in a hundred may be too long for the search, since corpora hold such noise.
    pub(crate) fn length_warning(&self) -> Option<String> {
        let default = DecodeOptions::default().extra_decode_length;
        let needed = percentile(&self.extra_lengths, 99);
        (needed > default).then(|| {
            format!(
                "{} of {} targets are over {default} tokens longer than their sources, which is where translations are \
                 cut by default; translate and evaluate with {EXTRA_DECODE_LENGTH} {}",
                self.extra_lengths[default + 1..].iter().sum::<u64>(),
                self.report.kept,
                (needed + needed / 4).next_multiple_of(10)
            )
        })
    }

    pub(crate) fn leave_out(&mut self, pair: &RawPair, reason: Dropped) {
        *self.report.count_mut(reason) += 1;
        if *self.report.count_mut(reason) <= PLACES_SHOWN && reason != Dropped::HeldOut {
            self.places.entry(reason).or_default().push(place(pair, reason));
        }
    }

    pub(crate) fn details(&self) -> Vec<String> {
        let lengths = ["source", "target"].into_iter().zip(&self.lengths).map(|(side, counts)| {
            let [median, most, nearly_all, longest] = PERCENTILES.map(|percent| percentile(counts, percent));
            format!("{side} tokens: median {median}, 90% {most}, 99% {nearly_all}, longest {longest}")
        });
        let dropped =
            self.places.iter().map(|(reason, places)| format!("the first {}: {}", reason.reason(), places.join(", ")));
        lengths.chain(dropped).collect()
    }
}

/// The line of the side that is at fault. A length in tokens is not known here, so it names both. Noise is shown by its start.
fn place(pair: &RawPair, reason: Dropped) -> String {
    if let [Sentence::Text(source), Sentence::Text(target)] = pair.sides.each_ref().map(|side| &side.sentence)
        && Dropped::NOISE.contains(&reason)
    {
        let [source, target] = [source, target].map(|text| String::from_iter(text.chars().take(CHARACTERS_SHOWN)));
        return format!("{} line {} ({source:?}, {target:?})", pair.sides[0].file, pair.sides[0].line);
    }
    let at_fault = pair.sides.iter().find(|side| match reason {
        Dropped::Blank => side.sentence.bytes().is_empty(),
        Dropped::InvalidUtf8 => side.sentence == Sentence::Skipped(reason),
        Dropped::TooLong | Dropped::OverBudget => side.sentence == Sentence::Cut,
        _ => false,
    });
    let mut lines = match at_fault {
        Some(side) => vec![side],
        None => Vec::from_iter(&pair.sides),
    };
    lines.dedup_by_key(|side| (side.file, side.line));
    Vec::from_iter(lines.iter().map(|side| format!("{} line {}", side.file, side.line))).join(" or ")
}

fn count(counts: &mut Vec<u64>, length: usize) {
    counts.resize(counts.len().max(length + 1), 0);
    counts[length] += 1;
}

/// The least length that `percent` of the sentences do not exceed.
fn percentile(counts: &[u64], percent: u64) -> usize {
    let wanted = (counts.iter().sum::<u64>() * percent).div_ceil(100);
    let mut seen = 0;
    let is_enough = |count: &u64| {
        seen += count;
        seen >= wanted
    };
    counts.iter().position(is_enough).unwrap_or(0)
}
