//! A worker that translates and scores. Its plans are made once, and serve one model's weights after another.

use lockstep_checkpoint::Model;
use lockstep_engine::runners::{ScoringRunner, SearchRunner, beam_search, scoring};
use lockstep_engine::{Backend, fallbacks};
use lockstep_protocol::{Answer, EvaluatorSetup, Task};
use lockstep_spec::{Ensemble, Processor};

use crate::Error;

pub struct Evaluator {
    setup: EvaluatorSetup,
    search: Option<SearchRunner>,
    scoring: Option<ScoringRunner>,
}

impl Evaluator {
    /// Takes all the device memory that it will ever need.
    pub fn new(setup: &EvaluatorSetup) -> Result<Self, Error> {
        let mut evaluator = Self { setup: setup.clone(), search: None, scoring: None };
        let processor = &mut evaluator.setup.processor;
        if let Some(options) = setup.translator {
            let runner = SearchRunner::new(
                setup.ensemble.clone(),
                beam_search(options),
                &Backend::new(processor, &setup.place)?,
            )?;
            *processor = fallbacks::adopt(processor, runner.fallbacks());
            evaluator.search = Some(runner);
        }
        if let Some(options) = setup.scorer {
            let runner =
                ScoringRunner::new(setup.ensemble.clone(), scoring(options), &Backend::new(processor, &setup.place)?)?;
            *processor = fallbacks::adopt(processor, runner.fallbacks());
            evaluator.scoring = Some(runner);
        }
        Ok(evaluator)
    }

    /// That of the setup, without the fast paths that failed.
    pub fn processor(&self) -> &Processor {
        &self.setup.processor
    }

    /// The device memory that [`Self::new`] would take.
    pub fn arena_bytes(setup: &EvaluatorSetup) -> Result<usize, Error> {
        let backend = Backend::new(&setup.processor, &setup.place)?;
        let mut bytes = 0;
        if let Some(options) = setup.translator {
            bytes += SearchRunner::arena_bytes(setup.ensemble.clone(), beam_search(options), &backend)?;
        }
        if let Some(options) = setup.scorer {
            bytes += ScoringRunner::arena_bytes(setup.ensemble.clone(), scoring(options), &backend)?;
        }
        Ok(bytes)
    }

    /// Takes a model for each member.
    pub fn load(&mut self, models: &[Model]) -> Result<(), Error> {
        // A run's checkpoints gain their quantization ranges once, and only then are the plans made anew.
        let quantization = models[0].spec()?.variant.quantization;
        let members = self.setup.ensemble.members().iter().map(|member| member.with_quantization(quantization));
        let ensemble = Ensemble::new(members.collect());
        if ensemble != self.setup.ensemble {
            // The device may not have room for both the old plans and the new.
            self.search = None;
            self.scoring = None;
            *self = Self::new(&EvaluatorSetup { ensemble, ..self.setup.clone() })?;
        }
        if let Some(runner) = &mut self.search {
            runner.load_models(models)?;
        }
        if let Some(runner) = &mut self.scoring {
            runner.load_models(models)?;
        }
        Ok(())
    }

    /// One answer for each sentence or pair, or one for a profile.
    pub fn answer(&mut self, task: &Task) -> Result<Vec<Answer>, Error> {
        match (task, &mut self.search, &mut self.scoring) {
            (Task::Translate(sources), Some(runner), _) => {
                let results = runner.translate(sources)?.into_iter();
                Ok(results.map(|result| result.map_or(Answer::NotANumber, Answer::Translated)).collect())
            }
            (Task::Score(pairs), _, Some(runner)) => {
                let scores = runner.score(pairs)?.into_iter();
                Ok(scores
                    .map(|score| if score.is_finite() { Answer::Scored(score) } else { Answer::NotANumber })
                    .collect())
            }
            (Task::Profile(sources), Some(runner), _) => Ok(vec![Answer::Profiled(runner.profile(sources)?)]),
            _ => Err(Error::Orders("this evaluator was not set up for that task".into())),
        }
    }
}
