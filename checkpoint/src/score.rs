//! How one model did on one test set.

use lockstep_spec::{DecodeOptions, Metric, PairScore};
use serde::{Deserialize, Serialize};

/// An `eval` line of `metrics.jsonl`, or of an evaluation job's `scores.jsonl`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Score {
    /// `None` for a model that is no checkpoint's.
    pub step: Option<u64>,
    pub set: String,
    pub bleu: f64,
    pub bleu_uncased: f64,
    pub chrf: f64,
    /// What an outside metric gave, unless there is none or it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<f64>,
    pub sentences: usize,
    /// sacreBLEU's signature for `bleu`.
    pub signature: String,
    #[serde(flatten)]
    pub likelihood: Likelihood,
    pub settings: ScoreSettings,
    /// Set if the model has ranges, and so was evaluated quantized.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantized_bits: Option<u32>,
    /// In training: whether the step was due for evaluation, and not merely the last.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheduled: Option<bool>,
    /// Outside training: the speed from text to text, without loading.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sentences_per_second: Option<f64>,
    /// Outside training: the checksum of the weights, if they have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum: Option<String>,
}

/// Means over the references' tokens. Each is `None` if it is not finite.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Likelihood {
    pub loss: Option<f64>,
    pub perplexity: Option<f64>,
    pub neg_log_perplexity: Option<f64>,
    pub accuracy: Option<f64>,
    pub accuracy_top5: Option<f64>,
    /// The share of sentences with every token right.
    pub accuracy_per_sequence: Option<f64>,
}

/// Scores can be compared if these are equal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScoreSettings {
    /// A digest of the sources and references.
    pub data: String,
    pub ids: bool,
    #[serde(flatten)]
    pub search: DecodeOptions,
    pub max_length: usize,
    pub label_smoothing: f32,
    pub tokenize: String,
}

impl Score {
    /// The score by `metric`, with a sign that makes higher better.
    pub fn merit(&self, metric: Metric) -> Option<f64> {
        match metric {
            Metric::Bleu => Some(self.bleu),
            Metric::Chrf => Some(self.chrf),
            Metric::Loss => Some(-self.likelihood.loss.unwrap_or(f64::INFINITY)),
            Metric::Command => self.command,
        }
    }
}

impl Likelihood {
    pub fn of(pairs: &[PairScore]) -> Self {
        let sum = |part: fn(&PairScore) -> f64| pairs.iter().filter(|pair| pair.tokens > 0).map(part).sum::<f64>();
        let finite = |value: f64| value.is_finite().then_some(value);
        let per_token = |part| sum(part) / sum(|pair| pair.tokens.into());
        let log_probability = per_token(|pair| pair.log_probability);
        Self {
            loss: finite(per_token(|pair| pair.loss)),
            perplexity: finite((-log_probability).exp()),
            neg_log_perplexity: finite(log_probability),
            accuracy: finite(per_token(|pair| pair.top1.into())),
            accuracy_top5: finite(per_token(|pair| pair.top5.into())),
            accuracy_per_sequence: finite(sum(|pair| (pair.top1 == pair.tokens).into()) / sum(|_| 1.0)),
        }
    }
}
