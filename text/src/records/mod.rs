//! Corpora whose records hold both sides: translation memories, tables and data sets. Each reader streams.

mod json_lines;
mod language_fields;
mod parquet;
mod rows;
mod sides;
mod table;
mod tmx;
pub(crate) mod wmt;
mod xliff;
mod xml;

use std::path::Path;

use lockstep_spec::setting::{BLEU_REF, BLEU_SOURCE, SOURCE, TARGET};

use crate::space::trim;
use crate::{Error, LineReader, MAX_LINE_BYTES};
pub use sides::{Role, SideChoice};
pub use wmt::sgml_segments;

const COMPRESSION_SUFFIXES: [&str; 5] = ["gz", "gzip", "zst", "zstd", "xz"];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Format {
    Tmx,
    Xliff,
    Csv,
    Tsv,
    JsonLines,
    Parquet,
    Sgml,
    WmtXml,
}

impl Format {
    /// By the extension before any compression suffix.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let mut extensions = name.split_once('.')?.1.rsplit('.');
        Some(match extensions.find(|extension| !COMPRESSION_SUFFIXES.contains(extension))? {
            "tmx" => Self::Tmx,
            "xlf" | "xliff" | "sdlxliff" | "mxliff" | "mqxliff" => Self::Xliff,
            "csv" => Self::Csv,
            "tsv" | "tab" | "txt" => Self::Tsv,
            "jsonl" | "ndjson" | "json" => Self::JsonLines,
            "parquet" => Self::Parquet,
            "sgm" | "sgml" => Self::Sgml,
            "xml" => Self::WmtXml,
            _ => return None,
        })
    }
}

#[derive(Debug, Default)]
pub struct Record {
    /// Where it starts. In Parquet, its row.
    pub line: u64,
    pub source: String,
    /// A test set may have several references. One that the record lacks is empty.
    pub targets: Vec<String>,
}

impl Record {
    fn new(line: u64, [source, target]: [String; 2]) -> Self {
        Self { line, source, targets: vec![target] }
    }

    fn untranslated(line: u64) -> Self {
        Self { line, ..Self::default() }
    }

    /// The source and its first target, unless the record is untranslated.
    pub fn pair(&self) -> Option<[&str; 2]> {
        let target = self.targets.iter().find(|target| !trim(target).is_empty())?;
        (!trim(&self.source).is_empty()).then_some([&self.source, target])
    }
}

trait Reader: Send {
    /// Which columns or fields were taken.
    fn layout(&self) -> Option<String> {
        None
    }

    fn next_record(&mut self) -> Result<Option<Record>, Error>;
}

/// The records of one file. Reading goes on after an error that [names a bad line](Error::bad_line), and after no other.
pub struct Records {
    pub name: String,
    /// Which columns or fields were taken.
    pub layout: Option<String>,
    is_reversed: bool,
    reader: Option<Box<dyn Reader>>,
}

impl Records {
    pub fn open(path: &Path, choice: &SideChoice) -> Result<Self, Error> {
        let name = LineReader::name_of(path);
        let format = Self::format_of(path)?;
        let reader: Box<dyn Reader> = match format {
            Format::Tmx => Box::new(tmx::Tmx::open(path, choice)?),
            Format::Xliff => Box::new(xliff::Xliff::open(path, choice)?),
            Format::JsonLines => Box::new(json_lines::JsonLines::open(path, choice, None)?),
            Format::Parquet => Box::new(parquet::Parquet::open(path, choice)?),
            Format::WmtXml => Box::new(wmt::records(path, choice)?),
            Format::Csv | Format::Tsv => Box::new(table::Table::open(path, format, choice)?),
            Format::Sgml => {
                return Err(Error::BadFile(format!(
                    "{name} holds one side of a test set; pass the two files as {BLEU_SOURCE} and {BLEU_REF}"
                )));
            }
        };
        let layout = reader.layout().map(|layout| format!("{name}: {layout}"));
        let is_reversed = matches!(format, Format::Tmx | Format::Xliff | Format::WmtXml) && choice.reverses();
        Ok(Self { name, layout, is_reversed, reader: Some(reader) })
    }

    /// JSON Lines that need hold only one `role`, which is given as the targets.
    pub(crate) fn one_side(path: &Path, choice: &SideChoice, role: Role) -> Result<Self, Error> {
        let reader = json_lines::JsonLines::open(path, choice, Some(role))?;
        Ok(Self { name: LineReader::name_of(path), layout: None, is_reversed: false, reader: Some(Box::new(reader)) })
    }

    pub(crate) fn format_of(path: &Path) -> Result<Format, Error> {
        Format::of(path).ok_or_else(|| {
            Error::BadFile(format!(
                "the name of {} does not tell its format; end it in .tmx, .xliff, .csv, .tsv, .jsonl or .parquet, save a \
                 workbook as CSV, or pass one sentence a line as {SOURCE} and {TARGET}",
                LineReader::name_of(path)
            ))
        })
    }

    fn finish(&self, mut record: Record) -> Result<Record, Error> {
        if self.is_reversed {
            record = Record::new(record.line, [record.targets.into_iter().next().unwrap_or_default(), record.source]);
        }
        for text in record.targets.iter_mut().chain([&mut record.source]) {
            if text.len() > MAX_LINE_BYTES {
                return Err(too_long(&self.name, record.line));
            }
            if text.contains('\0') {
                return Err(bad_record(&self.name, record.line, "the text holds a NUL character; remove it"));
            }
            join_lines(text);
        }
        Ok(record)
    }
}

impl Iterator for Records {
    type Item = Result<Record, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let record = self.reader.as_mut()?.next_record().transpose().map(|record| self.finish(record?));
        if record.as_ref().is_none_or(|record| record.as_ref().is_err_and(|error| error.bad_line().is_none())) {
            self.reader = None;
        }
        record
    }
}

/// Each line break becomes a space.
fn join_lines(text: &mut String) {
    if text.contains(['\n', '\r']) {
        *text = text.replace("\r\n", " ").replace(['\n', '\r'], " ");
    }
}

fn bad_record(file: &str, line: u64, problem: impl Into<String>) -> Error {
    Error::BadLine { file: file.into(), line, problem: problem.into() }
}

fn too_long(file: &str, line: u64) -> Error {
    bad_record(file, line, format!("the record is over the limit of {MAX_LINE_BYTES} bytes; remove it"))
}
