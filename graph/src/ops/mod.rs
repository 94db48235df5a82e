//! The ops. Each is a struct of named operands with a shape rule; [`Op`] is the one enum that passes and devices
//! match on, so a new op does not compile until it has declared its weights, its epilogue, its precision, its cost,
//! a gradient or a refusal, and a kernel on each device.

mod activate;
mod attention;
mod batch_norm;
mod checker;
mod digest;
mod embed;
mod ensemble;
mod layer_norm;
mod linear;
mod loss;
mod muon;
mod operands;
mod pointwise;
mod quantize;
mod reduce;
mod sample;
mod search;
mod timer;
mod update;
mod weight_use;

pub use activate::{Activate, ActivateGradient, Function};
pub use attention::{Attention, AttentionGradient, AttentionScores, CachedAttention, Projections, RelativeBias};
pub use batch_norm::{
    ColumnGradientSums, ColumnMoments, FoldStatistics, MergeMoments, NormalizeColumns, NormalizeColumnsGradient,
    Statistics,
};
pub(crate) use checker::{Checked, Checker};
pub use digest::Digest;
pub use embed::{Embed, EmbedGradient, Lookup};
pub use ensemble::{MixLogits, ScoreLogits};
pub use layer_norm::{LayerNorm, LayerNormGradient};
pub use linear::{Linear, StageWeight, WeightGradient};
pub use loss::{CrossEntropy, LossGradient, Scores, SmoothedLabel};
pub use muon::{Muon, NewtonSchulzStep};
pub use operands::Access;
use operands::{Field, holds, operands};
pub use pointwise::{Epilogue, Pointwise};
pub use quantize::{FoldRanges, IntegerLinear, Integers, QuantParams, Quantize, RANGE, RangeSource, ToIntegers};
pub use reduce::{AwaitAllReduce, Spread, StartAllReduce, SumRows, Workers};
pub use sample::SampleCandidate;
pub use search::{AdvanceBeams, BeamOptions, BeamRows, ConstrainLogits, Hypotheses, Stopping, TopCandidates};
pub use timer::{StartTimer, StopTimer};
pub use update::{Adam, Decay, DecideUpdate, Fill, GradientSquares, Schedule, Segment, UpdateRule, UpdateState};
pub(crate) use weight_use::{Matmul, WeightUse};

use crate::ValueId;

trait Operator {
    fn operands(&self) -> Vec<(Access, ValueId)>;

    /// The shape rule.
    fn check(&self, checker: &Checker<'_>) -> Checked;
}

macro_rules! ops {
    ($($op:ident),* $(,)?) => {
        #[derive(Clone, Debug)]
        pub enum Op {
            $($op($op)),*
        }

        $(impl From<$op> for Op {
            fn from(op: $op) -> Self {
                Self::$op(op)
            }
        })*

        impl Op {
            pub const NAMES: &[&str] = &[$(stringify!($op)),*];

            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$op(_) => stringify!($op)),*
                }
            }

            pub fn operands(&self) -> Vec<(Access, ValueId)> {
                match self {
                    $(Self::$op(op) => op.operands()),*
                }
            }

            pub(crate) fn check(&self, checker: &Checker<'_>) -> Checked {
                match self {
                    $(Self::$op(op) => op.check(checker)),*
                }
            }
        }
    };
}

ops! {
    // The model
    Embed, LayerNorm, Linear, Attention, Pointwise, Activate, CrossEntropy,
    // Its gradients
    EmbedGradient, LayerNormGradient, WeightGradient, AttentionGradient, ActivateGradient, SumRows,
    // The update
    Spread, StartAllReduce, AwaitAllReduce, GradientSquares, DecideUpdate, Adam, Muon, Fill, StageWeight,
    // Quantization
    Quantize, FoldRanges, ToIntegers, IntegerLinear,
    // Batch norm
    ColumnMoments, MergeMoments, NormalizeColumns, ColumnGradientSums, NormalizeColumnsGradient, FoldStatistics,
    // Watching the workers
    Digest, StartTimer, StopTimer,
    // Search
    CachedAttention, ConstrainLogits, TopCandidates, SampleCandidate, AdvanceBeams,
    // Ensembles
    MixLogits, ScoreLogits,
}

/// A pattern for the ops that the passes leave alone: they have no matmul, weight matrix, epilogue or gradient, and
/// the precision pass narrows nothing for them.
macro_rules! auxiliary_ops {
    () => {
        Op::EmbedGradient(_)
            | Op::ActivateGradient(_)
            | Op::SumRows(_)
            | Op::Spread(_)
            | Op::StartAllReduce(_)
            | Op::AwaitAllReduce(_)
            | Op::GradientSquares(_)
            | Op::DecideUpdate(_)
            | Op::Adam(_)
            | Op::Muon(_)
            | Op::Fill(_)
            | Op::StageWeight(_)
            | Op::FoldRanges(_)
            | Op::ToIntegers(_)
            | Op::MergeMoments(_)
            | Op::ColumnGradientSums(_)
            | Op::FoldStatistics(_)
            | Op::Digest(_)
            | Op::StartTimer(_)
            | Op::StopTimer(_)
            | Op::ConstrainLogits(_)
            | Op::TopCandidates(_)
            | Op::SampleCandidate(_)
            | Op::MixLogits(_)
            | Op::ScoreLogits(_)
            | Op::AdvanceBeams(_)
    };
}
pub(crate) use auxiliary_ops;

impl Op {
    /// The operands whose contents the op depends on.
    pub fn inputs(&self) -> impl Iterator<Item = ValueId> + use<> {
        self.operands().into_iter().filter(|&(access, _)| access != Access::Write).map(|(_, id)| id)
    }

    /// The operands that the op changes.
    pub fn outputs(&self) -> impl Iterator<Item = ValueId> + use<> {
        self.operands().into_iter().filter(|&(access, _)| access != Access::Read).map(|(_, id)| id)
    }

    /// The epilogue and the output that it is applied to, for the ops that have one.
    pub(crate) fn epilogue(&mut self) -> Option<(&mut Epilogue, &mut ValueId)> {
        match self {
            Self::Embed(Embed { epilogue, output, .. })
            | Self::Linear(Linear { epilogue, output, .. })
            | Self::IntegerLinear(IntegerLinear { epilogue, output, .. })
            | Self::Activate(Activate { epilogue, output, .. })
            | Self::Pointwise(Pointwise { epilogue, output, .. })
            | Self::NormalizeColumnsGradient(NormalizeColumnsGradient { epilogue, input_gradient: output, .. })
            | Self::LayerNormGradient(LayerNormGradient { epilogue, input_gradient: output, .. }) => {
                Some((epilogue, output))
            }
            Self::LayerNorm(_)
            | Self::Attention(_)
            | Self::CrossEntropy(_)
            | Self::WeightGradient(_)
            | Self::AttentionGradient(_)
            | Self::Quantize(_)
            | Self::ColumnMoments(_)
            | Self::NormalizeColumns(_)
            | Self::CachedAttention(_)
            | auxiliary_ops!() => None,
        }
    }
}
