//! XLIFF 1.2, whose pairs are `trans-unit`s, and XLIFF 2, whose pairs are `segment`s.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::path::Path;

use super::xml::{Element, Xml};
use super::{Reader, Record, SideChoice};
use crate::Error;
use crate::language::language_match;

const MOST_LANGUAGE_PAIRS: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    AsWritten,
    Reversed,
    OtherLanguages,
}

pub(super) struct Xliff {
    xml: Xml,
    choice: SideChoice,
    /// That of the present `file`.
    direction: Direction,
    language_pairs: BTreeSet<String>,
    has_wanted_unit: bool,
    /// The depth of the enclosing group or file that is not to be translated.
    locked_at: Option<usize>,
    /// The last unit's.
    segments: VecDeque<Record>,
}

impl Xliff {
    pub fn open(path: &Path, choice: &SideChoice) -> Result<Self, Error> {
        let (xml, root) = Xml::open(path, &["xliff"], "XLIFF")?;
        let mut reader = Self {
            xml,
            choice: choice.clone(),
            direction: Direction::AsWritten,
            language_pairs: BTreeSet::new(),
            has_wanted_unit: false,
            locked_at: None,
            segments: VecDeque::new(),
        };
        reader.declare(["srcLang", "trgLang"].map(|name| root.attribute(name)))?;
        Ok(reader)
    }

    fn declare(&mut self, languages: [Option<&str>; 2]) -> Result<(), Error> {
        if languages == [None, None] {
            return Ok(());
        }
        let asked = self.choice.asked_languages();
        let suits = |asked: &Option<String>, own: Option<&str>| Some(language_match(asked.as_ref()?, own?).is_some());
        let straight = [suits(&asked[0], languages[0]), suits(&asked[1], languages[1])];
        let crossed = [suits(&asked[0], languages[1]), suits(&asked[1], languages[0])];
        self.direction = if !straight.contains(&Some(false)) {
            Direction::AsWritten
        } else if crossed.contains(&Some(true)) && !crossed.contains(&Some(false)) {
            Direction::Reversed
        } else {
            Direction::OtherLanguages
        };
        if (languages[1].is_some() || self.direction == Direction::OtherLanguages)
            && self.language_pairs.len() < MOST_LANGUAGE_PAIRS
        {
            self.language_pairs.insert(languages.map(|language| language.unwrap_or("any")).join(" to ").to_lowercase());
        }
        if asked == [None, None] && self.language_pairs.len() > 1 { Err(self.unclear()) } else { Ok(()) }
    }

    fn add(&mut self, line: u64, [source, target]: [String; 2]) {
        self.has_wanted_unit |= self.direction != Direction::OtherLanguages;
        let sides = match self.direction {
            Direction::AsWritten => [source, target],
            Direction::Reversed => [target, source],
            Direction::OtherLanguages => [source, String::new()],
        };
        self.segments.push_back(Record::new(line, sides));
    }

    fn is_translatable(&self, unit: &Element) -> bool {
        unit.attribute("translate").map_or(self.locked_at.is_none(), |translate| translate != "no")
    }

    /// For a file that names its target language only on each target.
    fn is_in_wanted_language(&self, target: &Element) -> bool {
        let asked = &self.choice.asked_languages()[usize::from(self.direction != Direction::Reversed)];
        asked.as_ref().zip(target.attribute("lang")).is_none_or(|(asked, own)| language_match(asked, own).is_some())
    }

    fn add_version_1(&mut self, unit: &Element) {
        let is_done = |target: &&Element| !matches!(target.attribute("state"), Some("new" | "needs-translation"));
        let target = unit.child("target").filter(is_done);
        let target = target.filter(|target| self.is_translatable(unit) && self.is_in_wanted_language(target));
        let sources = marked_segments(unit.child("seg-source"));
        let targets = HashMap::<_, _>::from_iter(marked_segments(target));
        if sources.is_empty() || targets.is_empty() {
            return self.add(unit.line, [text(unit.child("source")), text(target)]);
        }
        for (id, source) in sources {
            self.add(source.line, [source.text(), text(targets.get(id).copied())]);
        }
    }

    fn add_version_2(&mut self, unit: &Element) {
        for segment in unit.elements().filter(|element| element.name == "segment") {
            let [source, target] = ["source", "target"].map(|side| text(segment.child(side)));
            // Tools fill a new segment's target with its source.
            let is_new = segment.attribute("state") == Some("initial") && source == target;
            let is_translated = !is_new && self.is_translatable(unit);
            self.add(segment.line, [source, if is_translated { target } else { String::new() }]);
        }
    }

    fn unclear(&self) -> Error {
        self.choice.unclear(&self.xml.name, "languages", &self.language_pairs)
    }
}

impl Reader for Xliff {
    fn next_record(&mut self) -> Result<Option<Record>, Error> {
        while self.segments.is_empty() {
            let Some(element) = self.xml.next_start()? else {
                let is_missed = !self.has_wanted_unit && self.direction == Direction::OtherLanguages;
                return if is_missed { Err(self.unclear()) } else { Ok(None) };
            };
            let is_locked =
                matches!(element.name.as_str(), "group" | "file") && element.attribute("translate") == Some("no");
            self.locked_at =
                self.locked_at.filter(|&depth| depth < element.depth).or(is_locked.then_some(element.depth));
            match element.name.as_str() {
                "file" => self.declare(["source-language", "target-language"].map(|name| element.attribute(name)))?,
                "trans-unit" => self.xml.fill(element).map(|unit| self.add_version_1(&unit))?,
                "unit" => self.xml.fill(element).map(|unit| self.add_version_2(&unit))?,
                _ => {}
            }
        }
        Ok(self.segments.pop_front())
    }
}

fn text(element: Option<&Element>) -> String {
    element.map(Element::text).unwrap_or_default()
}

/// The sentences into which a CAT tool has cut a paragraph, each with its id.
fn marked_segments(parent: Option<&Element>) -> Vec<(&str, &Element)> {
    let mut segments = Vec::new();
    for element in parent.into_iter().flat_map(Element::elements) {
        match element.attribute("mid").filter(|_| element.attribute("mtype") == Some("seg")) {
            Some(id) => segments.push((id, element)),
            None => segments.extend(marked_segments(Some(element))),
        }
    }
    segments
}
