//! Beam search's ops. With beam size K, sentence s owns the *slots* `s * K .. (s + 1) * K`, best first. The decoder
//! runs on *rows*: one for each alive hypothesis of each sentence that is still being searched.

use bytemuck::{Pod, Zeroable};

use super::{Checked, Checker, Field, Operator, holds, operands};
use crate::{DType, Rows, Shape, ValueId};

/// Sets the logits of the ids that a row may not choose to minus infinity.
#[derive(Clone, Debug)]
pub struct ConstrainLogits {
    pub logits: ValueId,
    /// The columns of the logits past this are padding.
    pub vocabulary: usize,
    pub positions: ValueId,
    pub slots: ValueId,
    /// `[slots, max length]`: each hypothesis's ids.
    pub history: ValueId,
    /// See [`AdvanceBeams::limits`].
    pub limits: ValueId,
    pub banned_id: Option<u32>,
    pub eos_id: u32,
    /// EOS is banned before this position.
    pub min_length: usize,
    /// An id is banned if it would repeat a run of this many, unless that is 0. The history begins with `start_id`.
    pub ngram_size: usize,
    pub start_id: u32,
    /// `[sentences, 1]`: all other ids are banned at position 0.
    pub forced_first: Option<ValueId>,
    /// All ids but EOS are banned at the last position.
    pub forces_eos: bool,
    /// `[rows, 1]`: one logit that stands for all the banned ones. A forced id leaves it at minus infinity.
    pub banned_logit: ValueId,
}

impl Operator for ConstrainLogits {
    operands!(Read(positions, slots, history, limits, forced_first), Update(logits), Write(banned_logit));

    fn check(&self, checker: &Checker<'_>) -> Checked {
        let logits = checker.shape(self.logits);
        let ids = [self.banned_id, Some(self.eos_id), Some(self.start_id)];
        let is_known = |id: u32| (id as usize) < self.vocabulary.min(logits.columns);
        checker.require(ids.into_iter().flatten().all(is_known), || "an id is outside the vocabulary".into())?;
        checker.expect("logits", self.logits, DType::F32, logits)?;
        checker.expect("positions", self.positions, DType::U32, logits.rows.by(1))?;
        checker.expect("slots", self.slots, DType::U32, logits.rows.by(1))?;
        checker.expect("forced ids", self.forced_first, DType::U32, checker.shape(self.limits))?;
        checker.expect("banned logit", self.banned_logit, DType::F32, logits.rows.by(1))
    }
}

/// The `2K` likeliest next ids of each row, best first; ties go to the lower id.
/// Excluded ids are left out after the log-softmax, with no renormalising.
#[derive(Clone, Debug)]
pub struct TopCandidates {
    pub logits: ValueId,
    /// The columns of the logits past this are padding.
    pub vocabulary: usize,
    /// See [`ConstrainLogits::banned_logit`]. It counts in the softmax, so that bans do not renormalise.
    pub banned_logit: Option<ValueId>,
    pub positions: ValueId,
    /// The padding id, if it is never to be chosen.
    pub excluded_id: Option<u32>,
    pub eos_id: u32,
    /// EOS is excluded before this position.
    pub min_length: usize,
    /// `[rows, 2K]`
    pub ids: ValueId,
    /// All NaN in a row whose softmax is not a number.
    pub log_probabilities: ValueId,
}

impl Operator for TopCandidates {
    operands!(Read(logits, banned_logit, positions), Write(ids, log_probabilities));

    fn check(&self, checker: &Checker<'_>) -> Checked {
        let logits = checker.logits(self.logits, self.vocabulary)?;
        let candidates = logits.rows.by(checker.shape(self.ids).columns);
        let needed = candidates.columns + usize::from(self.excluded_id.is_some()) + usize::from(self.min_length > 0);
        checker.require(needed <= self.vocabulary, || format!("the vocabulary has fewer than {needed} ids"))?;
        checker.expect("positions", self.positions, DType::U32, logits.rows.by(1))?;
        checker.expect("banned logit", self.banned_logit, DType::F32, logits.rows.by(1))?;
        checker.expect("ids", self.ids, DType::U32, candidates)?;
        checker.expect("log-probabilities", self.log_probabilities, DType::F32, candidates)
    }
}

/// What the next decoding step runs on.
#[derive(Clone, Copy, Debug)]
pub struct BeamRows {
    /// The live count of the three values below. The search is over when it is 0.
    pub count: ValueId,
    /// `[rows, 1]`: each hypothesis's last id, its length so far, and its slot.
    pub ids: ValueId,
    pub positions: ValueId,
    pub slots: ValueId,
    /// `[sentences, 2]`: each sentence's first row and row count.
    pub spans: ValueId,
    /// `[slots, max length]`: for each earlier position, the slot that the hypothesis's ancestor was in.
    pub lineage: ValueId,
    /// `[1, 2]`: the positions and the slots that this batch divides the KV cache into.
    pub cache_shape: ValueId,
    /// The keys and values that a layer's KV cache has room for.
    pub cache_entries: usize,
}

holds!(BeamRows: count, ids, positions, slots, spans, lineage, cache_shape);

