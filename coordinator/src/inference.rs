//! Translating or scoring with a model or an ensemble, on as many workers as are asked for.

use std::path::PathBuf;

use lockstep_checkpoint::Model;
use lockstep_engine::DeviceOptions;
use lockstep_engine::description::Description;
use lockstep_protocol::{Answer, EvaluatorSetup, Task, Timeout};
use lockstep_spec::{
    Hypothesis, Languages, PairScore, Precision, ScorerOptions, SearchProfile, SearchRequest, Source, TranslatorOptions,
};
use lockstep_worker::Evaluator;

use crate::cluster::Cluster;
use crate::error::{Error, require_utf8};
use crate::evaluate::Evaluators;
use crate::hardware::{Machine, WantedWorkers};

#[derive(Clone)]
pub struct InferenceConfig {
    /// Each is a model's folder, or a run's for its newest good checkpoint.
    pub models: Vec<PathBuf>,
    /// Lines are token ids.
    pub ids: bool,
    pub languages: Languages,
    pub device: DeviceOptions,
    pub workers: WantedWorkers,
    pub timeout: Timeout,
}

impl InferenceConfig {
    pub fn open_models(&self) -> Result<Vec<Model>, Error> {
        self.models.iter().map(|folder| require_utf8(folder).and_then(|()| Ok(Model::open(folder)?))).collect()
    }
}

/// A model on checked devices. Unlike `engine`'s translators, it may start processes.
pub struct Inference<'a> {
    pub description: Description,
    /// How many sentences a worker takes at once.
    pub batch_size: usize,
    pub worker_count: usize,
    workers: Workers<'a>,
}

enum Workers<'a> {
    /// One worker needs no process of its own.
    Here(Box<Evaluator>),
    Processes(Box<Evaluators<'a>>),
}

impl<'a> Inference<'a> {
    /// Also returns the search that `request` comes to for this model.
    pub fn translator(
        config: &InferenceConfig,
        request: &SearchRequest,
        mut cluster: Option<&'a mut Cluster>,
    ) -> Result<(Self, TranslatorOptions), Error> {
        let opened = Opened::new(config, cluster.as_deref(), |models| {
            Description::of_ensemble(models, config.ids, &config.languages)
        })?;
        let options = opened.search(request)?;
        let setups = opened.setups(request.precision, Some(options), None, cluster.as_deref_mut())?;
        Ok((opened.start(setups, cluster, config.timeout)?, options))
    }

    /// Also returns `options`, with a length that the model has positions for.
    pub fn scorer(
        config: &InferenceConfig,
        mut options: ScorerOptions,
        mut cluster: Option<&'a mut Cluster>,
    ) -> Result<(Self, ScorerOptions), Error> {
        let opened = Opened::new(config, cluster.as_deref(), |models| {
            Description::of_ensemble(models, config.ids, &config.languages)
        })?;
        options.max_length = opened.description.ensemble.within_positions(options.max_length);
        let setups = opened.setups(options.precision, None, Some(options), cluster.as_deref_mut())?;
        Ok((opened.start(setups, cluster, config.timeout)?, options))
    }

    /// As [`Self::translator`], for sources that bring their languages. Even one worker is a process, which can be
    /// replaced, and no signal stops the work.
    pub fn for_server(config: &InferenceConfig, request: &SearchRequest) -> Result<(Self, TranslatorOptions), Error> {
        let opened = Opened::new(config, None, |models| Description::for_any_language(models, &config.languages))?;
        let options = opened.search(request)?;
        let setups = opened.setups(request.precision, Some(options), None, None)?;
        let evaluators = Evaluators::start_ignoring_signals(setups, config.timeout)?;
        Ok((opened.load(Workers::Processes(evaluators.into()), options.batch_size)?, options))
    }

    /// Takes other weights of the same sizes. After an error, the weights may be a mixture.
    pub fn load(&mut self, models: &[Model]) -> Result<(), Error> {
        match &mut self.workers {
            Workers::Here(evaluator) => Ok(evaluator.load(models)?),
            Workers::Processes(evaluators) => evaluators.load(models),
        }
    }

    /// Replaces a worker that has died while there was nothing to do.
    pub fn supervise(&mut self) -> Result<(), Error> {
        match &mut self.workers {
            Workers::Here(_) => Ok(()),
            Workers::Processes(evaluators) => evaluators.supervise(),
        }
    }

