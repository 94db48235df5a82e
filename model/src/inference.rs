//! From forward graphs to a plan for scoring or decoding, one pass after another.

use lockstep_graph::passes::{Purpose, WeightStaging, fuse, precision};
use lockstep_graph::{Error, Graph, Plan, Target, WEIGHTS};
use lockstep_spec::{Ensemble, Precision};

use crate::ensemble::{parameter_layout, with_moving_norms};
use crate::techniques::{activation_type, quantizer};
use crate::weights::STAGE_WEIGHTS;

/// Plans programs that change no weight. They must have started from [`parameter_layout`].
pub fn inference_plan(
    ensemble: &Ensemble,
    matmuls: Precision,
    programs: Vec<(&'static str, Graph)>,
    target: &dyn Target,
) -> Result<Plan, Error> {
    let purpose = if matmuls == Precision::Int8 { Purpose::IntegerMatmuls } else { Purpose::FakeQuantization };
    let mut quantizer = quantizer(ensemble.first().variant, purpose);
    let mut staging =
        if matmuls == Precision::Fp32 { WeightStaging::in_place(target) } else { WeightStaging::new(target) };
    let mut lowered = Vec::new();
    for (name, graph) in programs {
        let mut graph = with_moving_norms(graph, ensemble)?;
        if let Some(quantizer) = &mut quantizer {
            graph = quantizer.activations(graph).and_then(|graph| quantizer.weights(graph))?;
        }
        let graph = precision(graph, activation_type(matmuls))?;
        let graph = fuse(graph)?;
        lowered.push((name, staging.apply(graph)?));
    }
    let mut stage = parameter_layout(ensemble);
    stage.flat(WEIGHTS);
    if let Some(quantizer) = &quantizer {
        stage = quantizer.after(stage)?;
    }
    lowered.push((STAGE_WEIGHTS, staging.after(stage)?));
    Ok(Plan::new(lowered, target))
}
