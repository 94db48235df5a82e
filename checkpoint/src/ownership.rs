//! Which files are lockstep's own, so that a command can tell what it may replace from what it must leave alone.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::huggingface::{WEIGHT_FILES, is_model_file};
use crate::layout::{
    BEST, CHECKPOINT_FILES, CHECKPOINTS, CHOICES, CLEANING, EVAL, HELD_OUT, HELD_OUT_FILES, LAST_COMMAND, LOCK,
    LORA_BASE, MANIFEST, METRICS, OLD_METRICS, PROFILE, SAVES, SCORES, STATUS, Stage, TIMINGS, TRANSLATIONS, WEIGHTS,
    list_steps,
};
use crate::translations::parse_name;
use crate::{Run, Status};

/// The files at the top of a run, which it writes again and again.
const RECORDS: [&str; 8] = [LOCK, STATUS, LAST_COMMAND, METRICS, TIMINGS, SAVES, PROFILE, CLEANING];
const CTRANSLATE2_WEIGHTS: &str = "model.bin";
/// What an export has beside the files of a MODEL.
const EXPORT_FILES: [&str; 4] =
    [CTRANSLATE2_WEIGHTS, "shared_vocabulary.json", "source_vocabulary.json", "target_vocabulary.json"];

const START_OF_LOCK: &str = "process ";
const START_OF_PROFILE: &str = r#"{"traceEvents":"#;
const START_OF_SCORES: &str = r#"{"event":"eval","#;

/// The model or export that reads a file at `path`, whether or not there is one now. `path` has no links.
pub fn model_owning(path: &Path) -> Option<&Path> {
    let (folder, name) = split(path)?;
    let is_model = || WEIGHT_FILES.iter().chain(&[CTRANSLATE2_WEIGHTS]).any(|weights| folder.join(weights).is_file());
    ((CHECKPOINT_FILES.contains(&name) || EXPORT_FILES.contains(&name) || is_model_file(name)) && is_model())
        .then_some(folder)
}

/// The files of the model in `folder`, or of every model of the run there.
pub fn model_files(folder: &Path) -> Vec<PathBuf> {
    let run = Run::new(folder);
    let checkpoints = run.steps().unwrap_or_default().into_iter().map(|step| run.checkpoint_folder(step));
    let models = checkpoints.chain([run.best_folder(), folder.join(LORA_BASE), folder.into()]);
    let names = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let imported = names.filter(|name| name.to_str().is_some_and(is_model_file)).map(|name| folder.join(name));
    let imported = imported.filter(|file| model_owning(file).is_some());
    models.flat_map(|model| CHECKPOINT_FILES.map(|name| model.join(name))).chain(imported).collect()
}

/// Whether `log` holds something other than the scores of an evaluation job.
pub fn is_foreign_score_log(log: &Path) -> bool {
    is_foreign(log, START_OF_SCORES)
}

impl Run {
    /// Whether a job has ever trained in this folder.
    pub fn has_begun(&self) -> bool {
        start_of(&self.folder.join(LOCK), START_OF_LOCK.len()) == START_OF_LOCK.as_bytes()
            || Status::read(&self.folder).is_some()
            || self.has_checkpoints()
    }

    /// One that a kill left under another name counts, since the next job restores it.
    pub fn has_checkpoints(&self) -> bool {
        let steps = list_steps(&self.folder.join(CHECKPOINTS)).unwrap_or_default();
        steps.iter().any(|(_, stage)| matches!(stage, Stage::Published | Stage::Replaced))
    }

    /// Whether the run writes `path`, or would misread something there. Neither it nor the run's folder has links.
    pub fn owns(&self, path: &Path) -> bool {
        let Some(within) = path.strip_prefix(&self.folder).ok().and_then(Path::to_str) else { return false };
        match Vec::from_iter(within.split('/'))[..] {
            [CHOICES] => self.choices().is_some(),
            [HELD_OUT, name] => self.has_held_out() && HELD_OUT_FILES.contains(&name),
            [name] => RECORDS.contains(&name) || [OLD_METRICS, CHECKPOINTS, WEIGHTS].contains(&name),
            [CHECKPOINTS, name] => Stage::parse(name).is_some(),
            [TRANSLATIONS, name] => path.exists() && parse_name(name).is_some_and(|(_, step)| step.is_some()),
            _ => false,
        }
    }

    /// Whether `path` is where an evaluation job keeps this run's scores by default.
    pub fn keeps_scores_at(&self, path: &Path) -> bool {
        path == self.folder.join(EVAL).join(SCORES)
    }

    /// The status, the lock, the logs and the trace.
    pub fn record_files(&self) -> Vec<PathBuf> {
        RECORDS.map(|name| self.folder.join(name)).into()
    }

    /// A file that training would replace, and that no run wrote.
    pub fn foreign_record(&self, with_profile: bool) -> Option<PathBuf> {
        if with_profile && is_foreign(&self.profile_file(), START_OF_PROFILE) {
            return Some(self.profile_file());
        }
        // The metrics are not among these, since they are moved aside.
        let records = [LOCK, STATUS, LAST_COMMAND, TIMINGS, SAVES, CLEANING].map(|name| self.folder.join(name));
        records.into_iter().find(|file| !start_of(file, 1).is_empty()).filter(|_| !self.has_begun())
    }

    /// Whether `best` holds something that is no copy of a checkpoint, such as an average.
    pub fn has_foreign_best(&self) -> bool {
        let best = self.folder.join(BEST);
        let has_model_files = CHECKPOINT_FILES.iter().any(|name| best.join(name).exists());
        best.is_file() || (has_model_files && !best.join(MANIFEST).exists() && !best.is_symlink())
    }
}

fn split(path: &Path) -> Option<(&Path, &str)> {
    Some((path.parent()?, path.file_name()?.to_str()?))
}

/// A file that a kill cut short within `start` is ours too.
fn is_foreign(file: &Path, start: &str) -> bool {
    !start.as_bytes().starts_with(&start_of(file, start.len()))
}

/// Empty unless `path` is a regular file, since opening a pipe would wait for a writer.
fn start_of(path: &Path, length: usize) -> Vec<u8> {
    let mut start = Vec::new();
    if fs::metadata(path).is_ok_and(|metadata| metadata.is_file()) {
        drop(File::open(path).and_then(|file| file.take(length as u64).read_to_end(&mut start)));
    }
    start
}
