//! JSON Lines, as Hugging Face and WMT publish them. A field is named by its dotted path, such as `translation.en`.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::path::Path;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::language_fields::{LanguageFilter, side_named_by};
use super::sides::{Fields, Role, SideChoice, is_further_reference};
use super::{Reader, Record, bad_record, too_long};
use crate::space::trim;
use crate::{Error, Line, LineReader};

/// The records whose fields are chosen among, since one may lack some.
const FIRST_RECORDS: usize = 100;
const FIRST_BYTES: usize = 8 << 20;
/// Further fields, such as a long list's, are passed over.
const MOST_FIELDS: usize = 1000;
const LONGEST_PATH_BYTES: usize = 256;

enum Leaf {
    Text(String),
    Null,
    Other,
}

struct Object {
    line: u64,
    /// The records in other languages since the file's start.
    others_before: usize,
    fields: Vec<(String, Leaf)>,
}

pub(super) struct JsonLines {
    objects: Objects,
    first: VecDeque<Result<Object, Error>>,
    source: String,
    /// For each field that was seen, its place among the targets.
    targets: HashMap<String, Option<usize>>,
    target_count: usize,
    takes_all_references: bool,
    /// Records in other languages count as untranslated, but not in a file of one side, which others must match.
    counts_others: bool,
    others_counted: usize,
}

impl JsonLines {
    /// With a `role`, that is the only side which the file needs.
    pub fn open(path: &Path, choice: &SideChoice, role: Option<Role>) -> Result<Self, Error> {
        let lines = LineReader::open(path)?;
        let mut objects = Objects { languages: LanguageFilter::new(lines.name(), choice), others: 0, lines, bytes: 0 };
        let mut first = VecDeque::new();
        let mut names: Vec<String> = Vec::new();
        while first.len() < FIRST_RECORDS && objects.bytes < FIRST_BYTES {
            let Some(object) = objects.next().transpose() else { break };
            for (name, leaf) in object.iter().flat_map(|object| &object.fields) {
                if !matches!(leaf, Leaf::Other) && names.len() < MOST_FIELDS && !names.contains(name) {
                    names.push(name.clone());
                }
            }
            match object {
                Err(error) if error.bad_line().is_none() => return Err(error),
                object => first.push_back(object),
            }
        }
        let fields = Fields::new(&names);
        let is_list = names.first().is_some_and(|name| name == "1");
        let sides = role.map_or_else(|| fields.sides(choice, is_list), |role| fields.one_side(choice, role));
        let mut reader = Self {
            objects,
            first,
            source: String::new(),
            targets: HashMap::new(),
            target_count: 0,
            takes_all_references: false,
            counts_others: role.is_none(),
            others_counted: 0,
        };
        let Some(sides) = sides else { return reader.without_sides(&names, choice) };
        reader.source = if role.is_some() { String::new() } else { names[sides.source].clone() };
        reader.targets = (0..).zip(&sides.targets).map(|(place, &field)| (names[field].clone(), Some(place))).collect();
        reader.target_count = sides.targets.len();
        reader.takes_all_references = sides.takes_all_references;
        Ok(reader)
    }

    /// Only an empty file needs none.
    fn without_sides(mut self, names: &[String], choice: &SideChoice) -> Result<Self, Error> {
        match self.first.pop_front() {
            None => self.objects.languages.finish().map(|()| self),
            Some(Err(error)) if names.is_empty() => Err(error),
            Some(_) => Err(choice.unclear(self.objects.lines.name(), "fields", names)),
        }
    }

    fn place_among_targets(&mut self, name: &str) -> Option<usize> {
        if self.takes_all_references && self.targets.len() < MOST_FIELDS && !self.targets.contains_key(name) {
            let place = is_further_reference(name).then_some(self.target_count);
            self.target_count += usize::from(place.is_some());
            self.targets.insert(name.into(), place);
        }
        *self.targets.get(name)?
    }
}

impl Reader for JsonLines {
    fn layout(&self) -> Option<String> {
        let (target, _) = self.targets.iter().find(|(_, place)| **place == Some(0))?;
        Some(format!("fields `{}` and `{target}`", self.source))
    }

    fn next_record(&mut self) -> Result<Option<Record>, Error> {
        let object = self.first.pop_front().map_or_else(|| self.objects.next(), |first| first.map(Some))?;
        let (line, others) = object
            .as_ref()
            .map_or((self.objects.lines.lines_read() + 1, self.objects.others), |it| (it.line, it.others_before));
        if self.counts_others && self.others_counted < others {
            let line = line - (others - self.others_counted) as u64;
            self.others_counted += 1;
            object.into_iter().for_each(|object| self.first.push_front(Ok(object)));
            return Ok(Some(Record::untranslated(line)));
        }
        let Some(Object { line, fields, .. }) = object else { return Ok(None) };
        let mut record = Record { line, ..Record::default() };
        for (name, leaf) in fields {
            let place = if name == self.source { None } else { self.place_among_targets(&name) };
            record.targets.resize(self.target_count, String::new());
            match (leaf, place) {
                (Leaf::Text(text), Some(place)) => record.targets[place] = text,
                (Leaf::Text(text), None) if name == self.source => record.source = text,
                (Leaf::Other, place) if place == Some(0) || name == self.source => {
                    return Err(bad_record(
                        self.objects.lines.name(),
                        line,
                        format!("`{name}` is no text; make it a string"),
                    ));
                }
                _ => {}
            }
        }
        Ok(Some(record))
    }
}

