//! A model's tensors: their names, their initial values, and which of them are trained.

use std::f64::consts::TAU;

pub use lockstep_graph::Tensor;
use lockstep_graph::dropout::mix;
use lockstep_graph::passes::declare_adapters;
use lockstep_graph::{Compact, Graph, Parameter, Role};
use lockstep_spec::{ModelSpec, Recipe};

use crate::ensemble;
pub use crate::transformer::EMBEDDING;

/// The program of every plan that must run once after all the weights have been written.
pub const STAGE_WEIGHTS: &str = "stage weights";

/// Every tensor of a model, where each of its plans keeps it.
pub fn tensors(spec: ModelSpec) -> Vec<Tensor> {
    parameter_layout(spec).tensors().cloned().collect()
}

/// What each of a model's programs starts from: its weights, then its norms' statistics, then its ranges.
pub fn parameter_layout(spec: ModelSpec) -> Graph {
    ensemble::parameter_layout(&spec.into())
}

/// What a training step's programs start from: [`parameter_layout`], then any adapters. What is frozen has no gradient.
pub fn training_layout(spec: ModelSpec, recipe: &Recipe) -> Graph {
    let mut graph = parameter_layout(spec);
    if let Some(rank) = recipe.lora_rank {
        declare_adapters(&mut graph, rank, |tensor| !is_frozen(&tensor.name, &recipe.freeze));
    }
    let trainable = Vec::from_iter(trainable(&graph, recipe).map(|parameter| parameter.range.clone()));
    graph.gradient_layout = Compact::without(&graph, |tensor| {
        !tensor.role.is_statistic() && !trainable.iter().any(|parameter| parameter.contains(&tensor.range.start))
    });
    graph
}

/// A stacked parameter with a frozen part gets its whole gradient, and the update leaves that part alone.
pub(crate) fn trainable<'a>(graph: &'a Graph, recipe: &Recipe) -> impl Iterator<Item = &'a Parameter> {
    graph.parameters().iter().filter(|parameter| parameter.tensors.iter().any(|tensor| is_trained(tensor, recipe)))
}

pub fn is_trained(tensor: &Tensor, recipe: &Recipe) -> bool {
    let can_be_trained =
        if recipe.lora_rank.is_some() { tensor.role.is_adapter() } else { !tensor.role.is_statistic() };
    // A stack's `a` has its first matrix's name, and exists only if one of them is not frozen.
    can_be_trained && (tensor.role == Role::LoraA || !is_frozen(&tensor.name, &recipe.freeze))
}

/// A prefix covers whole parts of a name, so `encoder.layers.1` leaves `encoder.layers.10` alone.
pub fn is_frozen(name: &str, prefixes: &[String]) -> bool {
    prefixes.iter().any(|prefix| {
        let rest = name.strip_prefix(prefix.trim_end_matches('.'));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    })
}

/// Normal for embeddings and positions, Glorot-uniform for other matrices, 1 for scales and variances, and 0 for the rest.
/// The values depend only on the seed and the tensor's role, name and shape.
pub fn initial_values(tensor: &Tensor, seed: u64) -> Vec<f32> {
    let stream = tensor.name.bytes().fold(mix(seed), |hash, byte| mix(hash ^ u64::from(byte)));
    // In (0, 1], so that its logarithm is finite.
    let uniform = |draw: usize| ((mix(stream.wrapping_add(draw as u64)) >> 11) + 1) as f64 / 2f64.powi(53);
    let normal = |draw: usize| (-2.0 * uniform(2 * draw).ln()).sqrt() * (TAU * uniform(2 * draw + 1)).cos();
    let draws = 0..tensor.range.len();
    match tensor.role {
        Role::Embedding | Role::Positions => {
            let width = tensor.dimensions[1] as f64;
            draws.map(|i| (normal(i) / width.sqrt()) as f32).collect()
        }
        Role::Matrix | Role::LoraA => {
            let fan_in_and_out: usize = tensor.dimensions.iter().sum();
            let bound = (6.0 / fan_in_and_out as f64).sqrt();
            draws.map(|i| (bound * (2.0 * uniform(i) - 1.0)) as f32).collect()
        }
        Role::NormScale | Role::MovingVariance => vec![1.0; draws.len()],
        Role::LoraB | Role::Bias | Role::NormBias | Role::MovingMean | Role::Range => vec![0.0; draws.len()],
    }
}
