//! The scores of given translations on one device, with weights that can be replaced.

use lockstep_device::Download;
use lockstep_device::cuda::Cuda;
use lockstep_model::ensemble::position_feeds;
use lockstep_model::scoring::{self, PairScore, SCORE, Scoring};
use lockstep_model::training::TOKEN_COUNTS;
use lockstep_spec::{Ensemble, ScorerOptions};

use super::{Runner, load_plan, one_batch_ahead};
use crate::backend::{Backend, write_feed};
use crate::{Error, Workload};

/// Fewer than training holds, since a scorer may share its GPU and has no gradient to pass over for each chunk.
const LOGIT_ROWS: usize = 512;
/// Tokens a side that are scored at once.
const CAPACITY: usize = 2048;

pub fn scoring(options: ScorerOptions) -> Scoring {
    let ScorerOptions { precision, label_smoothing, max_length } = options;
    Scoring { precision, label_smoothing, max_length, capacity: CAPACITY }
}

pub type ScoringRunner = Runner<Scoring>;

impl ScoringRunner {
    pub fn new(models: impl Into<Ensemble>, scoring: Scoring, backend: &Backend) -> Result<Self, Error> {
        let ensemble = models.into();
        let scoring = fitted(scoring, &ensemble);
        let backend = with_few_logits(backend);
        let plan = scoring.plan(ensemble.clone(), backend.target())?;
        let mut device = load_plan(&backend, plan, Workload::Scoring)?;
        write_feed(&mut *device, &position_feeds(&ensemble, scoring.max_length))?;
        Ok(Self { device, ensemble, task: scoring })
    }

    /// The device memory that [`Self::new`] would take.
    pub fn arena_bytes(models: impl Into<Ensemble>, scoring: Scoring, backend: &Backend) -> Result<usize, Error> {
        let ensemble = models.into();
        Ok(fitted(scoring, &ensemble).plan(ensemble, with_few_logits(backend).target())?.arena_bytes)
    }

    /// A score for each source and target. Both end in EOS and have at most `max_length` ids; a pair with an empty
    /// side scores no tokens.
    pub fn score(&mut self, pairs: &[[impl AsRef<[u32]>; 2]]) -> Result<Vec<PairScore>, Error> {
        let pairs = Vec::from_iter(pairs.iter().map(|pair| pair.each_ref().map(AsRef::as_ref)));
        let is_whole = |pair: &[&[u32]; 2]| pair.iter().all(|side| !side.is_empty());
        let whole = Vec::from_iter(pairs.iter().copied().filter(is_whole));
        let mut scores = Vec::new();
        one_batch_ahead(
            self.task.batches(&whole),
            |batch| self.start(batch),
            |batch, bytes| scores.extend(scoring::results(batch, bytes)),
        )?;
        let mut scores = scores.into_iter();
        let score_of = |pair| if is_whole(pair) { scores.next().unwrap_or_default() } else { PairScore::default() };
        Ok(pairs.iter().map(score_of).collect())
    }

    fn start(&mut self, batch: &[[&[u32]; 2]]) -> Result<Box<dyn Download>, Error> {
        let device = &mut *self.device;
        write_feed(device, &scoring::feed(self.ensemble.first(), batch))?;
        for (count, tokens) in TOKEN_COUNTS.iter().zip(scoring::token_counts(batch)) {
            device.bound_rows(count, tokens);
        }
        device.run(SCORE)?;
        Ok(device.start_download(&[scoring::result_bytes(device.plan(), batch)])?)
    }
}

/// An ensemble holds the logits of its whole batch.
fn fitted(scoring: Scoring, ensemble: &Ensemble) -> Scoring {
    if ensemble.members().len() > 1 {
        Scoring { capacity: scoring.capacity.min(LOGIT_ROWS), ..scoring }
    } else {
        scoring
    }
}

fn with_few_logits(backend: &Backend) -> Backend {
    match backend {
        Backend::Cpu(cpu) => Backend::Cpu(*cpu),
        Backend::Cuda(cuda) => Backend::Cuda(Cuda { logit_rows: cuda.logit_rows.min(LOGIT_ROWS), ..cuda.clone() }),
    }
}
