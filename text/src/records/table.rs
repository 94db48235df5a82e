//! CSV and TSV as spreadsheets save them. The first rows tell the delimiter, the header and the columns.

use std::path::Path;

use super::language_fields::{LanguageFilter, language_fields};
use super::rows::{Dialect, Lookahead, Row};
use super::sides::{Fields, SideChoice, Sides};
use super::{Format, Reader, Record, bad_record};
use crate::space::trim;
use crate::{Error, LineReader};

/// Of two that fit equally well, the one that is rarer in text is taken.
const DELIMITERS: [(char, &str); 3] = [('\t', "tabs"), (';', "semicolons"), (',', "commas")];
/// These count only rows that hold text.
const FIRST_ROWS: usize = 100;
const MOST_TITLE_ROWS: usize = 10;
/// No header is wider, and the names of a wider row would take long to look up.
const WIDEST_HEADER: usize = 1000;

pub(super) struct Table {
    lines: Lookahead,
    dialect: Dialect,
    header: Option<Row>,
    /// `None` if the file has no row.
    sides: Option<Sides>,
    width: usize,
    titles: usize,
    /// The rows above the header [look like data](follows_data), and so are counted as they are left out.
    counts_titles: bool,
    language_columns: [Option<usize>; 2],
    languages: LanguageFilter,
}

/// The first rows, as one dialect reads them.
struct Head {
    dialect: Dialect,
    rows: Vec<Row>,
    header: Option<usize>,
    width: usize,
}

impl Table {
    pub fn open(path: &Path, format: Format, choice: &SideChoice) -> Result<Self, Error> {
        let mut lines = Lookahead::new(LineReader::open(path)?);
        let heads = DELIMITERS.map(|(delimiter, _)| Head::read(&mut lines, delimiter, choice));
        let is_named = |head: &Head| format == Format::Tsv && head.dialect.delimiter == '\t' && head.width > 1;
        let fit = |head: &Head| (head.header.is_some(), is_named(head), head.regular_rows());
        let head = heads.into_iter().rev().max_by_key(fit).expect("there are delimiters");
        let sides = (!head.rows.is_empty()).then(|| head.sides(lines.name(), choice)).transpose()?;
        let Head { dialect, mut rows, header, width } = head;
        let titles = header.unwrap_or(0);
        let counts_titles = follows_data(&rows, titles);
        let header = header.map(|index| rows.swap_remove(index));
        let language_columns = language_fields(&header.as_ref().map(names_in).unwrap_or_default());
        let languages = LanguageFilter::new(lines.name(), choice);
        Ok(Self { lines, dialect, header, sides, width, titles, counts_titles, language_columns, languages })
    }

    /// A header may come again where files were joined.
    fn is_data(&self, row: &Row) -> bool {
        has_text(row) && self.header.as_ref().is_none_or(|header| row.line > header.line && row.cells != header.cells)
    }
}

impl Reader for Table {
    fn layout(&self) -> Option<String> {
        let Sides { source, targets, .. } = self.sides.as_ref()?;
        let (_, delimiters) = DELIMITERS.iter().find(|(delimiter, _)| *delimiter == self.dialect.delimiter)?;
        let columns = format!("cut at {delimiters}, columns {} and {}", source + 1, targets[0] + 1);
        let Some(Row { line, cells }) = &self.header else { return Some(format!("{columns}, with no header")) };
        let [source, target] = [*source, targets[0]].map(|index| trim(&cells[index]));
        let titles = if self.titles > 0 { ", and what is above it is left out" } else { "" };
        Some(format!("{columns} ({source} and {target}); the header is line {line}{titles}"))
    }

