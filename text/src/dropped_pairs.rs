//! The file in which cleaning keeps what it drops: a JSON object for each pair.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use tempfile::TempPath;

use crate::Error;
use crate::atomic::create_partial;
use crate::raw_corpus::RawPair;
use crate::report::Dropped;
use crate::spool::Sentence;

#[derive(Serialize)]
struct Entry<'a> {
    reason: Dropped,
    file: &'a str,
    line: u64,
    /// `None` for text that could not be read.
    source: Option<&'a str>,
    target: Option<&'a str>,
}

pub(crate) struct DroppedPairs {
    path: PathBuf,
    partial: TempPath,
    file: BufWriter<File>,
}

impl DroppedPairs {
    pub(crate) fn create(path: &Path) -> Result<Self, Error> {
        let (file, partial) = create_partial(path).map_err(Error::writing(path))?;
        Ok(Self { path: path.into(), partial, file: BufWriter::new(file) })
    }

    pub(crate) fn add(&mut self, pair: &RawPair<'_>, reason: Dropped) -> Result<(), Error> {
        let [source, target] = pair
            .sides
            .each_ref()
            .map(|side| if let Sentence::Text(text) = &side.sentence { Some(text.as_str()) } else { None });
        let entry = Entry { reason, file: pair.sides[0].file, line: pair.sides[0].line, source, target };
        let written = serde_json::to_writer(&mut self.file, &entry).map_err(io::Error::from);
        written.and_then(|()| self.file.write_all(b"\n")).map_err(Error::writing(&self.path))
    }

    /// Returns a line that says where the file is.
    pub(crate) fn publish(mut self) -> Result<String, Error> {
        self.file.flush().and_then(|()| Ok(self.partial.persist(&self.path)?)).map_err(Error::writing(&self.path))?;
        Ok(format!("the dropped pairs are in {}", self.path.display()))
    }
}
