//! Sources, references and translations that match line for line, held in memory to be scored.

use std::collections::HashMap;
use std::path::Path;

use lockstep_spec::setting::COLUMNS;

use crate::lines::check_inputs;
use crate::records::wmt::{self, Version};
use crate::records::{Format, Records, Role, SideChoice};
use crate::space::trim;
use crate::tsv::{SpreadsheetSigns, columns};
use crate::{Error, Line, LineReader, MAX_LINE_BYTES, PairFiles};

/// The limits on an input that is held in memory. A few kilobytes of zstd can hold far more.
const MAX_LINES: u64 = 5_000_000;
const MAX_MEBIBYTES: usize = 512;

#[derive(Default)]
pub(crate) struct Budget {
    lines: u64,
    bytes: usize,
}

impl Budget {
    /// For one more line.
    pub(crate) fn spend(&mut self, file: &str, bytes: usize) -> Result<(), Error> {
        self.lines += 1;
        self.bytes += bytes;
        let limit = match self {
            Self { lines, .. } if *lines > MAX_LINES => format!("{MAX_LINES} lines"),
            Self { bytes, .. } if *bytes > MAX_MEBIBYTES << 20 => format!("{MAX_MEBIBYTES} MiB of text"),
            _ => return Ok(()),
        };
        Err(Error::TooLarge { file: file.into(), limit })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Text {
    /// Its file's name, for messages.
    pub name: String,
    pub lines: Vec<String>,
    /// In WMT's formats, each line's document and segment.
    ids: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct TestTexts {
    /// One for each source or translation that was asked for, and at least one for each file of references.
    pub texts: Vec<Text>,
    pub warnings: Vec<String>,
}

impl TestTexts {
    /// Each file is lines of text, or WMT's SGML, XML or JSON Lines. `-` is standard input.
    /// Where columns are chosen, references may be a table too.
    pub fn read(files: &[(Role, &Path)], choice: &SideChoice) -> Result<Self, Error> {
        check_inputs(files.iter().map(|&(_, path)| path))?;
        let mut all = Self::default();
        let has_json = files.iter().any(|&(_, path)| Format::of(path) == Some(Format::JsonLines));
        for &(role, path) in files {
            let may_be_table = role == Role::Reference && choice.columns.is_some();
            match Format::of(path) {
                // Beside JSON Lines, the columns are that file's, and a `.txt` is just lines.
                Some(format @ (Format::Csv | Format::Tsv)) if may_be_table && (format == Format::Csv || !has_json) => {
                    all.add_records(Records::open(path, choice)?, false)?;
                }
                _ => all.add(role, path, choice)?,
            }
        }
        all.aligned()
    }

    /// The sources, their references, and those in `more`.
    pub fn of_pairs(pairs: PairFiles<'_>, more: &[&Path], choice: &SideChoice) -> Result<Self, Error> {
        let mut all = Self::default();
        let check = |own: &[&Path]| check_inputs(own.iter().chain(more).copied());
        match pairs {
            PairFiles::Sides([sources, references]) => {
                check(&[sources, references])?;
                all.add(Role::Source, sources, choice)?;
                all.add(Role::Reference, references, choice)?;
            }
            PairFiles::Tsv(path) => check(&[path]).and_then(|()| all.add_tsv(path))?,
            PairFiles::Corpus(path) => check(&[path]).and_then(|()| all.add_corpus(path, choice))?,
        }
        more.iter().try_for_each(|path| all.add(Role::Reference, path, choice))?;
        all.aligned()
    }

    fn add(&mut self, role: Role, path: &Path, choice: &SideChoice) -> Result<(), Error> {
        match Format::of(path).filter(|&format| starts_as(path, format)) {
            Some(format @ (Format::Sgml | Format::WmtXml)) => {
                self.add_versions(role, wmt::versions(path, format, choice)?, &LineReader::name_of(path))
            }
            Some(Format::JsonLines) => self.add_records(Records::one_side(path, choice, role)?, false),
            _ => Text::of_lines(path).map(|text| self.texts.push(text)),
        }
    }

    /// In training, the columns that were named may be those of the training corpus alone.
    fn add_corpus(&mut self, path: &Path, choice: &SideChoice) -> Result<(), Error> {
        let records = match Records::open(path, choice) {
            Err(error) if choice.columns.is_some() && path.is_file() => {
                let records = Records::open(path, &SideChoice { columns: None, ..choice.clone() }).or(Err(error))?;
                self.warnings
                    .extend(records.layout.iter().map(|layout| format!("{layout}, as {COLUMNS} does not fit it")));
                records
            }
            records => records?,
        };
        self.add_records(records, true)
    }

    fn add_tsv(&mut self, path: &Path) -> Result<(), Error> {
        let Text { name, lines, .. } = Text::of_lines(path)?;
        let mut texts = [(); 2].map(|()| Text::named(&name));
        let mut signs = SpreadsheetSigns::default();
        for (number, line) in (1..).zip(lines) {
            let sides = columns(&line, &name, number)?;
            self.warnings.extend(signs.warnings(sides, &name, number));
            texts.iter_mut().zip(sides).for_each(|(text, side)| text.lines.push(side.into()));
        }
        self.texts.extend(texts);
        Ok(())
    }

    /// Records of one side keep their places, since other files must match them.
    fn add_records(&mut self, records: Records, has_sources: bool) -> Result<(), Error> {
        let name = records.name.clone();
        let mut sources = Text::named(&name);
        let mut targets = vec![Text::named(&name)];
        let mut budget = Budget::default();
        let mut untranslated = 0;
        for record in records {
            let mut record = record?;
            if has_sources && record.pair().is_none() {
                untranslated += 1;
                continue;
            }
            while targets.len() < record.targets.len() {
                sources.lines.iter().try_for_each(|_| budget.spend(&name, 0))?;
                targets.push(Text { lines: vec![String::new(); sources.lines.len()], ..Text::named(&name) });
            }
            record.targets.resize(targets.len(), String::new());
            for (text, line) in targets.iter_mut().zip(record.targets) {
                budget.spend(&name, line.len() + record.source.len())?;
                text.lines.push(line);
            }
            sources.lines.push(record.source);
        }
        // A field that is always null is no reference.
        if targets.iter().any(|text| text.filled() > 0) {
            targets.retain(|text| text.filled() > 0);
        }
        self.note_untranslated(&name, untranslated);
        self.texts.extend(has_sources.then_some(sources).into_iter().chain(targets));
        Ok(())
    }

    fn add_versions(&mut self, role: Role, mut versions: Vec<Version>, file: &str) -> Result<(), Error> {
        self.note_untranslated(file, wmt::align(&mut versions));
        // A test set for the other direction has its roles reversed, so a file's only version serves for any.
        if versions.len() > 1 {
            versions.retain(|version| version.role == role);
        }
        if versions.is_empty() || versions.len() > 1 && role != Role::Reference {
            let names = Vec::from_iter(versions.iter().map(|version| format!(" `{}`", version.name))).concat();
            let kind = format!("{role:?}s").to_lowercase();
            return Err(Error::BadFile(format!(
                "{file} has {} sets of {kind}{names}; give a file with one",
                versions.len()
            )));
        }
        for version in versions {
            let (ids, lines) = version.segments.into_iter().map(|segment| (segment.id, segment.text)).unzip();
            self.texts.push(Text { name: file.into(), lines, ids });
        }
        Ok(())
    }

    fn note_untranslated(&mut self, file: &str, count: usize) {
        let warning = format!("{file}: left out {count} untranslated");
        if count > 0 && !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// Refuses texts that do not match line for line, but for blank lines that end them all.
    fn aligned(mut self) -> Result<Self, Error> {
        let mut with_ids = self.texts.iter_mut().filter(|text| !text.ids.is_empty());
        if let Some(first) = with_ids.next() {
            with_ids.try_for_each(|text| text.order_as(first))?;
        }
        let Some(first) = self.texts.first() else { return Ok(self) };
        let filled = self.texts.iter().map(Text::filled).fold(0, usize::max);
        // Blank lines at the end are set aside only where they cannot hide a missing line.
        let ends_with_text = |text: &Text| filled > 0 && text.filled() == filled;
        let matches =
            |text: &Text| text.lines.len() == first.lines.len() || ends_with_text(first) && ends_with_text(text);
        if let Some(other) = self.texts.iter().find(|text| !matches(text)) {
            return Err(Error::LineCounts {
                first: first.name.clone(),
                first_lines: first.lines.len() as u64,
                second: other.name.clone(),
                second_lines: other.lines.len() as u64,
            });
        }
        self.texts.iter_mut().for_each(|text| text.lines.truncate(filled));
        Ok(self)
    }
}

/// Lines of text may have any name, such as `out.json`.
fn starts_as(path: &Path, format: Format) -> bool {
    let starts = if format == Format::JsonLines { &['{', '['][..] } else { &['<'] };
    let lines = path.is_file().then(|| LineReader::open(path).ok()).flatten();
    let first = lines.and_then(|lines| lines.map_while(Result::ok).find(|line| !trim(&line.text).is_empty()));
    first.is_none_or(|line| trim(&line.text).starts_with(starts))
}

impl Text {
    fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    fn of_lines(path: &Path) -> Result<Self, Error> {
        let reader = LineReader::open(path)?;
        let mut text = Self::named(reader.name());
        let mut budget = Budget::default();
        for line in reader {
            let Line { number, text: line, cut } = line?;
            if cut {
                return Err(Error::LineTooLong { file: text.name, line: number, limit: MAX_LINE_BYTES });
            }
            budget.spend(&text.name, line.len())?;
            // A copy, since the reader's buffer has room to spare.
            text.lines.push(line.as_str().into());
        }
        Ok(text)
    }

    /// Documents may come in any order. Texts whose ids repeat, or have nothing in common, go by their order alone.
    fn order_as(&mut self, first: &Self) -> Result<(), Error> {
        let places = HashMap::<_, _>::from_iter(self.ids.iter().zip(0..));
        if places.len() < self.ids.len()
            || self.ids.len() != first.ids.len()
            || !first.ids.iter().any(|id| places.contains_key(id))
        {
            return Ok(());
        }
        let line = |id: &String| {
            let missing =
                || Error::BadFile(format!("{} lacks the segment `{id}` of {}; add it", self.name, first.name));
            places.get(id).map(|&place: &usize| self.lines[place].clone()).ok_or_else(missing)
        };
        self.lines = first.ids.iter().map(line).collect::<Result<_, _>>()?;
        Ok(())
    }

    /// The lines up to the last that is not blank.
    fn filled(&self) -> usize {
        self.lines.iter().rposition(|line| !trim(line).is_empty()).map_or(0, |last| last + 1)
    }
}
