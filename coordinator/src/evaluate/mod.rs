//! An evaluation job: one model, or a run's checkpoints one after another, scored on test sets.

mod checkpoints;
mod evaluators;
mod metric_command;
mod score_log;
mod scoring;
mod test_sets;

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use lockstep_checkpoint::{Model, Score, TrainerState};
use lockstep_engine::DeviceOptions;
use lockstep_engine::description::Description;
use lockstep_engine::sentences::length_setting;
use lockstep_protocol::Timeout;
use lockstep_spec::layers::TrainSettings;
use lockstep_spec::setting::{ALL, MODEL, WATCH};
use lockstep_spec::{Ensemble, Languages, SearchRequest};
use lockstep_text::check_stdin;
use serde::Deserialize;

use crate::INTERRUPTS;
use crate::cluster::Cluster;
use crate::error::{Error, refuse, require_utf8};
use crate::guard::Guard;
use crate::hardware::{Machine, WantedWorkers};
pub use checkpoints::Scope;
use checkpoints::{Checkpoints, Next};
pub(crate) use evaluators::Evaluators;
pub(crate) use metric_command::MetricCommand;
use score_log::ScoreLog;
pub(crate) use scoring::{EncodedTestSets, TestResult};
pub use test_sets::TestSetFiles;
pub(crate) use test_sets::{EvalOptions, TestSet};

/// The time between two looks at a live run.
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct EvalConfig {
    /// A model's folder or a run's.
    pub model: PathBuf,
    /// Further models, which form an ensemble with that one.
    pub others: Vec<PathBuf>,
    pub scope: Scope,
    /// Where scores and translations are kept. By default, those of a run's checkpoints are kept in the run.
    pub output_dir: Option<PathBuf>,
    pub test_sets: TestSetFiles,
    pub search: SearchRequest,
    /// A program that scores translations.
    pub metric_command: Option<PathBuf>,
    pub languages: Languages,
    /// By default, what the model was trained with.
    pub label_smoothing: Option<f32>,
    /// Lines are token ids.
    pub ids: bool,
    pub device: DeviceOptions,
    pub workers: WantedWorkers,
    pub timeout: Timeout,
    pub guard: Guard,
}

/// Is given each model's scores, one for each test set, and may end the job.
pub type OnScores<'a, B> = &'a mut dyn FnMut(&[Score]) -> ControlFlow<B>;

/// Without a `cluster`, the evaluators are this process's children.
pub fn evaluate<B>(
    config: &EvalConfig,
    cluster: Option<&mut Cluster>,
    on_scores: OnScores<'_, B>,
) -> Result<ControlFlow<B>, Error> {
    config.others.iter().chain([&config.model]).try_for_each(|model| require_utf8(model))?;
    if !config.others.is_empty() && config.scope != Scope::One {
        refuse!("{ALL} and {WATCH} take one run, not an ensemble; give {MODEL} one folder");
    }
    check_stdin(config.test_sets.paths())?;
    let sets = config.test_sets.read()?;
    let mut workers = config.workers;
    if cluster.is_none() {
        workers.count.get_or_insert(1);
    }
    let machine = Machine::find(&config.device, workers, cluster.as_deref(), None)?;
    let mut checkpoints = Checkpoints::new(&config.model, config.scope)?;
    let log = ScoreLog::new(config, &sets)?;
    checkpoints.excused = log.steps_scored_earlier();
    let mut job = EvalJob { config, sets, checkpoints, log, on_scores, ended: None };
    INTERRUPTS.handled_by(|| job.run(&machine, cluster))?;
    Ok(job.ended.map_or(ControlFlow::Continue(()), ControlFlow::Break))
}

struct EvalJob<'a, B> {
    config: &'a EvalConfig,
    sets: Vec<TestSet>,
    checkpoints: Checkpoints,
    log: ScoreLog,
    on_scores: OnScores<'a, B>,
    /// Set once `on_scores` has ended the job.
    ended: Option<B>,
}

/// Models of one kind are served by the same evaluators. A run's checkpoints are, unless it was begun anew.
#[derive(PartialEq)]
struct ModelKind {
    ensemble: Ensemble,
    tokenizer: Option<String>,
    options: EvalOptions,
}

