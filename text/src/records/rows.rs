//! The rows of CSV and TSV. The `csv` crates accept any quoting, and would join the lines after a stray quotation mark,
//! so each row's quoting is checked first.

use std::collections::VecDeque;

use csv_core::{ReadRecordResult, ReaderBuilder, Terminator};
use regex::Regex;

use super::{bad_record, too_long};
use crate::{Error, Line, LineReader, MAX_LINE_BYTES};

/// The most lines of one row, and the lines by which a TSV file is judged to be quoted.
const LINES_AHEAD: usize = 1000;
const BYTES_AHEAD: usize = 8 << 20;

/// Lines that can be looked at before they are taken.
pub(super) struct Lookahead {
    reader: LineReader,
    lines: VecDeque<Result<Line, Error>>,
    bytes: usize,
}

impl Lookahead {
    pub fn new(reader: LineReader) -> Self {
        Self { reader, lines: VecDeque::new(), bytes: 0 }
    }

    pub fn name(&self) -> &str {
        self.reader.name()
    }

    /// `None` past the end, or too far ahead. A line that cannot be read is `Some(None)`.
    pub fn peek(&mut self, index: usize) -> Option<Option<&Line>> {
        while self.lines.len() <= index {
            // The rest of an over-long line may take long to pass over.
            if self.bytes > BYTES_AHEAD || matches!(self.lines.back(), Some(Ok(Line { cut: true, .. }))) {
                return None;
            }
            let line = self.reader.next()?;
            self.bytes += size(&line);
            self.lines.push_back(line);
        }
        Some(self.lines[index].as_ref().ok().filter(|line| !line.cut))
    }

    pub fn take(&mut self) -> Result<Option<Line>, Error> {
        self.peek(0);
        let line = self.lines.pop_front();
        self.bytes -= line.as_ref().map_or(0, size);
        match line.transpose()? {
            Some(Line { cut: true, number, .. }) => Err(too_long(self.name(), number)),
            line => Ok(line),
        }
    }
}

fn size(line: &Result<Line, Error>) -> usize {
    size_of_val(line) + line.as_ref().map_or(0, |line| line.text.capacity())
}

#[derive(Clone)]
pub(super) struct Row {
    pub line: u64,
    pub cells: Vec<String>,
}

/// How one delimiter divides lines into rows.
pub(super) struct Dialect {
    pub delimiter: char,
    /// Corpora such as Tatoeba have tabs and no quoting. That is decided at the first quotation mark.
    is_quoted: Option<bool>,
    parser: Box<csv_core::Reader>,
    /// A row whose quoted cells are all closed.
    closed: Regex,
    /// The start of a row whose last cell goes on in the next line.
    open: Regex,
    /// A row as a spreadsheet writes it, with no quotation mark in an unquoted cell.
    strict: Regex,
}

