//! What a run chose for itself when it began: its settings, and the pairs that it holds out.

use std::fs;
use std::path::PathBuf;

use crate::layout::{CHOICES, CLEANING, HELD_OUT, HELD_OUT_FILES, HELD_OUT_MARK};
use crate::writer::{ensure_folder, write_record};
use crate::{Error, Run};

/// Starts the file of choices, and tells it from a user's own file of that name.
pub const CHOICES_HEADING: &str = "# What lockstep chose for this corpus.";

impl Run {
    /// A config file.
    pub fn choices_file(&self) -> PathBuf {
        self.folder.join(CHOICES)
    }

    /// Which pairs cleaning dropped when the run began.
    pub fn cleaning_file(&self) -> PathBuf {
        self.folder.join(CLEANING)
    }

    /// `None` unless a run wrote them.
    pub fn choices(&self) -> Option<String> {
        let file = Some(self.choices_file()).filter(|file| file.is_file())?;
        fs::read_to_string(file).ok().filter(|text| text.starts_with(CHOICES_HEADING))
    }

    pub fn write_choices(&self, text: &str) -> Result<(), Error> {
        write_record(self.choices_file(), text)
    }

    /// The sources and the references.
    pub fn held_out_files(&self) -> [PathBuf; 2] {
        HELD_OUT_FILES.map(|name| self.folder.join(HELD_OUT).join(name))
    }

    /// Whether a run has written those files, or begun to.
    pub fn has_held_out(&self) -> bool {
        self.folder.join(HELD_OUT).join(HELD_OUT_MARK).exists()
    }

    pub fn write_held_out(&self, texts: [String; 2]) -> Result<(), Error> {
        let folder = self.folder.join(HELD_OUT);
        ensure_folder(&folder).map_err(Error::writing(&folder))?;
        write_record(folder.join(HELD_OUT_MARK), "")?;
        self.held_out_files().into_iter().zip(texts).try_for_each(|(file, text)| write_record(file, &text))
    }
}
