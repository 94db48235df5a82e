use super::{Checked, Checker, Operator, operands};
use crate::dropout::mix;
use crate::{DType, ValueId};

/// Draws each row's next id, in place of [`TopCandidates`](super::TopCandidates) for a beam of one.
///
/// An id's weight is `exp((logit - highest) / temperature)`. Top-k and then top-p keep the heaviest ids, with any that
/// tie with the last. Of those, the highest weight over its exponential [noise](Self::noise) wins, which is the
/// Gumbel-max trick. Unlike a walk along the cumulative sum, it seldom lets rounding change the draw.
#[derive(Clone, Debug)]
pub struct SampleCandidate {
    pub logits: ValueId,
    /// The columns of the logits past this are padding.
    pub vocabulary: usize,
    /// See [`ConstrainLogits::banned_logit`](super::ConstrainLogits::banned_logit).
    pub banned_logit: ValueId,
    pub positions: ValueId,
    /// With a beam of one, a row's slot is its sentence.
    pub slots: ValueId,
    /// `[sentences, 2]`: the low and high words of each sentence's key.
    pub keys: ValueId,
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: usize,
    /// 1 keeps all.
    pub top_p: f32,
    /// The second candidate, which is impossible. The beam needs one that is not EOS.
    pub filler_id: u32,
    /// `[rows, 2]`
    pub ids: ValueId,
    /// The model's own, without the temperature or the cuts. NaN in a row whose softmax is not a number.
    pub log_probabilities: ValueId,
}

impl SampleCandidate {
    /// What all ids' noise at one position of one sentence comes from.
    pub fn row_key(key: [u32; 2], position: u32) -> u64 {
        mix(mix(u64::from(key[1]) << 32 | u64::from(key[0])) ^ u64::from(position))
    }

    /// A uniform u in (0, 1], for the noise `-ln(1 - u)`. It is finest near 0, where unlikely ids win.
    #[inline(always)]
    pub fn noise(row_key: u64, id: u32) -> f32 {
        ((mix(row_key ^ u64::from(id)) >> 32) as u32 as f32 + 0.5) / 4_294_967_296.0
    }
}

impl Operator for SampleCandidate {
    operands!(Read(logits, banned_logit, positions, slots, keys), Write(ids, log_probabilities));

    fn check(&self, checker: &Checker<'_>) -> Checked {
        let rows = checker.logits(self.logits, self.vocabulary)?.rows;
        checker.require(self.temperature > 0.0 && self.top_p > 0.0, || "nothing could be drawn".into())?;
        checker.expect("banned logit", self.banned_logit, DType::F32, rows.by(1))?;
        checker.expect("positions", self.positions, DType::U32, rows.by(1))?;
        checker.expect("slots", self.slots, DType::U32, rows.by(1))?;
        checker.expect("keys", self.keys, DType::U32, checker.shape(self.keys).rows.by(2))?;
        checker.expect("ids", self.ids, DType::U32, rows.by(2))?;
        checker.expect("log-probabilities", self.log_probabilities, DType::F32, rows.by(2))
    }
}
