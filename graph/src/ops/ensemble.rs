//! The ops that make one prediction of several models'.

use super::{Checked, Checker, Operator, Scores, operands};
use crate::{DType, ValueId};

/// Takes one more model into a mean of probabilities.
///
/// With d the model's log-softmax less the mixture's, the mixture gains `ln((members + e^d) / (members + 1))`.
/// So a model that agrees with the mixture changes no bit of it.
#[derive(Clone, Debug)]
pub struct MixLogits {
    /// Logits whose softmax is the mean over `members` models.
    pub mixture: ValueId,
    pub members: usize,
    pub logits: ValueId,
    /// The columns past this are padding.
    pub vocabulary: usize,
}

impl Operator for MixLogits {
    operands!(Read(logits), Update(mixture));

    fn check(&self, checker: &Checker<'_>) -> Checked {
        checker.expect("mixture", self.mixture, DType::F32, checker.logits(self.logits, self.vocabulary)?)
    }
}

/// The [`Scores`] of [`CrossEntropy`](super::CrossEntropy), for logits that exist already.
#[derive(Clone, Debug)]
pub struct ScoreLogits {
    pub logits: ValueId,
    /// The columns past this are padding.
    pub vocabulary: usize,
    pub labels: ValueId,
    pub smoothing: f32,
    pub scores: ValueId,
}

impl Operator for ScoreLogits {
    operands!(Read(logits, labels), Write(scores));

    fn check(&self, checker: &Checker<'_>) -> Checked {
        let rows = checker.logits(self.logits, self.vocabulary)?.rows;
        checker.expect("labels", self.labels, DType::U32, rows.by(1))?;
        checker.expect("scores", self.scores, DType::F32, rows.by(Scores::COLUMNS))
    }
}
