//! WMT's test sets: SGML until 2020, NIST's XML of the same shape, and WMT's own XML since.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::LazyLock;

use lockstep_spec::setting::{BLEU_REF, BLEU_SOURCE};
use regex::Regex;

use super::xml::{Element, Xml};
use super::{Format, Reader, Record, Role, SideChoice, join_lines};
use crate::language::language_match;
use crate::space::trim;
use crate::test_texts::Budget;
use crate::{Error, LineReader, read_text_file};

const MOST_VERSIONS: usize = 1000;

/// The source, one translator's references, or one system's translations.
pub(crate) struct Version {
    pub role: Role,
    pub name: String,
    pub segments: Vec<Segment>,
}

#[derive(Clone)]
pub(crate) struct Segment {
    /// Its document's id and its own.
    pub id: String,
    pub line: u64,
    pub text: String,
}

/// The versions of one file, as they are read.
struct Document {
    file: String,
    versions: Vec<Version>,
    budget: Budget,
    role: Role,
    /// Of the present set, and of its present document.
    names: [String; 2],
    document: String,
}

impl Document {
    fn new(file: String) -> Self {
        let names = Default::default();
        Self {
            file,
            versions: Vec::new(),
            budget: Budget::default(),
            role: Role::Reference,
            names,
            document: String::new(),
        }
    }

    fn enter<'a>(&mut self, tag: &str, attribute: impl Fn(&str) -> Option<&'a str>) {
        let first = |names: &[&str]| names.iter().find_map(|name| attribute(name)).unwrap_or_default().to_owned();
        self.role = match tag {
            "srcset" | "src" => Role::Source,
            "refset" | "ref" => Role::Reference,
            "tstset" | "hyp" => Role::Translation,
            "doc" => {
                self.document = first(&["docid", "id"]);
                self.names[1] = first(&["sysid"]);
                return;
            }
            _ => return,
        };
        self.names[0] = first(&["refid", "sysid", "translator", "system"]);
    }

    fn add(&mut self, id: Option<&str>, line: u64, mut text: String) -> Result<(), Error> {
        let id = format!("{} {}", self.document, id.unwrap_or_default());
        self.budget.spend(&self.file, text.len() + id.len())?;
        join_lines(&mut text);
        let name = if self.role == Role::Source { String::new() } else { self.names.concat() };
        let known = self.versions.iter().position(|version| version.role == self.role && version.name == name);
        if known.is_none() && self.versions.len() == MOST_VERSIONS {
            return Err(Error::TooLarge {
                file: self.file.clone(),
                limit: format!("{MOST_VERSIONS} translations of its text"),
            });
        }
        let index = known.unwrap_or_else(|| {
            self.versions.push(Version { role: self.role, name, segments: Vec::new() });
            self.versions.len() - 1
        });
        self.versions[index].segments.push(Segment { id, line, text: trim(&text).into() });
        Ok(())
    }
}

pub(crate) fn versions(path: &Path, format: Format, choice: &SideChoice) -> Result<Vec<Version>, Error> {
    let file = LineReader::name_of(path);
    let versions =
        if format == Format::Sgml { read_sgml(&read_text_file(path)?, &file)? } else { read_xml(path, choice)? };
    if versions.is_empty() {
        return Err(Error::BadFile(format!(
            "{file} has no <seg>; if it has one sentence a line, give it another extension"
        )));
    }
    Ok(versions)
}

/// The sentences of a test set in SGML. `file` is for messages.
pub fn sgml_segments(text: &str, file: &str) -> Result<Vec<String>, Error> {
    Ok(read_sgml(text, file)?.into_iter().flat_map(|version| version.segments).map(|segment| segment.text).collect())
}

/// No XML parser takes these files, whose text has bare `&` and `<`. Entities stay as they are, as in sacreBLEU.
fn read_sgml(text: &str, file: &str) -> Result<Vec<Version>, Error> {
    static TAG: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?i)<(srcset|refset|tstset|doc|/?seg)(\s[^<>]*)?>").expect("it is valid"));
    static ATTRIBUTE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"(\w+)\s*=\s*(?:"([^"]*)"|'([^']*)'|(\S+))"#).expect("it is valid"));
    let unclosed = |line| Error::BadFile(format!("{file}, line {line}: <seg> and </seg> do not match; mend the file"));

    let mut document = Document::new(file.into());
    let mut line = 1;
    let mut counted = 0;
    // The open segment's id, line and start.
    let mut open = None;
    for tag in TAG.captures_iter(text) {
        let whole = tag.get(0).expect("it matched");
        line += text[counted..whole.start()].matches('\n').count() as u64;
        counted = whole.start();
        let attributes = tag.get(2).map_or("", |attributes| attributes.as_str());
        let attribute = |name: &str| {
            let found = ATTRIBUTE.captures_iter(attributes).find(|found| found[1].eq_ignore_ascii_case(name))?;
            Some(found.iter().skip(2).flatten().next()?.as_str())
        };
        match (tag[1].to_lowercase().as_str(), open.take()) {
            ("seg", None) if attributes.ends_with('/') => document.add(attribute("id"), line, String::new())?,
            ("seg", None) => open = Some((attribute("id"), line, whole.end())),
            ("/seg", Some((id, line, start))) => document.add(id, line, text[start..whole.start()].into())?,
            ("/seg", None) => return Err(unclosed(line)),
            (_, Some((_, line, _))) => return Err(unclosed(line)),
            (name, None) => document.enter(name, attribute),
        }
    }
    open.map_or(Ok(document.versions), |(_, line, _)| Err(unclosed(line)))
}

