//! Gives the workers all the sentences that are waiting, and between such batches looks after them and their model.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use lockstep_coordinator::Error;
use lockstep_coordinator::inference::{Inference, InferenceConfig};
use lockstep_engine::description::Description;
use lockstep_engine::weights::check_finite;
use lockstep_spec::{Hypothesis, Source, TranslatorOptions};
use tokio::sync::oneshot;

use crate::ServerConfig;
use crate::metrics::Metrics;
use crate::watch::Watch;

/// The time between two looks at the workers and at a watched run.
const PAUSE: Duration = Duration::from_millis(250);
/// Further requests wait for the next turn, so that the first ones get their answers soon.
const MOST_BATCHES_AT_ONCE: usize = 4;
/// See [`Batcher::gather`].
const LONGEST_WAIT_FOR_CLIENTS: Duration = Duration::from_millis(50);

/// For each source its hypotheses, or `None` if its scores were not numbers.
pub type Results = Vec<Option<Vec<Hypothesis>>>;

pub struct Job {
    pub sources: Vec<Source>,
    /// It is dropped if there are no workers.
    pub reply: oneshot::Sender<Results>,
}

pub struct Batcher<'a> {
    config: &'a ServerConfig,
    pub description: Description,
    pub options: TranslatorOptions,
    /// `None` after a failure that no replacement of one worker mends.
    workers: Option<Inference<'static>>,
    watch: Watch,
    metrics: Arc<Metrics>,
    last_warning: String,
}

impl<'a> Batcher<'a> {
    pub fn start(config: &'a ServerConfig, metrics: Arc<Metrics>) -> Result<Self, Error> {
        let watch = Watch::new(&config.inference.models, config.watches);
        let inference = InferenceConfig { models: watch.folders(), ..config.inference.clone() };
        let (workers, options) = Inference::for_server(&inference, &config.search)?;
        metrics.model_loads.inc();
        metrics.is_ready.set(1);
        let description = workers.description.clone();
        Ok(Self { config, description, options, workers: Some(workers), watch, metrics, last_warning: String::new() })
    }

    /// Returns when no more `jobs` can come.
    pub fn run(mut self, jobs: &Receiver<Job>) {
        let mut batch = Vec::new();
        let mut maintained = Instant::now();
        loop {
            if maintained.elapsed() >= PAUSE {
                self.maintain();
                maintained = Instant::now();
            }
            if batch.is_empty() {
                match jobs.recv_timeout(PAUSE) {
                    Ok(job) => batch.push(job),
                    Err(RecvTimeoutError::Timeout) => continue,
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                self.gather(&mut batch, jobs, 0, Duration::ZERO);
            }
            let started = Instant::now();
            let answers = self.translate(std::mem::take(&mut batch));
            self.gather(&mut batch, jobs, 0, Duration::ZERO);
            let expected = batch.len() + answers.len();
            answers.into_iter().for_each(|(reply, results)| drop(reply.send(results)));
            self.gather(&mut batch, jobs, expected, (started.elapsed() / 10).min(LONGEST_WAIT_FOR_CLIENTS));
        }
    }

    /// Adds the jobs that are waiting. A client that has its answer often sends again at once, so this allows a short
    /// `wait` until there are as many as `expected`. Otherwise clients would take turns in two half-empty batches.
    fn gather(&self, batch: &mut Vec<Job>, jobs: &Receiver<Job>, expected: usize, wait: Duration) {
        let deadline = Instant::now() + wait;
        let room =
            MOST_BATCHES_AT_ONCE * self.options.batch_size * self.workers.as_ref().map_or(1, |it| it.worker_count);
        let mut sentences: usize = batch.iter().map(|job| job.sources.len()).sum();
        while sentences < room {
            let wait = if batch.len() < expected {
                deadline.saturating_duration_since(Instant::now())
            } else {
                Duration::ZERO
            };
            let Ok(job) = jobs.recv_timeout(wait) else { break };
            sentences += job.sources.len();
            batch.push(job);
        }
    }

    fn translate(&mut self, mut batch: Vec<Job>) -> Vec<(oneshot::Sender<Results>, Results)> {
        let queued: usize = batch.iter().map(|job| job.sources.len()).sum();
        batch.retain(|job| !job.reply.is_closed());
        let sources = Vec::from_iter(batch.iter().flat_map(|job| job.sources.iter().cloned()));
        let results = self.with_workers(|workers| workers.translate(vec![sources]));
        self.metrics.queued_sentences.sub(queued as i64);
        let Some(results) = results else { return Vec::new() };
        self.metrics.batches.inc();
        self.metrics.sentences.inc_by(results.len() as u64);
        let mut results = results.into_iter();
        batch.into_iter().map(|job| (job.reply, results.by_ref().take(job.sources.len()).collect())).collect()
    }

    fn maintain(&mut self) {
        self.with_workers(Inference::supervise);
        let outcome = match self.workers {
            None => self.restart(),
            Some(_) if self.watch.has_changed() => self.take_up_new_model(),
            Some(_) => return,
        };
        // A model that is gone stays so for many tries.
        let warning = outcome.err().map(|error| error.to_string()).unwrap_or_default();
        if !warning.is_empty() && warning != self.last_warning {
            tracing::warn!("the model was not loaded: {warning}");
        }
        self.last_warning = warning;
    }

    fn restart(&mut self) -> Result<(), Error> {
        let (workers, _) = Inference::for_server(&self.present_config(), &self.config.search)?;
        self.check_alike(&workers.description)?;
        self.workers = Some(workers);
        self.metrics.model_loads.inc();
        self.metrics.is_ready.set(1);
        Ok(())
    }

    /// The model is checked first, since the workers cannot go back to the one that it replaces.
    fn take_up_new_model(&mut self) -> Result<(), Error> {
        let models = self.present_config().open_models()?;
        self.check_alike(&Description::for_any_language(&models, &self.config.inference.languages)?)?;
        models.iter().try_for_each(|model| check_finite(model, model.spec()?, "its training has diverged"))?;
        if self.with_workers(|workers| workers.load(&models)).is_some() {
            self.metrics.model_loads.inc();
            for model in &models {
                let step = model.step().map(|step| format!(", of step {step}")).unwrap_or_default();
                tracing::info!("now serving {}{step}", model.folder().display());
            }
        }
        Ok(())
    }

    fn present_config(&self) -> InferenceConfig {
        InferenceConfig { models: self.watch.folders(), ..self.config.inference.clone() }
    }

    /// The requests in the queue are in the first model's ids.
    fn check_alike(&self, other: &Description) -> Result<(), Error> {
        let sizes = |it: &Description| {
            Vec::from_iter(it.ensemble.members().iter().map(|member| member.with_quantization(None)))
        };
        if sizes(other) == sizes(&self.description) && other.vocabulary.same_as(&self.description.vocabulary) {
            return Ok(());
        }
        Err(Error::Refused("it has other sizes or another vocabulary than the first; start the server again".into()))
    }

    fn with_workers<T>(&mut self, work: impl FnOnce(&mut Inference<'static>) -> Result<T, Error>) -> Option<T> {
        let outcome = work(self.workers.as_mut()?);
        if let Err(error) = &outcome {
            tracing::warn!("{error}; starting the workers again");
            self.metrics.is_ready.set(0);
            self.workers = None;
        }
        outcome.ok()
    }
}