    fn next_record(&mut self) -> Result<Option<Record>, Error> {
        let Row { line, mut cells } = loop {
            match self.dialect.take(&mut self.lines)? {
                Some(row) if self.is_data(&row) => break row,
                Some(row) if self.counts_titles && self.header.as_ref().is_some_and(|it| row.line < it.line) => {
                    return Ok(Some(Record::untranslated(row.line)));
                }
                Some(_) => {}
                None => return self.languages.finish().map(|()| None),
            }
        };
        let Some(Sides { source, targets, .. }) = &self.sides else {
            let name = self.lines.name();
            return Err(Error::BadFile(format!("{name} has no row that can be read above line {line}; remove those")));
        };
        let is_too_wide = cells.iter().skip(self.width).any(|cell| !trim(cell).is_empty());
        if is_too_wide || cells.len() <= *source.max(&targets[0]) {
            let problem = format!(
                "the table has {} columns, but this row has {}; put a cell that holds the delimiter in quotation marks",
                self.width,
                cells.len()
            );
            return Err(bad_record(self.lines.name(), line, problem));
        }
        if !self.languages.wants(self.language_columns.map(|index| Some(cells.get(index?)?.as_str())))? {
            return Ok(Some(Record::untranslated(line)));
        }
        let mut take = |&index: &usize| cells.get_mut(index).map(std::mem::take).unwrap_or_default();
        Ok(Some(Record { line, source: take(source), targets: targets.iter().map(take).collect() }))
    }
}

impl Head {
    fn read(lines: &mut Lookahead, delimiter: char, choice: &SideChoice) -> Self {
        let mut dialect = Dialect::new(delimiter);
        let mut rows = Vec::new();
        let mut index = 0;
        while rows.len() < FIRST_ROWS
            && let Some((row, count)) = dialect.peek(lines, index)
        {
            rows.extend(row.filter(has_text));
            index += count;
        }
        let header = (0..rows.len().min(MOST_TITLE_ROWS + 1)).find(|&index| is_header(&rows, index, choice));
        let widths = || rows.iter().map(|row| row.cells.len());
        let commonest =
            widths().rev().max_by_key(|&width| (width > 1, widths().filter(|&other| other == width).count()));
        let width = header.map(|index| rows[index].cells.len()).or(commonest).unwrap_or(0);
        Self { dialect, rows, header, width }
    }

    fn regular_rows(&self) -> usize {
        self.rows.iter().filter(|row| row.cells.len() == self.width && self.width > 1).count()
    }

    fn sides(&self, file: &str, choice: &SideChoice) -> Result<Sides, Error> {
        if let Some(index) = self.header {
            let names = names_in(&self.rows[index]);
            let shown = names.iter().filter(|name| !name.is_empty());
            return Fields::new(&names).sides(choice, true).ok_or_else(|| choice.unclear(file, "columns", shown));
        }
        let regular = Vec::from_iter(self.rows.iter().filter(|row| row.cells.len() == self.width));
        let is_used = |index: usize| self.width == 2 || regular.iter().any(|row| !trim(&row.cells[index]).is_empty());
        let number = |index: usize| if is_used(index) { (index + 1).to_string() } else { String::new() };
        let numbers = Vec::from_iter((0..self.width).map(number));
        Fields::new(&numbers).sides(choice, true).ok_or_else(|| {
            let first = (1..).zip(&regular[0].cells).map(|(number, cell)| format!("{number}: {cell}"));
            choice.unclear(file, "columns", first)
        })
    }
}

fn is_header(rows: &[Row], index: usize, choice: &SideChoice) -> bool {
    if rows[index].cells.len() > WIDEST_HEADER {
        return false;
    }
    let names = names_in(&rows[index]);
    let fields = Fields::new(&names);
    if follows_data(rows, index) && !fields.has_asked(choice) {
        return false;
    }
    let cells = fields.header_cells(choice, index == 0);
    // Some corpora name their languages in every row.
    let neighbours = [index.checked_sub(1), Some(index + 1)].into_iter().filter_map(|index| rows.get(index?));
    let is_alike = |row: &Row| cells.iter().all(|&cell| row.cells.get(cell) == rows[index].cells.get(cell));
    !cells.is_empty() && !neighbours.into_iter().any(is_alike)
}

/// Whether several rows lead up to this one, all as full as it and with no gap. A glossary may well hold `it,es`.
fn follows_data(rows: &[Row], index: usize) -> bool {
    let filled = |row: &Row| row.cells.iter().filter(|cell| !trim(cell).is_empty()).count();
    index > 1
        && rows[..=index].windows(2).all(|two| two[0].line + 1 == two[1].line && filled(&two[0]) == filled(&two[1]))
}

fn names_in(row: &Row) -> Vec<String> {
    row.cells.iter().map(|cell| trim(cell).into()).collect()
}

fn has_text(row: &Row) -> bool {
    row.cells.iter().any(|cell| !trim(cell).is_empty())
}
