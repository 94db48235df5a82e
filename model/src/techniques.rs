//! Which of the graph's passes a model's variant calls for.

use lockstep_graph::passes::{Normalizer, Purpose, Quantizer, Scheme, batch_norm};
use lockstep_graph::{DType, Error, Graph};
use lockstep_spec::{Norm, Precision, Quantization, Variant, WeightRanges};

use crate::transformer::ENCODER;

pub fn activation_type(precision: Precision) -> DType {
    match precision {
        Precision::Fp32 | Precision::Int8 => DType::F32,
        Precision::Fp16 => DType::F16,
        Precision::Bf16 => DType::BF16,
    }
}

/// Gives `graph` the batch norms of its variant. `normalizer` is given the scope of each.
pub(crate) fn with_norms(
    graph: Graph,
    variant: Variant,
    normalizer: impl Fn(&str) -> Normalizer,
) -> Result<Graph, Error> {
    with_norms_under(graph, "", variant, normalizer)
}

/// As [`with_norms`], for the scopes that start with `prefix`.
pub(crate) fn with_norms_under(
    graph: Graph,
    prefix: &str,
    variant: Variant,
    normalizer: impl Fn(&str) -> Normalizer,
) -> Result<Graph, Error> {
    let is_batch_norm = |scope: &str| match variant.norm {
        Norm::Layer | Norm::Rms => false,
        Norm::Batch => scope.starts_with(prefix) && scope.split('.').any(|part| part == ENCODER),
    };
    let epsilon = variant.conventions.batch_norm_epsilon;
    batch_norm(graph, epsilon, |scope| is_batch_norm(scope).then(|| normalizer(scope)))
}

/// A model without ranges is quantized only for integer matmuls, each row by its own minimum and maximum.
pub(crate) fn quantizer(variant: Variant, purpose: Purpose) -> Option<Quantizer> {
    let most_bits = if purpose == Purpose::IntegerMatmuls { 8 } else { 16 };
    let scheme = match variant.quantization {
        Some(Quantization { bits, weight_ranges }) => Scheme {
            bits: bits.min(most_bits),
            tracks_activations: true,
            tracks_weights: weight_ranges == WeightRanges::Ema,
            purpose,
        },
        None if purpose == Purpose::IntegerMatmuls => {
            Scheme { bits: most_bits, tracks_activations: false, tracks_weights: false, purpose }
        }
        None => return None,
    };
    Some(Quantizer::new(scheme))
}
