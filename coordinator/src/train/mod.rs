//! A run from its config to its end. Every setting is settled, and what is wrong refused, before any worker starts.

mod auto;
mod corpus;
mod decay;
mod evaluation;
mod evaluation_plan;
mod gather;
mod held_out;
mod live_status;
mod micro_batch;
mod origin;
mod outlook;
mod overhead;
mod replicas;
mod restarts;
mod resume;
mod run_log;
mod stragglers;
mod supervise;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use lockstep_checkpoint::{Reason, Run, RunLock, Status};
use lockstep_engine::DeviceOptions;
use lockstep_engine::description::Description;
use lockstep_protocol::{Ending, Exchange, Job, Timeout};
use lockstep_spec::layers::{EvalDevice, Layer, Preset};
use lockstep_spec::setting::{DTYPE, PATIENCE, PROFILE, TRAIN_EPOCHS, TRAIN_STEPS};
use lockstep_spec::{Hardware, Processor, RunSpec, SearchRequest};
use lockstep_text::{check_stdin, fingerprint};

use crate::cluster::Cluster;
use crate::corpus::{CorpusConfig, OnProgress};
use crate::error::{Error, Severity, require_utf8};
use crate::evaluate::TestSetFiles;
use crate::hardware::{LinkChecker, Machine, WantedWorkers, Work};
use corpus::{CorpusFiles, TrainingCorpus};
use evaluation_plan::EvaluationConfig;
use live_status::LiveStatus;
use origin::Origin;
pub use overhead::{Cause, Finding};
pub use run_log::Observer;

#[derive(Clone)]
pub struct TrainConfig {
    pub run_folder: PathBuf,
    pub corpus: CorpusConfig,
    /// A store to train on, in place of the corpus's files.
    pub prepared: Option<PathBuf>,
    /// A model to fine-tune. A resume ignores it.
    pub init_from: Option<PathBuf>,
    pub preset: Option<Preset>,
    /// What the user asks for.
    pub asked: Layer,
    /// What `asked` and the preset leave out is chosen to suit the corpus.
    pub is_auto: bool,
    pub device: DeviceOptions,
    pub timeout: Timeout,
    /// When to save and stop, if the run has not finished by then.
    pub stop_at: Option<Instant>,
    pub test_sets: TestSetFiles,
    /// How test sets are translated. The precision is that of the setting `eval_dtype`.
    pub search: SearchRequest,
    /// A program that scores translations.
    pub metric_command: Option<PathBuf>,
    /// A config file that repeats this command, for the run to keep.
    pub command: Option<String>,
    /// The command names no corpus of its own, and any in `corpus` is the last command's.
    pub repeats_last_command: bool,
    /// The corpus is made up to measure speed, so the model does not matter.
    pub is_synthetic: bool,
}

impl TrainConfig {
    /// Refuses the paths that workers could not be sent.
    pub fn check_paths(&self) -> Result<(), Error> {
        require_utf8(&self.run_folder)?;
        self.init_from.iter().chain(&self.prepared).try_for_each(|path| require_utf8(path))
    }

    fn preset_layer(&self) -> Layer {
        match self.preset {
            Some(preset) if self.init_from.is_some() => preset.without_sizes(),
            Some(preset) => preset.layer(),
            None => Layer::default(),
        }
    }
}

/// A finished run, still locked.
pub struct Trained {
    pub step: u64,
    _lock: Arc<RunLock>,
}

/// Starts or resumes a run. Without a `cluster`, the workers are this process's children.
pub fn train<O: Observer>(
    config: &TrainConfig,
    cluster: Option<&mut Cluster>,
    on_progress: impl OnProgress,
) -> Result<Trained, Error> {
    config.check_paths()?;
    let run = Run::new(&config.run_folder);
    let lock = Arc::new(run.lock()?);
    let status_before = Status::read(run.folder());
    let outcome = train_locked::<O>(config.clone(), &run, &lock, cluster, on_progress);
    // Whatever failed in a folder that has gone, that is the cause.
    if outcome.is_err() {
        lock.folder()?;
    }
    // A command that is refused has changed nothing, and a finished run is finished still.
    if let (Err(error), Some(status)) = (&outcome, status_before)
        && error.severity() == Severity::BadInput
    {
        status.put_back(&lock)?;
    }
    Ok(Trained { step: outcome?, _lock: lock })
}

