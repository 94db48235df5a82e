//! Pairs to score or to test on. Unlike a corpus, they keep their blank lines and their numbers.

use std::path::Path;

use crate::lines::check_inputs;
use crate::tsv::columns;
use crate::{Error, Line, LineReader, Record, Records, SideChoice};

#[derive(Clone, Copy)]
pub enum PairFiles<'a> {
    /// Sources and targets, line for line.
    Sides([&'a Path; 2]),
    Tsv(&'a Path),
    /// A file of [`Records`].
    Corpus(&'a Path),
}

type Pairs = Box<dyn Iterator<Item = Result<Option<[Line; 2]>, Error>> + Send>;

impl<'a> PairFiles<'a> {
    /// Where the sources are, and where the targets.
    pub fn paths(self) -> [&'a Path; 2] {
        match self {
            Self::Sides(paths) => paths,
            Self::Tsv(path) | Self::Corpus(path) => [path, path],
        }
    }

    /// The pairs as they arrive, with `None` for an untranslated record.
    pub fn stream(self, choice: &SideChoice) -> Result<Pairs, Error> {
        Ok(match self {
            Self::Sides(paths) => Box::new(aligned_lines(paths)?.map(|pair| pair.map(Some))),
            Self::Corpus(path) => Box::new(Records::open(path, choice)?.map(|record| Ok(as_lines(&record?)))),
            Self::Tsv(path) => {
                let file = LineReader::name_of(path);
                Box::new(LineReader::open(path)?.map(move |line| {
                    let Line { number, text, cut } = line?;
                    // The tab may be in what was cut off.
                    let sides = if cut { ["", ""] } else { columns(&text, &file, number)? };
                    Ok(Some(sides.map(|side| Line { number, text: side.into(), cut })))
                }))
            }
        })
    }
}

fn as_lines(record: &Record) -> Option<[Line; 2]> {
    Some(record.pair()?.map(|side| Line { number: record.line, text: side.into(), cut: false }))
}

/// The lines of two inputs that must match line for line, in pairs. If one ends first, and more than blank
/// lines are left of the other, the last item says so.
fn aligned_lines(paths: [&Path; 2]) -> Result<impl Iterator<Item = Result<[Line; 2], Error>> + use<>, Error> {
    check_inputs(paths)?;
    let mut first = LineReader::open(paths[0])?;
    let mut second = LineReader::open(paths[1])?;
    let mut ends_alike = true;
    Ok(std::iter::from_fn(move || match (first.next(), second.next()) {
        (None, None) => None,
        (Some(Ok(one)), Some(Ok(other))) => {
            ends_alike = one.is_blank() == other.is_blank();
            Some(Ok([one, other]))
        }
        (Some(Err(error)), _) | (_, Some(Err(error))) if error.bad_line().is_none() => Some(Err(error)),
        (Some(Err(error)), Some(_)) | (Some(_), Some(Err(error))) => Some(Err(error)),
        (Some(extra), None) | (None, Some(extra)) => {
            let rest = [extra].into_iter().chain(&mut first).chain(&mut second);
            if rest.filter(|line| !line.as_ref().is_ok_and(Line::is_blank)).count() == 0 && ends_alike {
                return None;
            }
            Some(Err(Error::LineCounts {
                first: first.name().into(),
                first_lines: first.lines_read(),
                second: second.name().into(),
                second_lines: second.lines_read(),
            }))
        }
    }))
}
