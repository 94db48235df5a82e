//! A kernel for each op, in a file named as the op's own is. Kernels widen a row to fp32, compute, and narrow it.

mod activate;
mod attention;
mod attention_head;
mod batch_norm;
mod cached_attention;
mod constrain;
mod digest;
mod embed;
mod ensemble;
mod layer_norm;
mod linear;
mod loss;
mod muon;
mod pointwise;
mod quantize;
mod reduce;
mod sample;
mod search;
mod timer;
mod update;

use lockstep_collective::Collective;
use lockstep_graph::Graph;
use lockstep_graph::ops::Op;

use super::arena::Operands;
use super::epilogue::Epilogue;
use super::matmul::{MATMUL_SCRATCH, Matmuls};
use super::pool::{LINE, Team};
use super::simd::Level;
use crate::Error;

/// The rows of one task in the kernels that go row by row. A default micro-batch has tasks for 32 threads.
pub const BAND: usize = 32;

/// What an op's kernel works with.
pub struct Kernels<'a> {
    pub level: Level,
    pub operands: &'a Operands<'a>,
    pub team: Team<'a>,
    /// Scratch memory that is not any one thread's.
    pub shared: &'a mut [f32],
}

impl Kernels<'_> {
    pub fn run(mut self, op: &Op, group: &mut Option<Box<dyn Collective>>) -> Result<(), Error> {
        match op {
            Op::Embed(op) => self.embed(op),
            Op::LayerNorm(op) => self.layer_norm(op),
            Op::Linear(op) => self.linear(op),
            Op::Attention(op) => self.attention(op),
            Op::Pointwise(op) => self.pointwise(op),
            Op::Activate(op) => self.activate(op),
            Op::ActivateGradient(op) => self.activate_gradient(op),
            Op::CrossEntropy(op) => self.cross_entropy(op),
            Op::EmbedGradient(op) => self.embed_gradient(op),
            Op::LayerNormGradient(op) => self.layer_norm_gradient(op),
            Op::WeightGradient(op) => self.weight_gradient(op),
            Op::AttentionGradient(op) => self.attention_gradient(op),
            Op::SumRows(op) => self.sum_rows(op),
            Op::Spread(op) => self.spread(op),
            // No core is idle during the backward pass, so starting early would gain nothing.
            Op::StartAllReduce(_) => {}
            Op::AwaitAllReduce(op) => {
                if let Some(group) = group {
                    group.all_reduce(self.operands.slice_mut(op.buffer))?;
                }
            }
            Op::GradientSquares(op) => self.gradient_squares(op),
            Op::DecideUpdate(op) => self.decide_update(op),
            Op::Adam(op) => self.adam(op),
            Op::Muon(op) => self.muon(op),
            Op::Fill(op) => self.fill(op),
            Op::StageWeight(op) => self.stage_weight(op),
            Op::Quantize(op) => self.quantize(op),
            Op::FoldRanges(op) => self.fold_ranges(op),
            Op::ToIntegers(op) => self.make_integers(op),
            Op::IntegerLinear(op) => self.integer_linear(op),
            Op::ColumnMoments(op) => self.column_moments(op),
            Op::MergeMoments(op) => self.merge_moments(op),
            Op::NormalizeColumns(op) => self.normalize_columns(op),
            Op::ColumnGradientSums(op) => self.column_gradient_sums(op),
            Op::NormalizeColumnsGradient(op) => self.normalize_columns_gradient(op),
            Op::FoldStatistics(op) => self.fold_statistics(op),
            Op::Digest(op) => self.digest(op),
            Op::StartTimer(op) => self.start_timer(op),
            Op::StopTimer(op) => self.stop_timer(op),
            Op::CachedAttention(op) => self.cached_attention(op),
            Op::ConstrainLogits(op) => self.constrain_logits(op),
            Op::TopCandidates(op) => self.top_candidates(op),
            Op::SampleCandidate(op) => self.sample_candidate(op),
            Op::MixLogits(op) => self.mix_logits(op),
            Op::ScoreLogits(op) => self.score_logits(op),
            Op::AdvanceBeams(op) => self.advance_beams(op),
        }
        Ok(())
    }
}

