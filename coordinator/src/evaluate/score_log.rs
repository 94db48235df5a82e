//! The scores and translations that an evaluation job keeps, so that a later job need not repeat its work.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use lockstep_checkpoint::{Event, Metrics, Model, Run, SCORES, Score, write_translations};
use lockstep_spec::setting::OUTPUT_DIR;

use super::{EvalConfig, EvalOptions, Scope, TestResult, TestSet};
use crate::error::{Error, refuse};

pub struct ScoreLog {
    /// `None` if nothing is kept.
    folder: Option<PathBuf>,
    file: Option<Metrics>,
    earlier: Vec<Score>,
}

impl ScoreLog {
    pub fn new(config: &EvalConfig, sets: &[TestSet]) -> Result<Self, Error> {
        let default = (config.scope != Scope::One).then(|| Run::new(&config.model).eval_folder());
        let mut log = Self { folder: config.output_dir.clone().or(default), file: None, earlier: Vec::new() };
        let Some(folder) = &log.folder else { return Ok(log) };
        let names = Vec::from_iter(sets.iter().map(|set| set.name.as_str()));
        config.guard.check_scores(folder, &config.model, config.scope, &names)?;
        // The default folder is opened later, since it lies in a run that may not exist yet.
        if config.output_dir.is_some() {
            log.file = Some(open(folder).or_else(|problem| refuse!("{problem}; choose another {OUTPUT_DIR}"))?);
        }
        // Nothing tells that an earlier score came from the same program.
        if config.scope != Scope::One && config.metric_command.is_none() {
            log.earlier = Metrics::read(&folder.join(SCORES))?;
        }
        Ok(log)
    }

    pub fn steps_scored_earlier(&self) -> BTreeSet<u64> {
        self.earlier.iter().filter_map(|score| score.step).collect()
    }

    /// The scores of these weights, if they have been scored on all `sets` with just these `options`.
    pub fn earlier_scores(&self, model: &Model, sets: &[TestSet], options: &EvalOptions) -> Option<Vec<Score>> {
        let checksum = &*model.checksum()?;
        let earlier_score = |set: &TestSet| {
            let settings = set.settings(options);
            let score = self.earlier.iter().rfind(|score| {
                score.step == model.step() && score.checksum.as_deref() == Some(checksum) && score.settings == settings
            })?;
            Some(Score { set: set.name.clone(), ..score.clone() })
        };
        sets.iter().map(earlier_score).collect()
    }

    pub fn add(&mut self, results: &[TestResult]) -> Result<(), Error> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let file = match self.file.take().map_or_else(|| open(folder), Ok) {
            Ok(file) => self.file.insert(file),
            Err(problem) => {
                tracing::warn!("{problem}; pass {OUTPUT_DIR} to keep the scores and translations");
                self.folder = None;
                return Ok(());
            }
        };
        for result in results {
            write_translations(folder, &result.score, &result.translations)?;
        }
        Ok(file.append(&Vec::from_iter(results.iter().map(|result| Event::Eval(&result.score))))?)
    }
}

fn open(folder: &Path) -> Result<Metrics, String> {
    std::fs::create_dir_all(folder).map_err(|error| format!("cannot make {}: {error}", folder.display()))?;
    Metrics::open_scores(&folder.join(SCORES)).map_err(|error| error.to_string())
}
