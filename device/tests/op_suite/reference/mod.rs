//! What each op means, as scalar f64 formulas with no blocking, packing or threads.

mod activate;
mod attention;
mod batch_norm;
mod digest;
mod layers;
mod quantize;
mod update;
mod vocabulary;

use lockstep_graph::dropout::Dropout;
use lockstep_graph::ops::{AwaitAllReduce, Op, StartAllReduce};
use lockstep_graph::{DType, Graph, ValueId};

use crate::bounded::{Bounded, ZERO, constant, exact};
use crate::case::Contents;

type Matrix = Vec<Vec<Bounded>>;
/// What an op's outputs hold after it, before they are rounded to their types.
pub type Results = Vec<(ValueId, Matrix)>;

/// The ways in which a back end may depart from an op's plain meaning. The CPU takes none of them.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Departures {
    /// A matmul's bias has the output's type, since cuBLASLt takes no other.
    pub narrow_bias: bool,
    /// cuBLASLt knows no gate, ceiling or dropout. A matmul with one is stored bare, and so rounded, and a second pass
    /// adds the bias and applies the epilogue.
    pub epilogue_apart: bool,
    /// Asked for by the user: the operands of an fp32 matmul keep only 10 bits of their fractions.
    pub tf32: bool,
    /// A captured matmul has a fixed size, which takes in dead rows and the vocabulary's padding. So an op may write
    /// its outputs' dead rows, zero those of the inputs that it sums over, and count on the padding being zeros.
    pub whole_matmuls: bool,
}

/// Runs a graph with no rounding between its ops, and returns every value.
pub fn interpret(graph: &Graph, mut contents: Contents) -> Contents {
    for node in graph.nodes() {
        for (id, result) in
            (Operands { graph, contents: &contents, departures: Departures::default() }).evaluate(&node.op)
        {
            contents.insert(id, result.iter().flatten().map(|x| x.value).collect());
        }
    }
    contents
}

pub struct Operands<'a> {
    pub graph: &'a Graph,
    pub contents: &'a Contents,
    pub departures: Departures,
}