/// The scratch memory that an op needs, in floats.
pub struct Workspace {
    pub per_thread: usize,
    pub shared: usize,
}

impl Workspace {
    pub fn of(graph: &Graph, op: &Op) -> Self {
        let columns = |id| graph[id].shape.columns;
        let rows_of = |count: usize, id| count * columns(id).next_multiple_of(LINE);
        let and_epilogue = |count: usize, id| rows_of(count, id) + Epilogue::spare(columns(id));
        let band_sums = |count: usize, id| graph[id].shape.rows.capacity().div_ceil(BAND) * count * columns(id);
        let (per_thread, shared) = match op {
            Op::Embed(op) => (and_epilogue(1, op.output), 0),
            Op::Pointwise(op) => (and_epilogue(0, op.output), 0),
            Op::Activate(op) => (and_epilogue(1, op.output), 0),
            Op::ActivateGradient(op) => (rows_of(2, op.output_gradient), 0),
            Op::LayerNorm(op) => (rows_of(1, op.output), 0),
            Op::EmbedGradient(op) => (rows_of(1, op.output_gradient), 0),
            Op::LayerNormGradient(op) => (and_epilogue(1, op.input), band_sums(2, op.input)),
            Op::SumRows(op) => (rows_of(1, op.input), band_sums(1, op.input)),
            Op::Attention(op) => (attention_head::scratch(op, columns(op.output)), 0),
            Op::AttentionGradient(op) => (attention_head::scratch(&op.forward, columns(op.output_gradient)), 0),
            Op::CachedAttention(op) => (rows_of(3, op.output) + op.heads * rows_of(1, op.lineage), 0),
            Op::CrossEntropy(op) => {
                let vocabulary = graph[op.table].shape.rows.capacity();
                (vocabulary, loss::logit_floats(&graph[op.input], vocabulary))
            }
            Op::StageWeight(op) if op.weight == op.copy => (Matmuls::in_place_scratch(columns(op.copy)), 0),
            Op::SampleCandidate(op) => (rows_of(1, op.logits), 0),
            Op::Muon(op) => muon::workspace(op),
            Op::Digest(op) => (0, digest::shared_floats(op)),
            Op::Quantize(op) => (rows_of(1, op.input), 2 * graph[op.input].shape.rows.capacity().div_ceil(BAND)),
            Op::ToIntegers(op) => (rows_of(1, op.input), 0),
            Op::IntegerLinear(op) => (0, graph[op.weight.scales].shape.capacity()),
            Op::ColumnMoments(op) => (rows_of(2, op.input), band_sums(2, op.input)),
            Op::ColumnGradientSums(op) => (rows_of(2, op.input), band_sums(2, op.input)),
            Op::NormalizeColumns(op) => (rows_of(2, op.input), 0),
            Op::NormalizeColumnsGradient(op) => (and_epilogue(2, op.input), 0),
            Op::Linear(_)
            | Op::FoldRanges(_)
            | Op::MergeMoments(_)
            | Op::FoldStatistics(_)
            | Op::Spread(_)
            | Op::WeightGradient(_)
            | Op::StageWeight(_)
            | Op::StartAllReduce(_)
            | Op::AwaitAllReduce(_)
            | Op::GradientSquares(_)
            | Op::DecideUpdate(_)
            | Op::Adam(_)
            | Op::Fill(_)
            | Op::StartTimer(_)
            | Op::StopTimer(_)
            | Op::ConstrainLogits(_)
            | Op::TopCandidates(_)
            | Op::MixLogits(_)
            | Op::ScoreLogits(_)
            | Op::AdvanceBeams(_) => (0, 0),
        };
        // With a common size, a thread's scratch stays in its own cache from op to op.
        Self { per_thread: per_thread.max(MATMUL_SCRATCH).next_multiple_of(LINE), shared }
    }
}
