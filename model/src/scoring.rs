//! How well a model predicts given translations: the training step's forward pass alone, as the program [`SCORE`].

use std::ops::Range;

use lockstep_graph::ops::{ScoreLogits, Scores};
use lockstep_graph::{DType, Error, Graph, Plan, Target, ValueId};
pub use lockstep_spec::PairScore;
use lockstep_spec::{Dropouts, Ensemble, ModelSpec, Precision};

use crate::batch::{Feed, MicroBatch};
use crate::ensemble;
use crate::forward::{Forward, Inputs};
use crate::inference::inference_plan;
use crate::transformer::{SelfAttention, Transformer};

pub const SCORE: &str = "score";

/// A [`Scores`] for each target token.
const TOKEN_SCORES: &str = "token_scores";

fn pair_score(tokens: &[Scores]) -> PairScore {
    let sum = |field: fn(&Scores) -> f32| tokens.iter().map(|token| f64::from(field(token))).sum::<f64>();
    PairScore {
        tokens: tokens.len() as u32,
        loss: sum(|token| token.loss),
        log_probability: sum(|token| token.log_probability),
        top1: sum(|token| token.top1) as u32,
        top5: sum(|token| token.top5) as u32,
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scoring {
    pub precision: Precision,
    pub label_smoothing: f32,
    /// The most tokens on either side of a pair, with the EOS.
    pub max_length: usize,
    /// The tokens on either side of a batch. There is always room for one pair of `max_length`.
    pub capacity: usize,
}

impl Scoring {
    pub fn plan(&self, models: impl Into<Ensemble>, target: &dyn Target) -> Result<Plan, Error> {
        let ensemble = models.into();
        let mut g = ensemble::parameter_layout(&ensemble);
        let scores = match *ensemble.members() {
            [spec] => {
                Forward::build(
                    &mut g,
                    spec,
                    Dropouts::default(),
                    self.label_smoothing,
                    self.max_tokens(),
                    self.max_length,
                )
                .scores
            }
            _ => self.score_mixture(&mut g, &ensemble),
        };
        g.keep(scores, TOKEN_SCORES);
        inference_plan(&ensemble, self.precision, vec![(SCORE, g)], target)
    }

    /// Unlike a lone model's, an ensemble's logits must exist for the whole batch.
    fn score_mixture(&self, g: &mut Graph, ensemble: &Ensemble) -> ValueId {
        let Inputs { source, target, labels, .. } = Inputs::declare(g, self.max_tokens());
        let logits = ensemble::mean_logits(g, ensemble, |g, _, spec| {
            let model = Transformer::new(g, spec, Dropouts::default(), self.max_length);
            let encoded = model.encode(g, source);
            let memory = model.cross_attention_key_values(g, encoded, source);
            let decoded = model.decode(g, target, SelfAttention::Causal, &memory);
            model.project(g, decoded)
        });
        let scores = g.temporary(DType::F32, g[logits].shape.rows.by(Scores::COLUMNS));
        let vocabulary = ensemble.first().vocab_size;
        g.push(ScoreLogits { logits, vocabulary, labels, smoothing: self.label_smoothing, scores });
        scores
    }

    /// Cuts `pairs` into runs that each fit one batch.
    ///
    /// # Panics
    /// If a side is longer than `max_length`.
    pub fn batches<'a, 'b>(&self, pairs: &'a [[&'b [u32]; 2]]) -> Vec<&'a [[&'b [u32]; 2]]> {
        let mut batches = Vec::new();
        let mut first = 0;
        let mut tokens = [0; 2];
        for (index, pair) in pairs.iter().enumerate() {
            assert!(pair.iter().all(|side| side.len() <= self.max_length), "a pair is too long to score");
            tokens = [0, 1].map(|side| tokens[side] + pair[side].len());
            if tokens.iter().any(|&tokens| tokens > self.max_tokens()) {
                batches.push(&pairs[first..index]);
                first = index;
                tokens = pair.map(<[u32]>::len);
            }
        }
        if first < pairs.len() {
            batches.push(&pairs[first..]);
        }
        batches
    }

    fn max_tokens(&self) -> usize {
        self.capacity.max(self.max_length)
    }
}

/// The tokens on each side of a batch.
pub fn token_counts(batch: &[[&[u32]; 2]]) -> [usize; 2] {
    [0, 1].map(|side| batch.iter().map(|pair| pair[side].len()).sum())
}

/// What to write before [`SCORE`]. Each side ends in EOS.
pub fn feed(spec: ModelSpec, batch: &[[&[u32]; 2]]) -> Feed {
    let [_, batch_target_tokens] = token_counts(batch);
    MicroBatch { pairs: batch.to_vec(), first_place: 0, batch_target_tokens, seed: 0, step: 0 }.feed(spec)
}

/// The bytes of the arena that [`results`] reads.
pub fn result_bytes(plan: &Plan, batch: &[[&[u32]; 2]]) -> Range<usize> {
    let start = plan.locate(TOKEN_SCORES).bytes.start;
    let [_, tokens] = token_counts(batch);
    start..start + tokens * size_of::<Scores>()
}

pub fn results(batch: &[[&[u32]; 2]], bytes: &[u8]) -> Vec<PairScore> {
    let mut tokens: &[Scores] = bytemuck::cast_slice(bytes);
    let own = batch.iter().map(|[_, target]| tokens.split_off(..target.len()).expect("each token has its scores"));
    own.map(pair_score).collect()
}