    /// Each source's hypotheses, or `None` if its scores were not numbers. The other `blocks` change no bit of a block's.
    pub fn translate(&mut self, blocks: Vec<Vec<Source>>) -> Result<Vec<Option<Vec<Hypothesis>>>, Error> {
        let translated = |answer| if let Answer::Translated(hypotheses) = answer { Some(hypotheses) } else { None };
        Ok(self.answer(blocks, Task::Translate)?.into_iter().map(translated).collect())
    }

    /// Each pair's score, or `None` if that is not a number.
    pub fn score(&mut self, blocks: Vec<Vec<[Vec<u32>; 2]>>) -> Result<Vec<Option<PairScore>>, Error> {
        let scored = |answer| if let Answer::Scored(score) = answer { Some(score) } else { None };
        Ok(self.answer(blocks, Task::Score)?.into_iter().map(scored).collect())
    }

    /// Times the search of one batch, in which no source is empty.
    pub fn profile(&mut self, batch: Vec<Source>) -> Result<SearchProfile, Error> {
        match self.answer(vec![batch], Task::Profile)?.pop() {
            Some(Answer::Profiled(profile)) => Ok(profile),
            _ => unreachable!("a profile has one answer"),
        }
    }

    fn answer<T>(&mut self, blocks: Vec<Vec<T>>, task: fn(Vec<T>) -> Task) -> Result<Vec<Answer>, Error> {
        let lengths = Vec::from_iter(blocks.iter().map(Vec::len));
        let task = task(blocks.into_iter().flatten().collect());
        match &mut self.workers {
            Workers::Here(evaluator) => {
                let mut answers = Vec::new();
                for shard in task.shards(&lengths, self.batch_size, None) {
                    answers.extend(shard.iter().copied().zip(evaluator.answer(&task.part(&shard))?));
                }
                answers.sort_by_key(|&(index, _)| index);
                Ok(answers.into_iter().map(|(_, answer)| answer).collect())
            }
            Workers::Processes(evaluators) => evaluators.answer_in_blocks(&task, &lengths),
        }
    }
}

struct Opened {
    machine: Machine,
    models: Vec<Model>,
    description: Description,
}

impl Opened {
    fn new(
        config: &InferenceConfig,
        cluster: Option<&Cluster>,
        describe: impl FnOnce(&[Model]) -> Result<Description, lockstep_engine::Error>,
    ) -> Result<Self, Error> {
        let wanted = WantedWorkers { count: config.workers.count.or(cluster.is_none().then_some(1)), ..config.workers };
        let machine = Machine::find(&config.device, wanted, cluster, None)?;
        let models = config.open_models()?;
        Ok(Self { machine, description: describe(&models)?, models })
    }

    fn search(&self, request: &SearchRequest) -> Result<TranslatorOptions, Error> {
        let options = self.description.search(request)?;
        self.description.warn_of_ignored_settings();
        Ok(options)
    }

    fn setups(
        &self,
        precision: Precision,
        translator: Option<TranslatorOptions>,
        scorer: Option<ScorerOptions>,
        cluster: Option<&mut Cluster>,
    ) -> Result<Vec<EvaluatorSetup>, Error> {
        let ensemble = &self.description.ensemble;
        let processor = self.machine.checked_for_inference(ensemble, precision, cluster)?;
        let setup = |place| EvaluatorSetup {
            ensemble: ensemble.clone(),
            processor: processor.clone(),
            place,
            translator,
            scorer,
        };
        Ok(self.machine.places.iter().cloned().map(setup).collect())
    }

    fn start(
        self,
        setups: Vec<EvaluatorSetup>,
        cluster: Option<&mut Cluster>,
        timeout: Timeout,
    ) -> Result<Inference<'_>, Error> {
        let batch_size = setups[0].batch_size();
        let workers = match (&setups[..], cluster) {
            ([only], None) => Workers::Here(Evaluator::new(only)?.into()),
            (_, cluster) => {
                Workers::Processes(Evaluators::start(setups, cluster.map(|it| &mut it.group), timeout)?.into())
            }
        };
        self.load(workers, batch_size)
    }

    fn load(self, workers: Workers<'_>, batch_size: usize) -> Result<Inference<'_>, Error> {
        let Self { machine, models, description } = self;
        let mut inference = Inference { description, batch_size, worker_count: machine.places.len(), workers };
        inference.load(&models).map(|()| inference)
    }
}