/// Returns the last step.
fn train_locked<O: Observer>(
    mut config: TrainConfig,
    run: &Run,
    lock: &Arc<RunLock>,
    mut cluster: Option<&mut Cluster>,
    on_progress: impl OnProgress,
) -> Result<u64, Error> {
    Cluster::remove_stale_files(cluster.as_deref(), run.folder(), config.timeout);

    // The settings, and the machine that decides some of their defaults.
    corpus::adopt_last(&mut config, run)?;
    check_stdin(config.corpus.files().chain(config.test_sets.paths()))?;
    Cluster::while_idle(cluster.as_deref_mut(), || corpus::adopt_cleaning(&mut config, run))?;
    let shared_store = Cluster::while_idle(cluster.as_deref_mut(), || corpus::adopt_prepared(&mut config))?;
    let mut files = CorpusFiles::default();
    let choices = Cluster::while_idle(cluster.as_deref_mut(), || {
        auto::apply(&mut config, run, shared_store.as_ref(), &mut files)
    })?;
    let (origin, settings) = Origin::find(&config, run)?;
    let saved = origin.trainer_state();
    Cluster::while_idle(cluster.as_deref_mut(), || {
        held_out::adopt(&mut config, settings.validation_pairs, run, &origin, &mut files)
    })?;
    let wanted = WantedWorkers {
        count: settings.workers,
        may_share_gpus: settings.share_gpus,
        reserved_gpu: settings.eval_device.and_then(EvalDevice::gpu),
    };
    let recorded = saved.map(|saved| &saved.settings.hardware.processor);
    let machine = Machine::find(&config.device, wanted, cluster.as_deref(), recorded)?;
    let exchange = machine.exchange()?;
    let mut recipe = settings.recipe(machine.fastest_precision(origin.model));
    let evaluation = EvaluationConfig::of(&config, &settings, &origin, &machine)?;
    let choices = choices.map(|choices| choices.as_config(config.asked.dtype.is_none().then_some(recipe.precision)));
    if let Some(choices) = &choices {
        O::chose(choices);
    }

    // The status comes before any long work, or a lengthened run that is stopped there would still count as finished.
    let step = saved.map_or(0, |saved| saved.progress.step);
    let has_its_length = saved.is_some_and(|saved| settings.length().is_reached(&saved.progress));
    let mut status = LiveStatus::new(Arc::clone(lock), step);
    if !has_its_length {
        status.start()?;
    }

    // The corpus, as far as a resume needs it to tell that this is the same run.
    let corpus = Cluster::while_idle(cluster.as_deref_mut(), || {
        let resumed = saved.map(|saved| &saved.settings.corpus);
        let own_store = || corpus::own_store(run, resumed.filter(|_| config.repeats_last_command)?);
        let store = shared_store.or_else(own_store);
        TrainingCorpus::find(&config.corpus, files, &settings, store, run, origin.vocabulary(), resumed)
    })?;
    if let Some(saved) = saved {
        resume::check_same_corpus(run, &corpus, &saved.settings)?;
        if let Some((reason, how)) = reason_to_end(step, has_its_length, evaluation.as_ref()) {
            status.end(reason)?;
            tracing::info!("{} {how}", run.folder().display());
            if settings.profile {
                tracing::warn!("no step was left for {PROFILE} to time");
            }
            return Ok(step);
        }
    }

    // The checks of the GPUs and of the link between them.
    let work = Work { model: origin.model, precision: recipe.precision, precision_setting: DTYPE, searches: false };
    let mut processor = machine.checked(work, cluster.as_deref_mut())?;
    if let (Processor::Cuda(choices), Exchange::Nccl) = (&mut processor, exchange) {
        let checker = LinkChecker { places: &machine.places, timeout: config.timeout, trusts_earlier: true };
        *choices = checker.passing_choices(choices, cluster.as_deref_mut())?;
    }

    // The store, whose vocabulary completes the model, and then what fits in memory.
    lock.folder()?;
    let store = Cluster::while_idle(cluster.as_deref_mut(), || corpus.prepare(run, on_progress))?;
    let vocabulary = origin.vocabulary().unwrap_or(&store.vocabulary);
    let model = origin.model_with(vocabulary)?;
    recipe.optimizer.decay = Cluster::while_idle(cluster.as_deref_mut(), || {
        let resumed = saved.map(|saved| (saved.progress, saved.settings.recipe.optimizer.decay));
        decay::settle(&recipe, settings.length(), &store, resumed, config.asked.decay_steps.is_some())
    })?;
    // A resume may name the size that was learnt, and the next one again the size that was requested.
    let requested_vocab_size = saved.map(|saved| saved.settings.requested_vocab_size).or(settings.vocab_size);
    let mut spec = RunSpec {
        model,
        requested_vocab_size: requested_vocab_size.unwrap_or(model.vocab_size),
        corpus: corpus::identity(&store, settings.validation_pairs),
        recipe,
        hardware: Hardware {
            processor,
            workers: machine.places.len(),
            micro_batch_size: 0,
            bucket_kib: settings.bucket_size,
            nccl_sms: Some(settings.nccl_sms).filter(|&count| count > 0),
            shards_optimizer: settings.shard_optimizer,
        },
    };
    let description =
        Description::new(model, vocabulary.clone(), origin.notes(&store.manifest.findings.source_tag_ids));
    let evaluation = evaluation.map(|evaluation| evaluation.plan(&description)).transpose()?;
    let is_new_command = saved.is_none() || config.command != fs::read_to_string(run.last_command_file()).ok();
    if is_new_command && !config.is_synthetic {
        let test_sets = evaluation.as_ref().map(|plan| &plan.sets);
        Cluster::while_idle(cluster.as_deref_mut(), || outlook::warn(&settings, &spec.recipe, &store, test_sets))?;
    }
    let room = match &evaluation {
        Some(plan) => plan.set_memory_aside(&machine.places)?,
        None => machine.places.clone(),
    };
    let arena_bytes =
        micro_batch::settle(&mut spec, settings.micro_batch_size, saved.map(|saved| &saved.settings), &room)?;

    lock.folder()?;
    let start = Cluster::while_idle(cluster.as_deref_mut(), || origin.start(run, &spec.recipe))?;
    let job = Job {
        run_folder: run.folder().into(),
        corpus_fingerprint: fingerprint(&store.corpus_file())?.unwrap_or_default(),
        corpus_checksum: store.manifest.corpus_xxh3_128.clone(),
        corpus_file: store.corpus_file(),
        tokenizer: vocabulary.to_json(),
        notes: description.notes,
        start,
        progress: match saved {
            Some(saved) => resume::progress(run, saved, &spec)?,
            None => origin.first_progress(&spec.recipe),
        },
        spec,
        settings,
        exchange,
        places: machine.places,
    };
    lock.folder()?;
    if let Some(choices) = &choices {
        run.write_choices(choices)?;
    }
    if let Some(command) = &config.command {
        run.write_last_command(command)?;
    }
    let mut observer = O::start(&job, arena_bytes);
    let evaluation = evaluation.map(|plan| plan.start(&job, config.timeout)).transpose()?;
    let (ending, last_step) = restarts::run_job(job, &config, cluster, evaluation, status, &mut observer)?;
    if let Ending::Stopped(step) = ending {
        return Err(Error::Stopped(format!("stopped at step {step}; the same command resumes the run")));
    }
    observer.finished();
    if ending == Ending::StoppedEarly {
        tracing::info!("ran out of patience at step {last_step}; the best model is {}", run.best_folder().display());
    }
    Ok(last_step)
}

/// Why a run that resumes at `step` has nothing left to do, not even to score that step.
fn reason_to_end(step: u64, has_its_length: bool, evaluation: Option<&EvaluationConfig>) -> Option<(Reason, String)> {
    let history = evaluation.map(|evaluation| &evaluation.history);
    if history.is_some_and(|history| !history.has(step)) {
        None
    } else if has_its_length {
        Some((Reason::Length, format!("has finished, at step {step}; raise {TRAIN_STEPS} or {TRAIN_EPOCHS} to go on")))
    } else if history.is_some_and(|history| history.must_stop_early(step)) {
        Some((Reason::Patience, format!("ran out of patience at step {step}; raise {PATIENCE} to go on")))
    } else {
        None
    }
}