impl Operands<'_> {
    pub fn evaluate(&self, op: &Op) -> Results {
        match op {
            Op::Embed(op) => self.embed(op),
            Op::LayerNorm(op) => self.layer_norm(op),
            Op::Linear(op) => self.linear(op),
            Op::Attention(op) => self.attention(op),
            Op::Pointwise(op) => vec![(op.output, self.epilogue(op.epilogue, self.matrix(op.input)))],
            Op::Activate(op) => self.activate(op),
            Op::ActivateGradient(op) => self.activate_gradient(op),
            Op::CrossEntropy(op) => self.cross_entropy(op),
            Op::EmbedGradient(op) => self.embed_gradient(op),
            Op::LayerNormGradient(op) => self.layer_norm_gradient(op),
            Op::WeightGradient(op) => {
                let [input, gradient] = [op.input, op.output_gradient].map(|id| self.factor(id, self.graph[id].dtype));
                vec![self.add_outer_products(op.weight_gradient, &gradient, &input)]
            }
            Op::AttentionGradient(op) => self.attention_gradient(op),
            Op::SumRows(op) => vec![self.add_rows(op.total, &self.matrix(op.input))],
            Op::Spread(op) => {
                let own = self.vector(op.own);
                let rank = self.integers(op.rank)[0];
                let workers = self.graph[op.all].shape.rows.capacity();
                vec![(op.all, table(workers, own.len(), |worker, j| if worker == rank { own[j] } else { ZERO }))]
            }
            // The sum over one worker.
            Op::StartAllReduce(StartAllReduce { buffer }) | Op::AwaitAllReduce(AwaitAllReduce { buffer }) => {
                vec![(*buffer, self.matrix(*buffer))]
            }
            Op::GradientSquares(op) => self.gradient_squares(op),
            Op::DecideUpdate(op) => self.decide_update(op),
            Op::Adam(op) => self.adam(op),
            Op::Fill(op) => self.fill(op),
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
            Op::CachedAttention(op) => self.cached_attention(op),
            Op::ConstrainLogits(op) => self.constrain_logits(op),
            Op::TopCandidates(op) => self.top_candidates(op),
            Op::SampleCandidate(op) => self.sample_candidate(op),
            Op::MixLogits(op) => self.mix_logits(op),
            Op::ScoreLogits(op) => self.score_logits(op),
            Op::StageWeight(_) => unreachable!("it is judged through the matmuls that read its copy"),
            Op::Muon(_) => unreachable!("an iteration has no useful bounds for each element, so it is judged in norm"),
            Op::AdvanceBeams(_) => unreachable!("it is judged over whole searches"),
            Op::StartTimer(_) | Op::StopTimer(_) => unreachable!("they are judged around an all-reduce"),
        }
    }

    fn columns(&self, id: ValueId) -> usize {
        self.graph[id].shape.columns
    }

    fn vector(&self, id: ValueId) -> Vec<Bounded> {
        self.contents[&id].iter().map(|&x| exact(x)).collect()
    }

    fn matrix(&self, id: ValueId) -> Matrix {
        self.vector(id).chunks(self.columns(id)).map(<[_]>::to_vec).collect()
    }

    fn integers(&self, id: ValueId) -> Vec<usize> {
        self.contents[&id].iter().map(|&x| x as usize).collect()
    }

    /// A matrix as a matmul in `dtype` uses it.
    fn factor(&self, id: ValueId, dtype: DType) -> Matrix {
        let is_cut = self.departures.tf32 && dtype == DType::F32;
        let cut = |x: Bounded| if is_cut { Bounded { error: x.value.abs() / 1024.0, ..x } } else { x.stored(dtype) };
        self.matrix(id).into_iter().map(|row| row.into_iter().map(cut).collect()).collect()
    }

    /// `x` after dropout. Only the choice of survivors comes from the graph crate, whose hash defines it.
    fn dropped(&self, x: Bounded, dropout: Option<Dropout>, row: usize, feature: u32) -> Bounded {
        let Some(dropout) = dropout else { return x };
        let key = [0, 1].map(|half| self.contents[&dropout.keys][2 * row + half] as u32);
        let survives = dropout.masks().of_key(key).factor(feature) != 0.0;
        if survives { x / constant(1.0 - f64::from(dropout.rate)) } else { x * ZERO }
    }

    /// `total += the sum of rows`
    fn add_rows(&self, total: ValueId, rows: &Matrix) -> (ValueId, Matrix) {
        let before = self.vector(total);
        (total, table(1, before.len(), |_, j| rows.iter().map(|row| row[j]).chain([before[j]]).sum()))
    }

    /// `total += left^T * right`
    fn add_outer_products(&self, total: ValueId, left: &Matrix, right: &Matrix) -> (ValueId, Matrix) {
        let before = self.matrix(total);
        let columns = self.columns(total);
        let left = transpose(left, before.len());
        let right = transpose(right, columns);
        let element = |i: usize, j: usize| matmuls(&left[i], &right[j]).chain([before[i][j]]).sum();
        (total, table(before.len(), columns, element))
    }
}

fn table(rows: usize, columns: usize, element: impl Fn(usize, usize) -> Bounded) -> Matrix {
    (0..rows).map(|i| (0..columns).map(|j| element(i, j)).collect()).collect()
}

fn transpose(matrix: &Matrix, columns: usize) -> Matrix {
    table(columns, matrix.len(), |i, j| matrix[j][i])
}

fn matmuls(a: &[Bounded], b: &[Bounded]) -> impl Iterator<Item = Bounded> {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(&a, &b)| a * b)
}

fn dot(a: &[Bounded], b: &[Bounded]) -> Bounded {
    matmuls(a, b).sum()
}

/// `left * right^T`
fn row_products(left: &Matrix, right: &Matrix) -> Matrix {
    table(left.len(), right.len(), |i, j| dot(&left[i], &right[j]))
}

/// Each score less the highest, and the sum of their exponentials.
fn shifted(scores: &[Bounded]) -> (Vec<Bounded>, Bounded) {
    let highest = exact(scores.iter().map(|x| x.value).fold(f64::NEG_INFINITY, f64::max));
    let shifted: Vec<_> = scores.iter().map(|&x| x - highest).collect();
    let partition = shifted.iter().map(|x| x.exp()).sum();
    (shifted, partition)
}

fn softmax(scores: &[Bounded]) -> Vec<Bounded> {
    let (shifted, partition) = shifted(scores);
    // However uncertain huge scores are, a weight lies between 0 and 1.
    shifted.iter().map(|x| x.exp() / partition).map(|p| Bounded { error: p.error.min(1.0), ..p }).collect()
}

fn log_softmax(scores: &[Bounded]) -> Vec<Bounded> {
    let (shifted, partition) = shifted(scores);
    let log_partition = partition.ln();
    shifted.iter().map(|&x| x - log_partition).collect()
}
