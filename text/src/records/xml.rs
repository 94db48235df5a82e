//! XML as a stream of start tags, of which a reader takes some whole. No DTD is read, so no entity that one declares is
//! ever fetched or expanded.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;

use quick_xml::escape::resolve_xml_entity;
use quick_xml::events::{BytesStart, Event};
use quick_xml::{Reader, XmlVersion};

use super::bad_record;
use crate::format::{Stream, text_stream};
use crate::{Error, LineReader};

const MOST_DEPTH: usize = 100;
const MOST_UNIT_MEBIBYTES: usize = 4;
/// For one tag or text outside the units. An XLIFF file may hold its original document.
const MOST_OTHER_MEBIBYTES: usize = 64;

pub(super) struct Element {
    /// Without its namespace, as the attributes' names are.
    pub name: String,
    pub line: u64,
    /// The root's is 1.
    pub depth: usize,
    attributes: Vec<(String, String)>,
    children: Vec<Node>,
}

enum Node {
    Text(String),
    Element(Element),
}

impl Element {
    pub fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    pub fn elements(&self) -> impl Iterator<Item = &Self> {
        self.children.iter().filter_map(|node| if let Node::Element(element) = node { Some(element) } else { None })
    }

    pub fn child(&self, name: &str) -> Option<&Self> {
        self.elements().find(|element| element.name == name)
    }

    /// The text within. These inline codes hold the original document's markup, and any others hold text.
    pub fn text(&self) -> String {
        let piece = |node: &Node| match node {
            Node::Text(text) => text.clone(),
            Node::Element(code) => match code.name.as_str() {
                _ if code.is_line_break() => "\n".into(),
                // Trados keeps the text that a reviewer has deleted.
                "mrk" if code.attribute("mtype") == Some("x-sdl-deleted") => String::new(),
                "bpt" | "ept" | "it" | "ph" | "ut" => String::new(),
                // XLIFF 2 spells a character so if XML forbids it.
                "cp" => String::from_iter(
                    code.attribute("hex").and_then(|hex| char::from_u32(u32::from_str_radix(hex, 16).ok()?)),
                ),
                _ => code.text(),
            },
        };
        self.children.iter().map(piece).collect()
    }

    fn is_line_break(&self) -> bool {
        let kind = ["ctype", "subType", "type"].into_iter().find_map(|name| self.attribute(name));
        matches!(kind, Some("lb" | "xlf:lb")) || self.name == "ph" && self.text().to_lowercase().starts_with("<br")
    }
}

pub(super) struct Xml {
    pub name: String,
    reader: Reader<Metered>,
    buffer: Vec<u8>,
    depth: usize,
}

enum Token {
    Start(Element),
    Text(String),
    UnknownEntity(String),
    End,
    Other,
    Finished,
}

impl Xml {
    /// Also returns the root, which must have one of the names in `roots`. `format` is for messages.
    pub fn open(path: &Path, roots: &[&str], format: &str) -> Result<(Self, Element), Error> {
        let name = LineReader::name_of(path);
        let stream = text_stream(File::open(path).map_err(Error::reading(path))?, &name)?;
        let mut reader = Reader::from_reader(Metered { stream, line: 1, used: 0, most_mebibytes: 0 });
        reader.config_mut().expand_empty_elements = true;
        reader.config_mut().allow_dangling_amp = true;
        let mut xml = Self { name, reader, buffer: Vec::new(), depth: 0 };
        match xml.next_start()? {
            Some(root) if roots.contains(&root.name.as_str()) => Ok((xml, root)),
            root => {
                let start = root.map_or("it has no element".into(), |root| format!("its root is <{}>", root.name));
                Err(Error::BadFile(format!(
                    "{} is not {format}: {start}; give it the extension of its format",
                    xml.name
                )))
            }
        }
    }

    /// The next element, without what it holds.
    pub fn next_start(&mut self) -> Result<Option<Element>, Error> {
        loop {
            self.reader.get_mut().allow(MOST_OTHER_MEBIBYTES);
            match self.token()? {
                Token::Start(element) => return Ok(Some(element)),
                Token::Finished => return Ok(None),
                _ => {}
            }
        }
    }

