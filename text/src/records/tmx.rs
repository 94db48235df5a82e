//! TMX 1.4: each `tu` has a `tuv` for each of its languages.

use std::collections::HashMap;
use std::path::Path;

use super::xml::{Element, Xml};
use super::{Reader, Record, SideChoice, bad_record};
use crate::Error;
use crate::language::language_match;

const MOST_LANGUAGES: usize = 1000;
/// The header's source language, if any of a unit's may be.
const ANY_LANGUAGE: &str = "*all*";

pub(super) struct Tmx {
    xml: Xml,
    choice: SideChoice,
    /// One that was not asked for is the header's source language, or the only other that the file has.
    wanted: [Option<String>; 2],
    is_inferred: [bool; 2],
    /// Each language so far, with how well it suits each side.
    languages: HashMap<String, [Option<u8>; 2]>,
    has_pair: bool,
}

impl Tmx {
    pub fn open(path: &Path, choice: &SideChoice) -> Result<Self, Error> {
        let (xml, _) = Xml::open(path, &["tmx"], "TMX")?;
        let wanted = choice.asked_languages();
        Ok(Self {
            xml,
            choice: choice.clone(),
            wanted,
            is_inferred: [false; 2],
            languages: HashMap::new(),
            has_pair: false,
        })
    }

    fn record(&mut self, unit: &Element) -> Result<Record, Error> {
        let variants = unit.elements().filter(|element| element.name == "tuv");
        let variants = Vec::from_iter(variants.map(|tuv| (tuv.attribute("lang").unwrap_or_default(), tuv)));
        let suitability = Vec::from_iter(variants.iter().map(|(language, _)| self.suitability(language)));
        let suits_neither = suitability.contains(&[None; 2]);
        if self.wanted == [None, None] || suits_neither && self.is_inferred.contains(&true) {
            return Err(self.unclear());
        }
        let mut sides = [String::new(), String::new()];
        for (side, text) in sides.iter_mut().enumerate() {
            // A variant belongs to the side that it suits better.
            let rank =
                |index: usize| suitability[index][side].filter(|&rank| Some(rank) >= suitability[index][1 - side]);
            let Some(best) = (0..variants.len()).filter_map(rank).max() else { continue };
            match Vec::from_iter((0..variants.len()).filter(|&index| rank(index) == Some(best)))[..] {
                [index] if suitability[index][0] != suitability[index][1] => {
                    *text = variants[index].1.child("seg").map(Element::text).unwrap_or_default();
                }
                [first, second, ..] if variants[first].0 == variants[second].0 => {
                    let problem = format!("the unit has two texts in {}; keep one", variants[first].0);
                    return Err(bad_record(&self.xml.name, unit.line, problem));
                }
                _ => return Err(self.unclear()),
            }
        }
        self.has_pair |= sides.iter().all(|side| !side.is_empty());
        Ok(Record::new(unit.line, sides))
    }

    fn suitability(&mut self, language: &str) -> [Option<u8>; 2] {
        if let Some(&known) = self.languages.get(language) {
            return known;
        }
        let mut ranks = self.wanted.each_ref().map(|wanted| language_match(wanted.as_ref()?, language));
        if let ([None, None], [Some(_), None] | [None, Some(_)]) = (ranks, &self.wanted) {
            let open = usize::from(self.wanted[1].is_none());
            self.wanted[open] = Some(language.into());
            self.is_inferred[open] = true;
            ranks[open] = language_match(language, language);
        }
        if self.languages.len() < MOST_LANGUAGES {
            self.languages.insert(language.into(), ranks);
        }
        ranks
    }

    fn unclear(&self) -> Error {
        let mut languages = Vec::from_iter(self.languages.keys());
        languages.sort();
        self.choice.unclear(&self.xml.name, "languages", languages)
    }
}

impl Reader for Tmx {
    fn next_record(&mut self) -> Result<Option<Record>, Error> {
        while let Some(element) = self.xml.next_start()? {
            match element.name.as_str() {
                "header" if self.wanted == [None, None] => {
                    self.wanted[0] = element.attribute("srclang").filter(|&it| it != ANY_LANGUAGE).map(String::from);
                }
                "tu" => return self.xml.fill(element).and_then(|unit| self.record(&unit)).map(Some),
                _ => {}
            }
        }
        if self.has_pair || self.languages.is_empty() { Ok(None) } else { Err(self.unclear()) }
    }
}