fn read_xml(path: &Path, choice: &SideChoice) -> Result<Vec<Version>, Error> {
    let roots = ["dataset", "mteval", "srcset", "refset", "tstset"];
    let (mut xml, root) = Xml::open(path, &roots, "a test set of WMT's or NIST's")?;
    let mut document = Document::new(xml.name.clone());
    let [asked_source, asked] = choice.asked_languages();
    let mut languages = BTreeSet::new();
    let mut is_in_test_suite = false;
    let mut is_wanted = true;
    let mut next = Some(root);
    while let Some(element) = next {
        match element.name.as_str() {
            "doc" => is_in_test_suite = element.attribute("testsuite").is_some(),
            "src" => {
                let mut own = BTreeSet::new();
                if !suits(&element, asked_source.as_deref(), &mut own) {
                    return Err(choice.unclear(&xml.name, "source language", own));
                }
                is_wanted = true;
            }
            "supplemental" => is_wanted = false,
            "ref" | "hyp" => is_wanted = suits(&element, asked.as_deref(), &mut languages),
            _ => {}
        }
        if element.name != "seg" {
            document.enter(&element.name, |name| element.attribute(name));
        } else if is_wanted && !is_in_test_suite {
            let segment = xml.fill(element)?;
            document.add(segment.attribute("id"), segment.line, segment.text())?;
        }
        next = xml.next_start()?;
    }
    let has_only_sources = document.versions.iter().all(|version| version.role == Role::Source);
    if asked.is_none() && languages.len() > 1 || has_only_sources && !languages.is_empty() {
        return Err(choice.unclear(&xml.name, "target languages", languages));
    }
    Ok(document.versions)
}

fn suits(version: &Element, asked: Option<&str>, languages: &mut BTreeSet<String>) -> bool {
    let Some(language) = version.attribute("lang").or(version.attribute("language")) else { return true };
    if languages.len() < MOST_VERSIONS {
        languages.insert(language.into());
    }
    asked.is_none_or(|asked| language_match(asked, language).is_some())
}

/// Gives every version the segments of the source, or else of the first reference. As in sacreBLEU, a missing one is
/// blank, and those that have no reference are left out. Returns how many are.
pub(crate) fn align(versions: &mut [Version]) -> usize {
    let with_role = |role| versions.iter().filter(move |version| version.role == role);
    let referenced = with_role(Role::Reference).flat_map(|version| &version.segments);
    let referenced = BTreeSet::from_iter(referenced.filter(|it| !it.text.is_empty()).map(|it| it.id.clone()));
    let Some(leading) = with_role(Role::Source).chain(with_role(Role::Reference)).next() else { return 0 };
    let mut order = leading.segments.clone();
    let count = order.len();
    if versions.len() == 1 || BTreeSet::from_iter(order.iter().map(|segment| &segment.id)).len() < count {
        return 0;
    }
    if leading.role == Role::Source && !referenced.is_empty() {
        order.retain(|segment| referenced.contains(&segment.id));
    }
    for version in versions {
        let mut own = HashMap::<_, _>::from_iter(version.segments.drain(..).map(|segment| (segment.id, segment.text)));
        let in_place =
            |leader: &Segment| Segment { text: own.remove(&leader.id).unwrap_or_default(), ..leader.clone() };
        version.segments = order.iter().map(in_place).collect();
    }
    count - order.len()
}

/// A file that holds both sides.
pub(super) fn records(path: &Path, choice: &SideChoice) -> Result<std::vec::IntoIter<Record>, Error> {
    let mut versions = versions(path, Format::WmtXml, choice)?;
    let untranslated = align(&mut versions);
    let references = Vec::from_iter(versions.iter().filter(|version| version.role == Role::Reference));
    let source = versions.iter().find(|version| version.role == Role::Source);
    let matches = |source: &&Version| references.iter().all(|it| it.segments.len() == source.segments.len());
    let Some(source) = source.filter(matches).filter(|_| !references.is_empty()) else {
        return Err(Error::BadFile(format!(
            "{} does not hold both sources and their references; pass two files as {BLEU_SOURCE} and {BLEU_REF}",
            LineReader::name_of(path)
        )));
    };
    let record = |(index, segment): (usize, &Segment)| Record {
        line: segment.line,
        source: segment.text.clone(),
        targets: references.iter().map(|reference| reference.segments[index].text.clone()).collect(),
    };
    let dropped = std::iter::repeat_with(Record::default).take(untranslated);
    Ok(Vec::from_iter(source.segments.iter().enumerate().map(record).chain(dropped)).into_iter())
}

impl Reader for std::vec::IntoIter<Record> {
    fn next_record(&mut self) -> Result<Option<Record>, Error> {
        Ok(self.next())
    }
}
