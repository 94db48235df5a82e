//! The names of things on disk.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use crate::Error;

pub(crate) const LOCK: &str = "lock";
pub(crate) const CHECKPOINTS: &str = "checkpoints";
pub(crate) const BEST: &str = "best";
pub(crate) const LORA_BASE: &str = "lora-base";
pub(crate) const STORE: &str = "prepared";
pub(crate) const TRANSLATIONS: &str = "translations";
pub(crate) const EVAL: &str = "eval";
pub(crate) const STATUS: &str = "status.json";
pub(crate) const LAST_COMMAND: &str = "last-command.toml";
pub(crate) const CHOICES: &str = "auto.toml";
pub(crate) const CLEANING: &str = "cleaning.zst";
pub(crate) const HELD_OUT: &str = "held-out";
pub(crate) const HELD_OUT_FILES: [&str; 2] = ["validation.source", "validation.target"];
/// Tells that folder from a user's own.
pub(crate) const HELD_OUT_MARK: &str = "generated";
pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const OLD_METRICS: &str = "metrics.jsonl.old";
pub(crate) const TIMINGS: &str = "timings.jsonl";
pub(crate) const SAVES: &str = "saves.jsonl";
pub(crate) const PROFILE: &str = "profile.json";
/// The log of scores in the folder where an evaluation job keeps its results.
pub const SCORES: &str = "scores.jsonl";
/// Starts the name of each file through which a job's ranks meet.
pub const RENDEZVOUS_PREFIX: &str = "rendezvous-";

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const OPTIMIZER: &str = "optimizer.safetensors";
pub(crate) const TRAINER: &str = "trainer.json";
pub(crate) const MANIFEST: &str = "manifest.json";
pub(crate) const CHECKPOINT_FILES: [&str; 6] = [MANIFEST, CONFIG, WEIGHTS, TOKENIZER, OPTIMIZER, TRAINER];

/// Where a folder in `checkpoints/` is in its life. It passes from one stage to the next by a rename.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    Writing,
    Published,
    /// Moved aside for a new checkpoint of the same step.
    Replaced,
    Deleting,
}

impl Stage {
    const ALL: [Self; 4] = [Self::Writing, Self::Published, Self::Replaced, Self::Deleting];

    pub fn folder_name(self, step: u64) -> String {
        let prefix = match self {
            Self::Writing => ".writing-",
            Self::Published => "",
            Self::Replaced => ".replaced-",
            Self::Deleting => ".deleting-",
        };
        format!("{prefix}step-{step}")
    }

    /// Accepts only what [`Self::folder_name`] gives, so `step-007` and `step-7.bak` are the user's.
    pub fn parse(name: &str) -> Option<(u64, Self)> {
        let step = name.rsplit_once('-')?.1.parse().ok()?;
        Self::ALL.into_iter().find(|stage| stage.folder_name(step) == name).map(|stage| (step, stage))
    }
}

/// Our folders in `checkpoints`, newest first.
pub(crate) fn list_steps(checkpoints: &Path) -> Result<Vec<(u64, Stage)>, Error> {
    let entries = match fs::read_dir(checkpoints) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(Error::reading(checkpoints))?,
    };
    let mut steps = Vec::new();
    for entry in entries {
        let entry = entry.map_err(Error::reading(checkpoints))?;
        if !entry.path().is_file() {
            steps.extend(entry.file_name().to_str().and_then(Stage::parse));
        }
    }
    steps.sort_by_key(|&(step, _)| std::cmp::Reverse(step));
    Ok(steps)
}

pub(crate) fn expect_folder(path: &Path) -> Result<(), Error> {
    match fs::metadata(path) {
        Ok(found) if found.is_dir() => Ok(()),
        Ok(_) => Err(Error::NotAFolder { path: path.to_owned() }),
        Err(error) if error.kind() == ErrorKind::NotFound => Err(Error::NoFolder { folder: path.to_owned() }),
        Err(cause) => Err(Error::Read { path: path.to_owned(), cause }),
    }
}