    /// Reads what the last start tag holds.
    pub fn fill(&mut self, unit: Element) -> Result<Element, Error> {
        self.reader.get_mut().allow(MOST_UNIT_MEBIBYTES);
        let mut unknown_entity = None;
        let mut open = vec![unit];
        loop {
            let node = match self.token()? {
                Token::Start(element) => {
                    open.push(element);
                    continue;
                }
                Token::UnknownEntity(entity) => {
                    unknown_entity.get_or_insert((entity, self.reader.get_ref().line));
                    continue;
                }
                Token::Other => continue,
                Token::Text(text) => Node::Text(text),
                Token::End if open.len() > 1 => Node::Element(open.pop().expect("there are several")),
                Token::End | Token::Finished => break,
            };
            open.last_mut().expect("the unit is open").children.push(node);
        }
        let Some((entity, line)) = unknown_entity else { return Ok(open.swap_remove(0)) };
        let problem =
            format!("the entity &{entity}; is none of XML's own, and is never expanded; write its text instead");
        Err(bad_record(&self.name, line, problem))
    }

    fn token(&mut self) -> Result<Token, Error> {
        self.buffer.clear();
        let line = self.reader.get_ref().line;
        let broken = |line: u64, problem: &dyn Display| {
            Error::BadFile(format!("{}, line {line}: {problem}; mend the XML, or export it again as UTF-8", self.name))
        };
        Ok(match self.reader.read_event_into(&mut self.buffer).map_err(|error| broken(line, root_cause(&error)))? {
            Event::Start(_) if self.depth == MOST_DEPTH => {
                return Err(broken(line, &format!("elements are nested deeper than the limit of {MOST_DEPTH}")));
            }
            Event::Start(tag) => {
                self.depth += 1;
                Token::Start(element(&tag, line, self.depth).map_err(|error| broken(line, root_cause(&error)))?)
            }
            Event::End(_) => {
                self.depth = self.depth.saturating_sub(1);
                Token::End
            }
            Event::Text(text) => Token::Text(text.xml10_content().into()),
            Event::CData(text) => Token::Text(text.xml10_content().into()),
            Event::GeneralRef(entity) => match (entity.resolve_char_ref(), resolve_xml_entity(&entity)) {
                (Ok(Some(character)), _) => Token::Text(character.into()),
                (_, Some(text)) => Token::Text(text.into()),
                _ => Token::UnknownEntity(entity.chars().take(40).collect()),
            },
            Event::Eof if self.depth > 0 => {
                return Err(broken(line, &"the file ends within an element, as if cut short"));
            }
            Event::Eof => Token::Finished,
            Event::Empty(_) | Event::Comment(_) | Event::Decl(_) | Event::PI(_) | Event::DocType(_) => Token::Other,
        })
    }
}

/// The parser's own messages give only the kind of a fault.
fn root_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> &'a dyn Display {
    error.source().map_or(error, root_cause)
}

fn element(tag: &BytesStart<'_>, line: u64, depth: usize) -> Result<Element, quick_xml::Error> {
    let mut attributes = Vec::new();
    for attribute in tag.attributes() {
        let attribute = attribute?;
        // No attribute holds a side's text, so one with an unknown entity does no harm.
        let value = attribute.normalized_value(XmlVersion::Implicit1_0).unwrap_or(attribute.value.clone());
        attributes.push((attribute.key.local_name().into_inner().into(), value.into()));
    }
    Ok(Element { name: tag.local_name().into_inner().into(), line, depth, attributes, children: Vec::new() })
}

/// Counts lines, and bounds what the parser holds at once.
struct Metered {
    stream: Stream,
    line: u64,
    used: usize,
    most_mebibytes: usize,
}

impl Metered {
    fn allow(&mut self, mebibytes: usize) {
        self.used = 0;
        self.most_mebibytes = mebibytes;
    }
}

impl BufRead for Metered {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.used > self.most_mebibytes << 20 {
            return Err(io::Error::other(format!("an element is over the limit of {} MiB", self.most_mebibytes)));
        }
        self.stream.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        if count > 0
            && let Ok(bytes) = self.stream.fill_buf()
        {
            self.line += bytes[..count].iter().filter(|&&byte| byte == b'\n').count() as u64;
        }
        self.used += count;
        self.stream.consume(count);
    }
}

impl Read for Metered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
