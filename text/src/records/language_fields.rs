//! Files that hold several language pairs, and name each record's in fields such as `src_lang` and `tgt_lang`.

use std::collections::BTreeSet;

use super::SideChoice;
use crate::Error;
use crate::language::{language_match, lowercase_words};

const MOST_LANGUAGE_PAIRS: usize = 1000;

/// The side whose language a field of this name gives.
pub(super) fn side_named_by(name: &str) -> Option<usize> {
    if !name.contains("lang") && !name.contains("Lang") && !name.contains("LANG") {
        return None;
    }
    let name = lowercase_words(name).concat();
    let name = name.strip_suffix("code").unwrap_or(&name);
    match name.strip_suffix("language").or(name.strip_suffix("lang"))? {
        "source" | "src" => Some(0),
        "target" | "tgt" | "trg" => Some(1),
        _ => None,
    }
}

/// Where the two fields are among `names`.
pub(super) fn language_fields(names: &[String]) -> [Option<usize>; 2] {
    [0, 1].map(|side| names.iter().position(|name| side_named_by(name) == Some(side)))
}

pub(super) struct LanguageFilter {
    file: String,
    choice: SideChoice,
    asked: [Option<String>; 2],
    seen: BTreeSet<String>,
    has_wanted: bool,
}

impl LanguageFilter {
    pub fn new(file: &str, choice: &SideChoice) -> Self {
        let asked = choice.asked_languages();
        Self { file: file.into(), choice: choice.clone(), asked, seen: BTreeSet::new(), has_wanted: false }
    }

    pub fn wants(&mut self, languages: [Option<&str>; 2]) -> Result<bool, Error> {
        let languages = languages.map(|language| language.map(str::trim).filter(|language| !language.is_empty()));
        let [source, Some(target)] = languages else { return Ok(true) };
        if self.seen.len() < MOST_LANGUAGE_PAIRS {
            self.seen.insert(source.map_or(target.into(), |source| format!("{source} to {target}")));
        }
        if self.asked[1].is_none() && self.choice.columns.is_none() && self.seen.len() > 1 {
            return Err(self.unclear());
        }
        let suits = |(asked, own): (&Option<String>, Option<&str>)| {
            asked.as_ref().zip(own).is_none_or(|(asked, own)| language_match(asked, own).is_some())
        };
        let is_wanted = self.asked.iter().zip(languages).all(suits);
        self.has_wanted |= is_wanted;
        Ok(is_wanted)
    }

    /// At the file's end, refuses one that had only other languages.
    pub fn finish(&self) -> Result<(), Error> {
        if self.has_wanted || self.seen.is_empty() { Ok(()) } else { Err(self.unclear()) }
    }

    fn unclear(&self) -> Error {
        self.choice.unclear(&self.file, "languages", &self.seen)
    }
}
