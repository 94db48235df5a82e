//! Turns ops into commands, in a file named as the op's own is. Each file has its kernels in the `.cu` of that name.
//!
//! A captured launch or matmul has a fixed size, so a program is lowered once for each [`ShapeBucket`] of row counts.
//! Kernels read the live count on the device; matmuls cannot, and run over the shape bucket's dead rows too.

mod activate;
mod arguments;
mod attention;
mod batch_norm;
mod constrain;
mod digest;
mod embed;
mod ensemble;
mod few_rows;
mod fusion;
mod layer_norm;
mod linear;
mod loss;
mod muon;
mod pointwise;
mod quantize;
mod reduce;
mod runs;
mod sample;
mod search;
mod timer;
mod update;

use std::collections::{BTreeMap, BTreeSet};

use lockstep_graph::ops::Op;
use lockstep_graph::{DType, Graph, Plan, Program, Rows, Target, ValueId};

use super::Cuda;
use super::command::{Address, Argument, Command, Launch, Matmul, Module};
use super::shape_bucket::ShapeBucket;
use arguments::{Arguments, RowsOf, arguments};
pub use fusion::runs_with_next;
use reduce::PendingSums;
pub use reduce::band_sums_read;

const WARP: usize = 32;
/// The elements that a thread handles at a time.
const PIECE: usize = 8;
/// The columns that a warp covers with a piece a lane.
const SPAN: usize = WARP * PIECE;
/// The threads of a block, unless a kernel says otherwise.
const THREADS: usize = 256;

/// The commands of each of the program's ops. Tables that they refer to are added to `constants`.
pub fn lower(
    cuda: &Cuda,
    plan: &Plan,
    program: &Program,
    shape_bucket: &ShapeBucket,
    constants: &mut Vec<u64>,
) -> Vec<Vec<Command>> {
    let graph = &program.graph;
    let (tile_lists, lists_bytes) = attention::tile_lists(graph);
    let start = plan.program_workspace.start;
    let mut lowering = Lowering {
        cuda,
        program,
        graph,
        workspace: Address::Arena(plan.workspace.start),
        shape_bucket,
        constants,
        commands: Vec::new(),
        lowered: 0,
        is_forked: false,
        zeroed: BTreeSet::new(),
        tile_lists: tile_lists.into_iter().map(|(spans, offset)| (spans, Address::Arena(start + offset))).collect(),
        listed: BTreeSet::new(),
        pending: PendingSums::new(start + lists_bytes..plan.program_workspace.end),
    };
    (0..graph.nodes().len()).map(|position| lowering.commands_at(position)).collect()
}

/// Attention's lists of tiles, and then the sums over rows that wait to be added to their totals.
pub fn program_workspace_bytes(cuda: &Cuda, graph: &Graph) -> usize {
    attention::tile_lists(graph).1 + reduce::pending_bytes(cuda, graph)
}

pub fn workspace_bytes(cuda: &Cuda, graph: &Graph, op: &Op) -> usize {
    match op {
        Op::CrossEntropy(op) => loss::workspace_bytes(cuda, graph, op),
        Op::GradientSquares(op) => update::workspace_bytes(op),
        Op::AttentionGradient(op) => attention::workspace_bytes(graph, op),
        Op::Muon(op) => muon::workspace_bytes(op),
        Op::Digest(op) => digest::workspace_bytes(op),
        Op::Quantize(op) => quantize::min_max_bytes(graph[op.input].shape),
        Op::IntegerLinear(op) => quantize::sums_bytes(graph[op.output].shape),
        Op::ColumnMoments(op) => batch_norm::workspace_bytes(graph[op.input].shape),
        Op::ColumnGradientSums(op) => batch_norm::workspace_bytes(graph[op.input].shape),
        Op::Embed(_)
        | Op::LayerNorm(_)
        | Op::LayerNormGradient(_)
        | Op::SumRows(_)
        | Op::Linear(_)
        | Op::Attention(_)
        | Op::Pointwise(_)
        | Op::Activate(_)
        | Op::ActivateGradient(_)
        | Op::ConstrainLogits(_)
        | Op::EmbedGradient(_)
        | Op::WeightGradient(_)
        | Op::FoldRanges(_)
        | Op::ToIntegers(_)
        | Op::MergeMoments(_)
        | Op::NormalizeColumns(_)
        | Op::NormalizeColumnsGradient(_)
        | Op::FoldStatistics(_)
        | Op::Spread(_)
        | Op::StartAllReduce(_)
        | Op::AwaitAllReduce(_)
        | Op::DecideUpdate(_)
        | Op::Adam(_)
        | Op::Fill(_)
        | Op::StartTimer(_)
        | Op::StopTimer(_)
        | Op::StageWeight(_)
        | Op::CachedAttention(_)
        | Op::TopCandidates(_)
        | Op::SampleCandidate(_)
        | Op::MixLogits(_)
        | Op::ScoreLogits(_)
        | Op::AdvanceBeams(_) => 0,
    }
}

pub struct Lowering<'a> {
    cuda: &'a Cuda,
    program: &'a Program,
    graph: &'a Graph,
    workspace: Address,
    shape_bucket: &'a ShapeBucket,
    constants: &'a mut Vec<u64>,
    commands: Vec<Command>,
    /// The count of ops that have been taken up. A fused kernel takes up the ops after its first.
    lowered: usize,
    /// A matmul runs beside the next op.
    is_forked: bool,
    /// The values whose dead rows are known to hold zeros.
    zeroed: BTreeSet<ValueId>,
    /// Where the tiles of each value of spans are listed, and for which that has been done.
    tile_lists: BTreeMap<ValueId, Address>,
    listed: BTreeSet<ValueId>,
    pending: PendingSums,
}

