//! What evaluators are asked, and what they answer.

use std::cmp::Reverse;

use lockstep_spec::{
    Ensemble, Hypothesis, PairScore, Place, Processor, ScorerOptions, SearchProfile, Source, TranslatorOptions,
};
use serde::{Deserialize, Serialize};

/// All that decides an evaluator's plans. They serve any weights of these sizes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EvaluatorSetup {
    pub ensemble: Ensemble,
    pub processor: Processor,
    pub place: Place,
    /// Set if there will be sentences to translate.
    pub translator: Option<TranslatorOptions>,
    /// Set if there will be pairs to score.
    pub scorer: Option<ScorerOptions>,
}

impl EvaluatorSetup {
    /// The unit in which a task's sentences or pairs are shared out.
    pub fn batch_size(&self) -> usize {
        const PAIRS: usize = 128;
        self.translator.map_or(PAIRS, |options| options.batch_size)
    }
}

/// Every sentence ends in EOS, or is empty and gets an empty answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Task {
    Translate(Vec<Source>),
    Score(Vec<[Vec<u32>; 2]>),
    /// One batch of sources, none of them empty. It gets a single answer.
    Profile(Vec<Source>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Answer {
    /// Best first.
    Translated(Vec<Hypothesis>),
    Scored(PairScore),
    /// The model's scores for this sentence were not finite.
    NotANumber,
    Profiled(SearchProfile),
}

impl Task {
    /// The indices of the sentences or pairs that an evaluator takes at once, longest first, so that all finish at about
    /// the same time. The task comes in `blocks` of these lengths, and each is sorted by itself. So a block is batched
    /// alike whatever goes with it, and however many `evaluators` there are. `None` is one in this process.
    pub fn shards(&self, blocks: &[usize], batch_size: usize, evaluators: Option<usize>) -> Vec<Vec<usize>> {
        // A GPU can start one batch while the last is read.
        const MOST_BATCHES: usize = 4;
        let sizes = self.sizes();
        let batches = match (self, evaluators) {
            (Self::Translate(_), None) => sizes.len() / batch_size + 1,
            (Self::Translate(_), Some(count)) => (sizes.len() / batch_size / (4 * count)).clamp(1, MOST_BATCHES),
            (Self::Score(_), _) => MOST_BATCHES,
            (Self::Profile(_), _) => 1,
        };
        let mut indices = 0..sizes.len();
        let mut shards = Vec::new();
        for &length in blocks {
            let mut order = Vec::from_iter(indices.by_ref().take(length));
            order.sort_by_key(|&index| (sizes[index] == 0, sizes[index]));
            shards.extend(order.chunks(batch_size * batches).map(<[usize]>::to_vec));
        }
        shards.sort_by_key(|shard| Reverse(shard.iter().map(|&index| sizes[index]).max()));
        shards
    }

    /// The tokens of each sentence or pair.
    pub fn sizes(&self) -> Vec<usize> {
        match self {
            Self::Translate(sources) | Self::Profile(sources) => {
                sources.iter().map(|source| source.ids.len()).collect()
            }
            Self::Score(pairs) => pairs.iter().map(|[source, target]| source.len() + target.len()).collect(),
        }
    }

    pub fn part(&self, places: &[usize]) -> Self {
        match self {
            Self::Translate(sources) => Self::Translate(places.iter().map(|&at| sources[at].clone()).collect()),
            Self::Score(pairs) => Self::Score(places.iter().map(|&at| pairs[at].clone()).collect()),
            Self::Profile(sources) => Self::Profile(places.iter().map(|&at| sources[at].clone()).collect()),
        }
    }
}