impl<B> EvalJob<'_, B> {
    fn run(&mut self, machine: &Machine, mut cluster: Option<&mut Cluster>) -> Result<(), Error> {
        let mut next = self.next_model(|| wait_a_moment(cluster.as_deref_mut()))?;
        while let Some((mut models, kind)) = next.take() {
            let ModelKind { ref ensemble, options, .. } = kind;
            let description = self.description_of(&models)?;
            description.warn_of_ignored_settings();
            let command =
                self.config.metric_command.clone().map(|program| MetricCommand::new(program, self.config.timeout));
            let sets = EncodedTestSets::new(self.sets.clone(), options, command, &description)?;
            let precision = options.translator.decode.precision;
            let processor = machine.checked_for_inference(ensemble, precision, cluster.as_deref_mut())?;
            let setups =
                machine.places.iter().map(|place| sets.setup(ensemble.clone(), processor.clone(), place.clone()));
            let launched = cluster.as_deref_mut().map(|cluster| &mut cluster.group);
            let mut evaluators = Evaluators::start(setups.collect(), launched, self.config.timeout)?;
            loop {
                self.score(&sets, &mut evaluators, &models)?;
                next = self.next_model(|| evaluators.poll())?;
                match next.take_if(|(_, next_kind)| *next_kind == kind) {
                    Some((same_kind, _)) => models = same_kind,
                    None => break,
                }
            }
        }
        Ok(())
    }

    fn score(
        &mut self,
        sets: &EncodedTestSets,
        evaluators: &mut Evaluators<'_>,
        models: &[Model],
    ) -> Result<(), Error> {
        let model = &models[0];
        let mut results = match sets.score(evaluators, models) {
            Err(Error::Failed { .. }) if !model.folder().exists() => {
                self.checkpoints.note_pruned(model);
                return Ok(());
            }
            results => results?,
        };
        match results.iter_mut().find_map(|result| result.not_a_number.take()) {
            Some(error) if self.config.scope == Scope::One => return Err(error.into()),
            Some(error) => tracing::warn!("step {}: {error}", model.step().unwrap_or_default()),
            None => {}
        }
        // Among a run's checkpoints the early ones often go on for ever, which is no news.
        if self.config.scope == Scope::One {
            results.iter().for_each(warn_of_cut_lines);
        }
        self.log.add(&results)?;
        self.show(&Vec::from_iter(results.into_iter().map(|result| result.score)));
        Ok(())
    }

    fn show(&mut self, scores: &[Score]) {
        self.ended = (self.on_scores)(scores).break_value();
    }

    /// The next model that has not been scored before, with the rest of its ensemble. `wait` returns after a moment.
    fn next_model(
        &mut self,
        mut wait: impl FnMut() -> Result<(), Error>,
    ) -> Result<Option<(Vec<Model>, ModelKind)>, Error> {
        while self.ended.is_none() {
            match self.checkpoints.next()? {
                Next::NoMore => break,
                Next::NotYet => {
                    let started = Instant::now();
                    while started.elapsed() < PAUSE {
                        wait()?;
                    }
                }
                Next::Model(model) => {
                    let others = self.config.others.iter().map(|folder| Model::open(folder));
                    let models = [Ok(*model)].into_iter().chain(others).collect::<Result<Vec<_>, _>>()?;
                    let model = &models[0];
                    let description = self.description_of(&models)?;
                    let options = self.options_for(model, &description)?;
                    let Some(scores) = self.log.earlier_scores(model, &self.sets, &options) else {
                        let kind = ModelKind { ensemble: description.ensemble, tokenizer: model.tokenizer()?, options };
                        return Ok(Some((models, kind)));
                    };
                    let step = model.step().unwrap_or_default();
                    tracing::info!("step {step} was scored before, with the same data and settings");
                    if self.config.scope == Scope::All {
                        self.show(&scores);
                    }
                }
            }
        }
        Ok(None)
    }

    fn description_of(&self, models: &[Model]) -> Result<Description, Error> {
        Ok(Description::of_ensemble(models, self.config.ids, &self.config.languages)?)
    }

    fn options_for(&self, model: &Model, description: &Description) -> Result<EvalOptions, Error> {
        let config = self.config;
        let label_smoothing = config.label_smoothing.or_else(|| trained_label_smoothing(model));
        Ok(EvalOptions {
            translator: description.search(&config.search)?,
            label_smoothing: label_smoothing.unwrap_or(TrainSettings::default().label_smoothing),
            ids: config.ids,
        })
    }
}

fn warn_of_cut_lines(TestResult { score, cut_lines, .. }: &TestResult) {
    if let Some(first) = cut_lines.first() {
        tracing::warn!(
            "the search reached the length limit on {} of the {} lines of {}, the first being line {first}; raise {}",
            cut_lines.len(),
            score.sentences,
            score.set,
            length_setting(&score.settings.search)
        );
    }
}

/// A checkpoint records it with its recipe, and a model from the Model Garden in its `config.json`.
fn trained_label_smoothing(model: &Model) -> Option<f32> {
    #[derive(Deserialize)]
    struct Config {
        label_smoothing: f32,
    }
    match model.trainer_state::<TrainerState>() {
        Some(state) => Some(state.settings.recipe.label_smoothing),
        None => Some(model.config::<Config>().ok()?.label_smoothing).filter(|rate| (0.0..1.0).contains(rate)),
    }
}

/// The wait of a job that has no evaluators yet.
fn wait_a_moment(cluster: Option<&mut Cluster>) -> Result<(), Error> {
    let until = Instant::now() + PAUSE / 5;
    match cluster {
        _ if INTERRUPTS.asked() => return Err(Error::Interrupted("the evaluation was stopped".into())),
        Some(cluster) => cluster.group.poll_until(|| Instant::now() > until)?,
        None => std::thread::sleep(PAUSE / 5),
    }
    Ok(())
}