impl<'a> Lowering<'a> {
    fn commands_at(&mut self, position: usize) -> Vec<Command> {
        if position == self.lowered {
            let must_join = std::mem::take(&mut self.is_forked);
            let op = self.take_op();
            self.op(op);
            self.commands.extend(must_join.then_some(Command::Join));
        }
        if position + 1 == self.graph.nodes().len() {
            self.add_pending_sums();
        }
        std::mem::take(&mut self.commands)
    }

    /// Moves on to the next op, whose commands must follow.
    fn take_op(&mut self) -> &'a Op {
        let op = &self.graph.nodes()[self.lowered].op;
        self.lowered += 1;
        op.outputs().for_each(|id| _ = self.zeroed.remove(&id));
        self.settle_sums_for(op);
        op
    }

    /// The next op, if it may run together with the last that was taken.
    fn fusable(&self) -> Option<&'a Op> {
        self.cuda.runs_with_next(self.graph, self.lowered - 1).then(|| &self.graph.nodes()[self.lowered].op)
    }

    fn op(&mut self, op: &Op) {
        match op {
            Op::Embed(op) => self.embed(op),
            Op::LayerNorm(op) => self.layer_norm(op),
            Op::Linear(op) => self.linear(op),
            Op::Attention(op) => self.attention(op),
            Op::Pointwise(op) => self.pointwise(op.input, None, op.epilogue, op.output),
            Op::Activate(op) => self.activate(op),
            Op::ActivateGradient(op) => self.activate_gradient(op),
            Op::CrossEntropy(op) => self.cross_entropy(op),
            Op::EmbedGradient(op) => self.embed_gradient(op),
            Op::LayerNormGradient(op) => self.layer_norm_gradient(op),
            Op::WeightGradient(op) => self.weight_gradient(op),
            Op::AttentionGradient(op) => self.attention_gradient(op),
            Op::SumRows(op) => self.sum_rows(op),
            Op::Spread(op) => self.spread(op),
            Op::StartAllReduce(op) => self.commands.push(Command::StartAllReduce(self.program.bytes(op.buffer))),
            Op::AwaitAllReduce(op) => self.commands.push(Command::AwaitAllReduce(self.program.bytes(op.buffer))),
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
    }

    /// Launches blocks of [`THREADS`], which the caller may change.
    fn launch(
        &mut self,
        module: Module,
        kernel: &'static str,
        blocks: [usize; 2],
        given: &[&dyn Arguments],
    ) -> &mut Launch {
        let mut arguments = Vec::new();
        self.push_all(given, &mut arguments);
        let launch = Launch { module, kernel, blocks, threads: THREADS, arguments };
        self.commands.push(Command::Launch(launch));
        let Some(Command::Launch(launch)) = self.commands.last_mut() else { unreachable!("it was just pushed") };
        launch
    }

    /// Gives each row a block. The kernel's first parameters are the logits, their rows, the vocabulary and the stride.
    fn launch_on_logits(
        &mut self,
        module: Module,
        kernel: &'static str,
        logits: ValueId,
        vocabulary: usize,
        rest: &[&dyn Arguments],
    ) {
        let first = arguments![logits, RowsOf(logits), vocabulary, self.columns(logits)];
        let threads = threads_for(vocabulary.div_ceil(PIECE), 1024);
        self.launch(module, kernel, [self.rows(logits), 1], &[first, rest].concat()).threads = threads;
    }

    fn matmul(&mut self, matmul: Matmul) {
        self.commands.push(Command::Matmul(matmul));
    }

    fn push_all(&self, given: &[&dyn Arguments], list: &mut Vec<Argument>) {
        given.iter().for_each(|arguments| arguments.push(self, list));
    }

    fn address(&self, id: impl Into<Option<ValueId>>) -> Address {
        id.into().map_or(Address::Null, |id| Address::Arena(self.program.bytes(id).start))
    }

    /// The rows that this shape bucket covers.
    fn rows(&self, id: ValueId) -> usize {
        match self.graph[id].shape.rows {
            Rows::Fixed(rows) => rows,
            Rows::Live { count, capacity } => {
                self.shape_bucket.0.get(&self.graph[count].name).copied().unwrap_or(capacity)
            }
        }
    }

    fn live_count(&self, id: ValueId) -> Option<ValueId> {
        match self.graph[id].shape.rows {
            Rows::Fixed(_) => None,
            Rows::Live { count, .. } => Some(count),
        }
    }

    fn columns(&self, id: ValueId) -> usize {
        self.graph[id].shape.columns
    }

    fn dtype(&self, id: ValueId) -> DType {
        self.graph[id].dtype
    }

    /// The blocks that give each piece of each row a thread.
    fn blocks_for_pieces(&self, id: ValueId) -> [usize; 2] {
        [(self.rows(id) * self.columns(id).div_ceil(PIECE)).div_ceil(THREADS), 1]
    }

    fn constant(&mut self, table: &[u64]) -> Address {
        let known = self.constants.windows(table.len().max(1)).position(|window| window == table);
        let start = known.unwrap_or_else(|| {
            self.constants.extend(table);
            self.constants.len() - table.len()
        });
        Address::Constant(start * size_of::<u64>())
    }
}

/// Whole warps, enough for `items` unless that is more than `most`.
fn threads_for(items: usize, most: usize) -> usize {
    items.next_multiple_of(WARP).min(most)
}
