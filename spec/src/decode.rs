//! How translations are searched for and scored, and what comes of it.

use serde::{Deserialize, Serialize};

use crate::Precision;
use crate::variant::is_default;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DecodeOptions {
    pub beam_size: usize,
    pub alpha: f32,
    pub extra_decode_length: usize,
    /// The ids that must come before EOS. In the Model Garden's search, 0 also allows the padding id.
    pub min_length: usize,
    pub precision: Precision,
    /// The most ids in a translation, with its EOS, however long the source.
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_decode_length: Option<usize>,
    /// No run of this many ids may occur twice, unless it is 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub no_repeat_ngram_size: usize,
    /// Without these, the search is the Model Garden's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub transformers: Option<TransformersRules>,
    /// Goes with the rules of a greedy search, and draws each id where that takes the likeliest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sampling: Option<Sampling>,
}

/// The temperature applies first, then top-k, then top-p, as in transformers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    pub temperature: f32,
    /// 0 keeps all ids.
    pub top_k: usize,
    /// Keeps the fewest ids that have this much of the probability.
    pub top_p: f32,
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 1.0, top_k: 0, top_p: 1.0, seed: 1 }
    }
}

/// A sentence to translate.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Source {
    /// They end in EOS, or are none for a blank line.
    pub ids: Vec<u32>,
    pub options: SourceOptions,
}

/// What may differ among the sentences of one batch. What is `None` is as it was planned.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SourceOptions {
    /// At most the planned one.
    pub beam_size: Option<usize>,
    pub n_best: Option<usize>,
    pub alpha: Option<f32>,
    /// In place of [`TransformersRules::forced_bos`], which must be set.
    pub language_id: Option<u32>,
    /// The line, the sentence within it and the sample's number. With the seed, they decide the noise.
    pub place: [u64; 3],
}

impl From<Vec<u32>> for Source {
    fn from(ids: Vec<u32>) -> Self {
        Self { ids, options: SourceOptions::default() }
    }
}

/// The search of Hugging Face's transformers. With one beam, early stopping and an `alpha` of 0 it is greedy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TransformersRules {
    pub early_stopping: EarlyStopping,
    /// The first id of every translation.
    pub forced_bos: Option<u32>,
    /// A translation that reaches its limit ends in EOS.
    pub forces_eos: bool,
    pub bans_padding: bool,
    /// The probability of banned ids goes to the others.
    pub renormalizes: bool,
}

/// When a sentence with a full beam of finished hypotheses is done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EarlyStopping {
    AtOnce,
    /// Once the best alive hypothesis, at its present length, is no better than the worst of them.
    #[default]
    Heuristic,
    /// The same, at the greatest length that is allowed.
    Never,
}

impl DecodeOptions {
    /// The most ids in the translation of a source of `source_length`.
    pub fn limit(&self, source_length: usize) -> usize {
        (source_length + self.extra_decode_length).min(self.max_decode_length.unwrap_or(usize::MAX))
    }
}

impl Default for DecodeOptions {
    fn default() -> Self {
        Self {
            beam_size: 4,
            alpha: 0.6,
            extra_decode_length: 50,
            min_length: 1,
            precision: Precision::Fp32,
            max_decode_length: None,
            no_repeat_ngram_size: 0,
            transformers: None,
            sampling: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TranslatorOptions {
    pub decode: DecodeOptions,
    /// The most translations of a sentence, or the samples to draw.
    pub n_best: usize,
    /// The most sentences searched at once. It changes speed and memory, not the result.
    pub batch_size: usize,
    /// Longer sources are cut to this many tokens, with a warning.
    pub max_length: usize,
}

impl Default for TranslatorOptions {
    fn default() -> Self {
        Self { decode: DecodeOptions::default(), n_best: 1, batch_size: 64, max_length: 256 }
    }
}

impl TranslatorOptions {
    pub const MAX_BATCH_SIZE: usize = 4096;
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScorerOptions {
    pub precision: Precision,
    /// For [`PairScore::loss`].
    pub label_smoothing: f32,
    /// A pair with a side of more tokens gets a score of no tokens, with a warning.
    pub max_length: usize,
}

impl Default for ScorerOptions {
    fn default() -> Self {
        Self { precision: Precision::Fp32, label_smoothing: 0.0, max_length: 1024 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hypothesis {
    /// With the EOS, if it finished.
    pub ids: Vec<u32>,
    /// The log-probability, divided by the length penalty only if it finished.
    pub score: f32,
    pub finished: bool,
    /// The length limit ended the search while a longer hypothesis might have beaten this one.
    pub is_cut: bool,
}

/// Sums over the tokens of one target, its EOS included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PairScore {
    pub tokens: u32,
    /// With label smoothing.
    pub loss: f64,
    /// Without it.
    pub log_probability: f64,
    /// The tokens that were the model's first choice, and those among its first five.
    pub top1: u32,
    pub top5: u32,
}

impl PairScore {
    pub fn is_finite(&self) -> bool {
        (self.loss + self.log_probability).is_finite()
    }
}
