//! A source, a tab and its target on each line.

use lockstep_spec::setting::{BLEU_CORPUS, COLUMNS, CORPUS};

use crate::Error;
use crate::lines::BOM;
use crate::space::trim;

/// The two sides of a line. A blank line has two blank sides, with or without a tab.
pub(crate) fn columns<'a>(text: &'a str, file: &str, line: u64) -> Result<[&'a str; 2], Error> {
    let mut columns = text.split('\t');
    match (columns.next(), columns.next()) {
        (Some(source), Some(target)) if columns.all(|rest| trim(rest).is_empty()) => {
            // `paste` leaves the second file's BOM after the tab.
            Ok([source, target.trim_start_matches(BOM)])
        }
        _ if trim(text).is_empty() => Ok(["", ""]),
        _ => Err(Error::Columns { file: file.into(), line, tabs: text.matches('\t').count(), remedy: remedy(text) }),
    }
}

/// For a line that has too few tabs or too many.
fn remedy(text: &str) -> String {
    let opens_quotes = |field: &str| field.starts_with('"') && field.matches('"').count() % 2 == 1;
    if text.split('\t').any(opens_quotes) {
        format!("a quoted field seems to hold a tab or a line break, which {CORPUS} reads")
    } else if text.contains('\t') {
        format!("pass the file as {CORPUS}, and pick two {COLUMNS}")
    } else if text.starts_with("{\"") {
        format!("this is JSON, which {CORPUS} reads")
    } else {
        format!("save it with tabs, or pass a CSV file as {CORPUS}")
    }
}

/// So many lines in a row are seldom all direct speech.
const QUOTED_LINES: u64 = 10;

const COLUMN_NAMES: [&str; 10] =
    ["source", "target", "src", "tgt", "trg", "original", "translation", "reference", "source text", "english"];

/// Looks through a TSV file for a spreadsheet's header and quoting, which would be taken for text.
#[derive(Default)]
pub struct SpreadsheetSigns {
    /// The lines from the first on that have both sides in quotes.
    quoted_lines: u64,
    has_shown_quoting: bool,
}

impl SpreadsheetSigns {
    /// The warnings that the next line gives. None comes twice.
    pub fn warnings(&mut self, sides: [&str; 2], file: &str, line: u64) -> Vec<String> {
        let sides = sides.map(trim);
        let mut warnings = Vec::new();
        if line == 1 && is_header(sides.map(|side| inside_quotes(side).unwrap_or(side))) {
            warnings.push(format!(
                "{file}, line 1 looks like a header, but is read as a pair of sentences; pass the file as {CORPUS} or \
                 {BLEU_CORPUS}"
            ));
        }
        if self.quoted_lines + 1 == line && sides.iter().all(|side| inside_quotes(side).is_some()) {
            self.quoted_lines = line;
        }
        let has_doubled_quotes = sides.into_iter().filter_map(inside_quotes).any(|text| text.contains('"'));
        if !self.has_shown_quoting && (has_doubled_quotes || self.quoted_lines == QUOTED_LINES) {
            self.has_shown_quoting = true;
            warnings.push(format!(
                "{file}, line {line} looks quoted by a spreadsheet, but every quotation mark is read as part of its \
                 sentence; pass the file as {CORPUS} or {BLEU_CORPUS}"
            ));
        }
        warnings
    }
}

/// The inside of a field that is quoted as in CSV, which doubles the quotation marks there.
fn inside_quotes(field: &str) -> Option<&str> {
    let inside = field.strip_prefix('"')?.strip_suffix('"')?;
    inside.split("\"\"").all(|piece| !piece.contains('"')).then_some(inside)
}

fn is_header(sides: [&str; 2]) -> bool {
    let is_name = |side: &&str| COLUMN_NAMES.iter().any(|name| side.eq_ignore_ascii_case(name));
    let is_short = |side: &&str| side.split(' ').count() <= 2;
    sides[0] != sides[1] && sides.into_iter().all(is_language_code)
        || sides.iter().any(is_name) && sides.iter().all(is_short)
}

/// Such as `en`, `DE`, `pt-BR` or `eng_Latn`. Three letters alone are too often a word.
fn is_language_code(text: &str) -> bool {
    let (language, variant) = text.split_once(['-', '_']).unwrap_or((text, ""));
    let has_one_case =
        [u8::is_ascii_lowercase, u8::is_ascii_uppercase].iter().any(|is| language.as_bytes().iter().all(is));
    let is_variant = variant.starts_with(|c: char| c.is_ascii_uppercase()) && variant.len() <= 4;
    has_one_case && (language.len() == 2 && variant.is_empty() || (2..=3).contains(&language.len()) && is_variant)
}