/// The objects that are in the wanted languages.
struct Objects {
    lines: LineReader,
    languages: LanguageFilter,
    /// The records so far that were in other languages.
    others: usize,
    /// Of the lines that were not passed over.
    bytes: usize,
}

impl Objects {
    fn next(&mut self) -> Result<Option<Object>, Error> {
        while let Some(Line { number, text, cut }) = self.lines.next().transpose()? {
            if number == 1 && is_one_document(&text) {
                let name = self.lines.name();
                return Err(Error::BadFile(format!(
                    "{name} is one JSON document, where each line must be a record; convert it with `jq -c '.[]'`"
                )));
            }
            if cut {
                // The rest of that line may take long to pass over.
                self.bytes = FIRST_BYTES;
                return Err(too_long(self.lines.name(), number));
            }
            if trim(&text).is_empty() {
                continue;
            }
            let fields = flatten(&text).map_err(|error| {
                let message = error.to_string();
                let cause = message.split(" at line ").next().unwrap_or_default();
                let problem = format!("the JSON is invalid at column {} ({cause}); mend the line", error.column());
                bad_record(self.lines.name(), number, problem)
            })?;
            if self.languages.wants(languages_in(&fields))? {
                self.bytes = self.bytes.saturating_add(text.len());
                return Ok(Some(Object { line: number, others_before: self.others, fields }));
            }
            self.others += 1;
        }
        Ok(None)
    }
}

fn languages_in(fields: &[(String, Leaf)]) -> [Option<&str>; 2] {
    let mut languages = [None; 2];
    for (name, leaf) in fields {
        if let (Some(side), Leaf::Text(language)) = (side_named_by(name), leaf) {
            languages[side] = Some(language.as_str());
        }
    }
    languages
}

fn is_one_document(first_line: &str) -> bool {
    let line = trim(first_line);
    ["[", "{"].contains(&line) || line.strip_prefix('[').is_some_and(|rest| trim(rest).starts_with('{'))
}

/// The values that hold no others, in the order in which they are written.
fn flatten(json: &str) -> Result<Vec<(String, Leaf)>, serde_json::Error> {
    let mut fields = Vec::new();
    let mut parser = serde_json::Deserializer::from_str(json);
    Flatten { path: String::new(), fields: &mut fields }.deserialize(&mut parser)?;
    parser.end().map(|()| fields)
}

struct Flatten<'a> {
    path: String,
    fields: &'a mut Vec<(String, Leaf)>,
}

impl Flatten<'_> {
    fn within(&mut self, key: impl fmt::Display) -> Flatten<'_> {
        let dot = if self.path.is_empty() { "" } else { "." };
        let mut path = format!("{}{dot}{key}", self.path);
        while path.len() > LONGEST_PATH_BYTES {
            path.pop();
        }
        Flatten { path, fields: self.fields }
    }

    fn leaf<E: de::Error>(self, leaf: Leaf) -> Result<(), E> {
        if self.path.is_empty() {
            return Err(E::custom("a record must be an object or a list"));
        }
        // A list of numbers must not crowd out the text after it.
        if self.fields.len() < if matches!(leaf, Leaf::Text(_)) { 100 * MOST_FIELDS } else { MOST_FIELDS } {
            self.fields.push((self.path, leaf));
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Flatten<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Flatten<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.leaf(Leaf::Text(text.into()))
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.leaf(Leaf::Null)
    }

    fn visit_bool<E: de::Error>(self, _: bool) -> Result<(), E> {
        self.leaf(Leaf::Other)
    }

    fn visit_i64<E: de::Error>(self, _: i64) -> Result<(), E> {
        self.leaf(Leaf::Other)
    }

    fn visit_u64<E: de::Error>(self, _: u64) -> Result<(), E> {
        self.leaf(Leaf::Other)
    }

    fn visit_f64<E: de::Error>(self, _: f64) -> Result<(), E> {
        self.leaf(Leaf::Other)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        let mut number = 1;
        while items.next_element_seed(self.within(number))?.is_some() {
            number += 1;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<(), A::Error> {
        while let Some(key) = entries.next_key::<String>()? {
            entries.next_value_seed(self.within(key))?;
        }
        Ok(())
    }
}
