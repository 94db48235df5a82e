//! Checks a model's stored tensors against its spec, and writes them to a device.

use std::collections::HashMap;
use std::path::Path;

use lockstep_checkpoint::{Model, Tensor, Tensors};
use lockstep_device::Device;
use lockstep_graph::WEIGHTS;
use lockstep_model::weights;
use lockstep_spec::ModelSpec;

use crate::Error;

/// The model's weights, if they are exactly those that `spec` calls for.
pub fn checked_weights(model: &Model, spec: ModelSpec) -> Result<Tensors, Error> {
    let mut weights = Tensors::new();
    each_checked(model, spec, |name, tensor| {
        weights.insert(name, tensor);
        Ok(())
    })?;
    Ok(weights)
}

/// [`checked_weights`] that are fit to make another model from.
pub fn finite_weights(model: &Model, spec: ModelSpec, remedy: &'static str) -> Result<Tensors, Error> {
    let weights = checked_weights(model, spec)?;
    weights.iter().try_for_each(|(name, tensor)| require_finite(model, name, tensor, remedy))?;
    Ok(weights)
}

/// Refuses what [`finite_weights`] does, with one tensor in memory at a time.
pub fn check_finite(model: &Model, spec: ModelSpec, remedy: &'static str) -> Result<(), Error> {
    each_checked(model, spec, |name, tensor| require_finite(model, &name, &tensor, remedy))
}

fn require_finite(model: &Model, name: &str, tensor: &Tensor, remedy: &'static str) -> Result<(), Error> {
    if tensor.values.iter().all(|x| x.is_finite()) {
        return Ok(());
    }
    Err(Error::NotFinite { tensor: name.into(), model: model.folder().into(), remedy })
}

/// Streams a model's weights to the tensors that a device's plan has for them.
///
/// The plan may have more tokens, whose rows start as the mean of the others, fewer layers, and other ranges, which are
/// left alone.
pub fn stream_weights(
    device: &mut dyn Device,
    planned: Vec<weights::Tensor>,
    model: &Model,
    stored: ModelSpec,
) -> Result<(), Error> {
    let ranges = planned.into_iter().map(|tensor| (tensor.name, tensor.range));
    let ranges: HashMap<_, _> = ranges.collect();
    each_checked(model, stored, |name, tensor| {
        let Some(range) = ranges.get(&name) else { return Ok(()) };
        device.write_at(WEIGHTS, range.start, &tensor.values)?;
        let missing = range.len().saturating_sub(tensor.values.len());
        if missing > 0 {
            let row = mean_row(&tensor);
            device.write_at(WEIGHTS, range.end - missing, &row.repeat(missing / row.len()))?;
        }
        Ok(())
    })
}

fn mean_row(tensor: &Tensor) -> Vec<f32> {
    let rows = tensor.shape[0];
    let mut sums = vec![0.0; tensor.values.len() / rows];
    for row in tensor.values.chunks(sums.len()) {
        sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
    }
    sums.into_iter().map(|sum| (sum / rows as f64) as f32).collect()
}

/// Gives `take` each tensor that `spec` calls for, and then refuses the model if one was missing, stray or misshapen.
fn each_checked(
    model: &Model,
    spec: ModelSpec,
    mut take: impl FnMut(String, Tensor) -> Result<(), Error>,
) -> Result<(), Error> {
    let expected = Vec::from_iter(weights::tensors(spec).into_iter().map(|tensor| (tensor.name, tensor.dimensions)));
    let mut found = Tensors::new();
    model.each_tensor(|name, tensor| {
        found.insert(name.clone(), Tensor { shape: tensor.shape.clone(), values: () });
        let is_expected = expected.iter().any(|(wanted, shape)| *wanted == name && *shape == tensor.shape);
        if is_expected { take(name, tensor) } else { Ok(()) }
    })?;
    check_tensors(&found, expected, model.weights_file())
}

/// Refuses the tensors of `file` unless they have exactly the `expected` names and shapes.
pub fn check_tensors<Values>(
    found: &Tensors<Values>,
    expected: impl IntoIterator<Item = (String, Vec<usize>)>,
    file: &Path,
) -> Result<(), Error> {
    let refuse = |problem: String| Err(Error::OtherTensors { file: file.into(), problem });
    let mut unexpected = Vec::from_iter(found.keys());
    for (name, dimensions) in expected {
        match found.get(&name) {
            None => return refuse(format!("there is no tensor {name}, which config.json calls for")),
            Some(Tensor { shape, .. }) if *shape != dimensions => {
                return refuse(format!("{name} has shape {shape:?}, but config.json calls for {dimensions:?}"));
            }
            Some(_) => unexpected.retain(|&other| *other != name),
        }
    }
    match unexpected.first() {
        Some(name) => refuse(format!("the model of config.json has no use for the tensor {name}")),
        None => Ok(()),
    }
}

/// Writes checked tensors. Ranges that they lack are left alone.
pub(crate) fn write_weights(device: &mut dyn Device, spec: ModelSpec, tensors: &Tensors) -> Result<(), Error> {
    for tensor in weights::tensors(spec) {
        if let Some(stored) = tensors.get(&tensor.name) {
            device.write_at(WEIGHTS, tensor.range.start, &stored.values)?;
        }
    }
    Ok(())
}