/// A hypothesis in each slot.
#[derive(Clone, Copy, Debug)]
pub struct Hypotheses {
    /// `[slots, max length]`
    pub ids: ValueId,
    /// `[slots, 1]`; 0 marks an empty slot.
    pub lengths: ValueId,
    pub scores: ValueId,
}

holds!(Hypotheses: ids, lengths, scores);

/// One step of the search: keeps each sentence's best `2K` extensions, moves those that end in EOS to the finished
/// list, reorders the rest, tests for the end, and packs the rows of the sentences that go on.
#[derive(Clone, Debug)]
pub struct AdvanceBeams {
    pub candidate_ids: ValueId,
    pub candidate_log_probabilities: ValueId,
    /// `[sentences, 1]`: the longest translation allowed.
    pub limits: ValueId,
    /// A row of [`BeamOptions`] for each sentence.
    pub options: ValueId,
    pub eos_id: u32,
    /// Under [`Stopping::Proven`], a hypothesis that can no longer beat the `n_best` finished ones gets no row. Neither
    /// can its extensions, nor those that take their place, so the result is the same. The rows may then grow again.
    pub prunes: bool,
    pub rows: BeamRows,
    pub alive: Hypotheses,
    pub finished: Hypotheses,
    /// `[sentences, 1]`: 0, [`Self::NOT_A_NUMBER`] or [`Self::CACHE_FULL`].
    pub failed: ValueId,
}

/// One sentence's search. They are data, so that one plan serves requests that differ in them.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BeamOptions {
    /// The sentence uses only this many of its K slots.
    pub beam_size: u32,
    /// Under [`Stopping::Proven`], the finished hypotheses that must be settled. From 1 to the beam size.
    pub n_best: u32,
    /// A [`Stopping`].
    pub stopping: u32,
    /// The exponent of the length penalty.
    pub alpha: f32,
}

impl BeamOptions {
    pub const COLUMNS: usize = size_of::<Self>() / size_of::<u32>();

    pub fn stopping(self) -> Stopping {
        [Stopping::Proven, Stopping::AtOnce, Stopping::AtPresentLength, Stopping::AtLimit][self.stopping as usize]
    }
}

/// Which hypotheses finish, how they are scored, and when a sentence is done before its limit.
///
/// All but the first are the rules of transformers. There, only the best K extensions may finish, but they also do so
/// at the limit, and a sentence goes on until K have. The discriminants are known to the kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stopping {
    /// The Model Garden's: no alive hypothesis can beat the `n_best` finished ones, or all if there are fewer.
    Proven = 0,
    AtOnce = 1,
    /// The best alive hypothesis, scored at its present length, is no better than the worst finished one.
    AtPresentLength = 2,
    /// The same, scored at the limit.
    AtLimit = 3,
}

impl Stopping {
    /// What a finished hypothesis's log-probability is divided by: GNMT's penalty (Wu et al., 2016), or a plain power.
    pub fn length_penalty(self, length: usize, alpha: f32) -> f32 {
        if self == Self::Proven { (5.0 + length as f32) / 6.0 } else { length as f32 }.powf(alpha)
    }
}

impl AdvanceBeams {
    pub const MAX_BEAM_SIZE: usize = 128;
    /// The search stopped at a score that is not a number.
    pub const NOT_A_NUMBER: u32 = 1;
    /// The search would have gone on, but the KV cache has no further position.
    pub const CACHE_FULL: u32 = 2;
}

impl Operator for AdvanceBeams {
    operands!(Read(candidate_ids, candidate_log_probabilities, limits, options), Update(rows, alive, finished, failed));

    fn check(&self, checker: &Checker<'_>) -> Checked {
        let beam_size = checker.shape(self.candidate_ids).columns / 2;
        checker.require((1..=Self::MAX_BEAM_SIZE).contains(&beam_size), || format!("{beam_size} is no beam size"))?;
        let sentences = checker.shape(self.limits).rows;
        let slots = sentences.capacity() * beam_size;
        let rows = Rows::Live { count: self.rows.count, capacity: slots };
        let history = Shape::fixed(slots, checker.shape(self.rows.lineage).columns);

        checker.expect("candidate ids", self.candidate_ids, DType::U32, rows.by(2 * beam_size))?;
        checker.expect("candidate scores", self.candidate_log_probabilities, DType::F32, rows.by(2 * beam_size))?;
        for column in [self.rows.ids, self.rows.positions, self.rows.slots] {
            checker.expect("row column", column, DType::U32, rows.by(1))?;
        }
        for Hypotheses { ids, lengths, scores } in [self.alive, self.finished] {
            checker.expect("ids", ids, DType::U32, history)?;
            checker.expect("lengths", lengths, DType::U32, Shape::fixed(slots, 1))?;
            checker.expect("scores", scores, DType::F32, Shape::fixed(slots, 1))?;
        }
        checker.expect("lineage", self.rows.lineage, DType::U32, history)?;
        checker.expect("cache shape", self.rows.cache_shape, DType::U32, Shape::fixed(1, 2))?;
        checker.expect("spans", self.rows.spans, DType::U32, sentences.by(2))?;
        checker.expect("limits", self.limits, DType::U32, sentences.by(1))?;
        checker.expect("options", self.options, DType::U32, sentences.by(BeamOptions::COLUMNS))?;
        checker.expect("failures", self.failed, DType::U32, sentences.by(1))
    }
}
