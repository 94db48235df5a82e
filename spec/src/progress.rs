//! How far a run has come, where it ends, and which of its checkpoints it keeps.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use crate::CorpusIdentity;

/// Where training ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Length {
    Steps(u64),
    Epochs(u64),
}

impl Length {
    pub fn is_reached(self, progress: &Progress) -> bool {
        match self {
            Self::Steps(steps) => progress.step >= steps,
            Self::Epochs(epochs) => progress.epoch >= epochs,
        }
    }
}

/// Which checkpoints outlive pruning.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Retention {
    pub newest: usize,
    /// Multiples of this, unless it is 0.
    pub every: u64,
    pub best: usize,
    pub metric: Metric,
    /// The mean over the test sets decides, and not the first.
    #[serde(default, skip_serializing_if = "crate::is_default")]
    pub by_mean: bool,
}

impl Retention {
    /// A reader of version 1 would choose another best model.
    pub fn format_version(&self) -> u64 {
        1 + u64::from(self.by_mean || self.metric == Metric::Command)
    }

    pub fn keeps_for_good(&self, step: u64) -> bool {
        step.checked_rem(self.every) == Some(0)
    }
}

/// How far a run has come. With the weights and moments, it is all that a step leaves behind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// Batches used, skipped ones too.
    pub step: u64,
    /// Where the next batch starts in the data order.
    pub epoch: u64,
    pub position: u64,
    pub target_tokens: u64,
    /// Updates applied: the optimizer's t.
    pub updates: u32,
    pub skipped_steps: u32,
    /// Steps skipped in a row at a loss scale that could not be lowered.
    pub futile_skips: u32,
    pub loss_scale: f32,
    pub steps_at_scale: u32,
    /// Quantization has ranges, and rounds with them. Until then, checkpoints are of a float model.
    #[serde(default)]
    pub has_ranges: bool,
}

impl Progress {
    /// Epochs done, with the fraction of the current one.
    pub fn epochs(&self, corpus: &CorpusIdentity) -> f64 {
        self.epoch as f64 + self.position as f64 / corpus.kept_pairs as f64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    Bleu,
    Chrf,
    Loss,
    /// What an outside program says.
    Command,
}
