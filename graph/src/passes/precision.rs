//! Mixed precision: activations become 16-bit, while weights, statistics, scores and the loss stay fp32.
//!
//! ```text
//! y: f32, statistics: f32 = LayerNorm(x, scale, bias)    y: f16, statistics: f32 = LayerNorm(x, scale, bias)
//! z: f32 = Linear(y, weight)                          => z: f16 = Linear(y, weight)
//! ```
//!
//! No casts are needed, since every op computes in fp32 inside and matmuls round their weights on use.

use crate::ops::{Op, auxiliary_ops};
use crate::{DType, Error, Graph, ValueId};

/// Runs before the gradient pass, which gives each gradient its value's type.
pub fn precision(mut graph: Graph, dtype: DType) -> Result<Graph, Error> {
    let mut narrow: Vec<ValueId> = graph.nodes.iter().flat_map(|node| activations(&node.op)).collect();
    // Search ranks hypotheses by fp32 scores.
    let reads_logits =
        |op: &&Op| matches!(op, Op::TopCandidates(_) | Op::SampleCandidate(_) | Op::MixLogits(_) | Op::ScoreLogits(_));
    for logits in graph.nodes.iter().map(|node| &node.op).filter(reads_logits).flat_map(Op::inputs) {
        narrow.retain(|&id| id != logits);
    }
    for id in narrow {
        graph.values[id.index()].dtype = dtype;
    }
    graph.verified()
}

fn activations(op: &Op) -> Vec<ValueId> {
    let mut activations = match op {
        Op::Embed(op) => vec![op.output],
        Op::LayerNorm(op) => vec![op.input, op.output],
        Op::Linear(op) => vec![op.input, op.output],
        Op::Pointwise(op) => vec![op.input, op.output],
        Op::Activate(op) => vec![op.input, op.output],
        Op::Attention(op) => [op.projections.values(), vec![op.output]].concat(),
        Op::CachedAttention(op) => vec![op.projections, op.cache, op.output],
        Op::CrossEntropy(op) => vec![op.input],
        Op::Quantize(op) => vec![op.input, op.output],
        Op::ColumnMoments(op) => vec![op.input],
        Op::NormalizeColumns(op) => vec![op.input, op.output],
        Op::LayerNormGradient(_)
        | Op::WeightGradient(_)
        | Op::AttentionGradient(_)
        | Op::IntegerLinear(_)
        | Op::NormalizeColumnsGradient(_)
        | auxiliary_ops!() => Vec::new(),
    };
    if let Some((epilogue, _)) = op.clone().epilogue() {
        activations.extend(epilogue.gate.into_iter().chain(epilogue.residual));
    }
    activations
}
