//! Setting up the evaluator that works beside training.

use lockstep_checkpoint::{Criterion, Metrics, Run};
use lockstep_engine::description::Description;
use lockstep_protocol::{EvaluatorSetup, Job, Timeout};
use lockstep_spec::layers::TrainSettings;
use lockstep_spec::setting::{
    BEST_METRIC, BLEU_REF, BLEU_SOURCE, BLEU_TSV, DECODE_BATCH_SIZE, EVAL_DEVICE, EVAL_DTYPE, KEEP_BEST,
    METRIC_COMMAND, PATIENCE, STEPS_BETWEEN_EVALS, VALIDATION_PAIRS,
};
use lockstep_spec::{Metric, Place, SearchRequest};
use lockstep_worker::Evaluator;

use super::TrainConfig;
use super::evaluation::{Evaluation, History};
use super::origin::Origin;
use crate::error::{Error, refuse};
use crate::evaluate::{EncodedTestSets, EvalOptions, Evaluators, MetricCommand, TestSet};
use crate::hardware::{Machine, Work};

/// What a second process takes on a GPU before it has allocated anything.
const CONTEXT_BYTES: usize = 768 << 20;

/// What is known before there is a vocabulary.
pub struct EvaluationConfig {
    sets: Vec<TestSet>,
    options: EvalOptions,
    command: Option<MetricCommand>,
    machine: Machine,
    pub history: History,
}

pub struct EvaluationPlan {
    pub sets: EncodedTestSets,
    setup: EvaluatorSetup,
    history: History,
}

impl EvaluationConfig {
    /// `None` without a test set.
    pub fn of(
        config: &TrainConfig,
        settings: &TrainSettings,
        origin: &Origin,
        training: &Machine,
    ) -> Result<Option<Self>, Error> {
        let step = origin.trainer_state().map(|saved| saved.progress.step);
        let mut scores = Metrics::scores(&config.run_folder)?;
        scores.retain(|score| score.step <= step);
        let sets = config.test_sets.read_for_run(&scores)?;
        if sets.is_empty() {
            check_none_is_needed(config, settings)?;
            return Ok(None);
        }
        if settings.best_metric == Metric::Command && config.metric_command.is_none() {
            refuse!(
                "{BEST_METRIC} command needs {METRIC_COMMAND} PROGRAM, which no run remembers; pass it, or another metric"
            );
        }

        let mut translator = origin.search(&SearchRequest { precision: settings.eval_dtype, ..config.search })?;
        translator.max_length = translator.max_length.max(settings.max_length);
        let options = EvalOptions { translator, label_smoothing: settings.label_smoothing, ids: config.corpus.ids };
        let bits = origin.model.variant.quantization.map(|quantization| quantization.bits);
        let criterion = Criterion::new(settings.retention(), sets.iter().map(|set| set.settings(&options)), bits);
        let history = History::new(&scores, settings, criterion);
        let command = config.metric_command.clone().map(|program| MetricCommand::new(program, config.timeout));
        let machine = training.for_evaluator(&config.device, settings.eval_device, settings.eval_threads)?;
        Ok(Some(Self { sets, options, command, machine, history }))
    }

    pub fn plan(mut self, description: &Description) -> Result<EvaluationPlan, Error> {
        description.warn_of_ignored_settings();
        let sets = EncodedTestSets::new(self.sets, self.options, self.command, description)?;
        let model = description.spec;
        let precision = self.options.translator.decode.precision;
        let work = Work { model, precision, precision_setting: EVAL_DTYPE, searches: true };
        let setup = sets.setup(model.into(), self.machine.checked(work, None)?, self.machine.places.remove(0));
        Ok(EvaluationPlan { sets, setup, history: self.history })
    }
}

/// Refuses the settings that make no sense without a test set.
fn check_none_is_needed(config: &TrainConfig, settings: &TrainSettings) -> Result<(), Error> {
    let asked = &config.asked;
    for (setting, is_asked) in [
        (PATIENCE, asked.patience.is_some()),
        (KEEP_BEST, asked.keep_best.is_some_and(|count| count > 0)),
        (EVAL_DEVICE, asked.eval_device.is_some()),
        (METRIC_COMMAND, config.metric_command.is_some()),
    ] {
        if is_asked {
            refuse!(
                "{setting} needs a test set; pass {BLEU_SOURCE} FILE and {BLEU_REF} FILE, or {BLEU_TSV} FILE, or \
                 {VALIDATION_PAIRS} N"
            );
        }
    }
    if settings.keep_best > 0 {
        refuse!(
            "{} was trained with {KEEP_BEST} {}, which needs a test set; pass {BLEU_SOURCE} FILE and {BLEU_REF} FILE, or \
             {KEEP_BEST} 0 to let those checkpoints be pruned",
            config.run_folder.display(),
            settings.keep_best
        );
    }
    if Run::new(&config.run_folder).best_folder().exists() {
        tracing::warn!(
            "the run was scored on a test set until now, but this command names none, so its best model and early \
             stopping are left as they are; pass {BLEU_SOURCE} and {BLEU_REF} to go on scoring"
        );
    }
    if asked.steps_between_evals.is_some() {
        tracing::warn!("{STEPS_BETWEEN_EVALS} does nothing without {BLEU_SOURCE} and {BLEU_REF}, or {BLEU_TSV}");
    }
    Ok(())
}

impl EvaluationPlan {
    /// `places`, with the evaluator's memory taken off the GPU that it shares.
    pub fn set_memory_aside(&self, places: &[Place]) -> Result<Vec<Place>, Error> {
        let bytes = Evaluator::arena_bytes(&self.setup)?;
        let mut places = places.to_vec();
        let Some(own) = &self.setup.place.gpu else { return Ok(places) };
        for gpu in places.iter_mut().filter_map(|place| place.gpu.as_mut()).filter(|gpu| gpu.uuid == own.uuid) {
            gpu.memory_bytes = gpu.memory_bytes.saturating_sub(bytes + CONTEXT_BYTES.min(gpu.memory_bytes / 8));
            if gpu.memory_bytes == 0 {
                refuse!(
                    "the evaluator needs {} MiB, which leaves no room to train on GPU {}; lower {DECODE_BATCH_SIZE}, or \
                     use {EVAL_DEVICE}",
                    bytes >> 20,
                    gpu.ordinal
                );
            }
        }
        Ok(places)
    }

    /// Returns once the evaluator holds its memory.
    pub fn start(self, job: &Job, timeout: Timeout) -> Result<Evaluation, Error> {
        let device = self.setup.place.gpu.as_ref().map_or("the CPU".into(), |gpu| format!("GPU {}", gpu.ordinal));
        tracing::info!("evaluating in {} on {device}", job.settings.eval_dtype);
        let evaluators = Evaluators::start(vec![self.setup], None, timeout)?;
        Evaluation::start(Run::new(&job.run_folder), self.history, self.sets, evaluators)
    }
}