impl Dialect {
    pub fn new(delimiter: char) -> Self {
        let inside = r#""(?:[^"]|"")*"#;
        let cell = format!(r#"(?:{inside}"|[^"{delimiter}][^{delimiter}]*|)"#);
        let strict_cell = format!(r#"(?:{inside}"|[^"{delimiter}]*)"#);
        let pattern =
            |cell: &str, last: &str| Regex::new(&format!("^(?:{cell}{delimiter})*{last}$")).expect("it is valid");
        Self {
            delimiter,
            is_quoted: (delimiter != '\t').then_some(true),
            // No line holds a NUL, so the row ends with its text.
            parser: ReaderBuilder::new().delimiter(delimiter as u8).terminator(Terminator::Any(0)).build().into(),
            closed: pattern(&cell, &cell),
            open: pattern(&cell, inside),
            strict: pattern(&strict_cell, &strict_cell),
        }
    }

    /// The row that starts `index` lines ahead, if it can be read, and the lines that it takes.
    pub fn peek(&mut self, lines: &mut Lookahead, index: usize) -> Option<(Option<Row>, usize)> {
        let Some(Line { number: line, text, .. }) = lines.peek(index)? else { return Some((None, 1)) };
        let line = *line;
        if !text.contains('"') || self.is_quoted == Some(false) {
            return Some((Some(Row { line, cells: text.split(self.delimiter).map(String::from).collect() }), 1));
        }
        if self.is_quoted.is_none() {
            self.is_quoted = Some(self.seems_quoted(lines, index));
            return self.peek(lines, index);
        }
        Some(match self.quoted_row(lines, index) {
            Some((text, count)) => (Some(Row { line, cells: self.unquote(&text) }), count),
            None => (None, 1),
        })
    }

    pub fn take(&mut self, lines: &mut Lookahead) -> Result<Option<Row>, Error> {
        let Some((row, count)) = self.peek(lines, 0) else { return Ok(None) };
        let first = lines.take()?.expect("it was seen");
        (1..count).try_for_each(|_| lines.take().map(drop))?;
        let problem = "a quoted cell does not end at a delimiter; close it, and double each quotation mark inside it";
        row.map(Some).ok_or_else(|| bad_record(lines.name(), first.number, problem))
    }

    /// The text of the row that starts `index` lines ahead, and the lines that it takes.
    fn quoted_row(&self, lines: &mut Lookahead, index: usize) -> Option<(String, usize)> {
        let mut text = lines.peek(index)??.text.clone();
        let mut last = text.clone();
        let mut count = 1;
        while !self.closed.is_match(&last) {
            if !self.open.is_match(&last) || count == LINES_AHEAD || text.len() > MAX_LINE_BYTES {
                return None;
            }
            let next = &lines.peek(index + count)??.text;
            text.extend(["\n", next]);
            last = format!("\"{next}");
            count += 1;
        }
        Some((text, count))
    }

    /// A few damaged rows do not make a spreadsheet's file an unquoted one.
    fn seems_quoted(&mut self, lines: &mut Lookahead, mut index: usize) -> bool {
        let [mut bare, mut sound, mut escaped, mut unsound] = [0; 4];
        let mut needs_quotes = false;
        let end = index + LINES_AHEAD;
        while index < end
            && let Some(line) = lines.peek(index)
        {
            if !line.is_some_and(|line| line.text.contains('"')) {
                bare += 1;
            } else if let Some((text, count)) = self.spreadsheet_row(lines, index) {
                sound += 1;
                escaped += usize::from(text.contains("\"\""));
                needs_quotes |= self.unquote(&text).iter().any(|cell| cell.contains(['"', ',', ';', '\t', '\n']));
                index += count - 1;
            } else {
                unsound += 1;
            }
            index += 1;
        }
        // A writer quotes every row, or only the cells that need it. Other quotation marks are speech.
        (needs_quotes || bare < sound) && (unsound <= escaped || 4 * unsound <= sound)
    }

    /// A cell that would hold several whole rows is a quotation that goes on over them.
    fn spreadsheet_row(&mut self, lines: &mut Lookahead, index: usize) -> Option<(String, usize)> {
        let (text, count) = self.quoted_row(lines, index).filter(|(text, _)| self.strict.is_match(text))?;
        let holds_rows = self.unquote(&text).iter().any(|cell| cell.contains('\n') && cell.contains(self.delimiter));
        (!holds_rows).then_some((text, count))
    }

    fn unquote(&mut self, row: &str) -> Vec<String> {
        let mut text = vec![0; row.len() + 1];
        let mut ends = vec![0; row.matches(self.delimiter).count() + 2];
        self.parser.reset();
        let (result, _, _, count) = self.parser.read_record(format!("{row}\0").as_bytes(), &mut text, &mut ends);
        assert!(result == ReadRecordResult::Record, "the row's quoting was checked");
        let starts = [0].into_iter().chain(ends.iter().copied());
        starts.zip(&ends[..count]).map(|(start, &end)| String::from_utf8_lossy(&text[start..end]).into()).collect()
    }
}
