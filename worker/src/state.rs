//! Moves state between a device's flat buffers and the named tensors of models and checkpoints.

use std::ops::Range;
use std::path::PathBuf;

use lockstep_checkpoint::{Checkpoint, Contents, Format, Model, Run, Tensor, Tensors, TrainerState};
use lockstep_device::{Device, Download};
use lockstep_engine::weights::{check_tensors, stream_weights};
use lockstep_graph::ops::UpdateState;
use lockstep_graph::passes::{LORA_A, LORA_B};
use lockstep_graph::{GRADIENTS, Role, WEIGHTS};
use lockstep_model::optimizer::{CLEAR_GRADIENTS, Optimizer};
use lockstep_model::training::{DIGEST, DIGESTS, UPDATE_STATE, digest_names};
use lockstep_model::weights;
use lockstep_protocol::{Job, Start};
use lockstep_spec::config_file::ModelConfig;
use lockstep_spec::{ModelSpec, Progress};

use crate::Error;

/// Rank 0 makes or reads the state that the job starts from, and sends each of the others what it holds.
pub fn restore(device: &mut dyn Device, job: &Job, optimizer: &Optimizer, rank: usize) -> Result<(), Error> {
    let stored = if rank == 0 { read_start(device, job, optimizer)? } else { Tensors::new() };
    device.broadcast(WEIGHTS)?;
    for (buffer, group) in optimizer.state() {
        let whole = if group.is_sharded() { GRADIENTS } else { buffer.name };
        for tensor in &group.tensors {
            if let Some(state) = stored.get(&format!("{}{}", buffer.stored_prefix, tensor.name)) {
                device.write_at(whole, group.range_of(tensor).start, &state.values)?;
            }
        }
        device.broadcast(whole)?;
        if group.is_sharded() {
            device.run(buffer.scatter)?;
            device.run(CLEAR_GRADIENTS)?;
        }
    }
    let progress = job.progress;
    let state = UpdateState {
        loss_scale: progress.loss_scale,
        steps_at_scale: progress.steps_at_scale,
        updates: progress.updates,
        skipped: progress.skipped_steps,
        futile_skips: progress.futile_skips,
        has_ranges: progress.has_ranges.into(),
        ..UpdateState::default()
    };
    Ok(device.write(UPDATE_STATE, &[state])?)
}

/// `progress`, with the fields that the device decides.
pub fn with_update_state(progress: Progress, state: &UpdateState) -> Progress {
    Progress {
        loss_scale: state.loss_scale,
        steps_at_scale: state.steps_at_scale,
        updates: state.updates,
        skipped_steps: state.skipped,
        futile_skips: state.futile_skips,
        has_ranges: state.has_ranges != 0,
        ..progress
    }
}

/// Writes the weights, and returns the optimizer's state if there is any yet.
fn read_start(device: &mut dyn Device, job: &Job, optimizer: &Optimizer) -> Result<Tensors, Error> {
    let spec = job.spec.model;
    let seed = job.spec.recipe.seed;
    let mut write_weights =
        |model: &Model| stream_weights(device, lockstep_model::weights::tensors(spec), model, model.spec()?);
    match &job.start {
        Start::RandomWeights => write_initial_weights(device, spec, seed)?,
        Start::Model(folder) => {
            write_weights(&Model::open(folder)?)?;
            for adapter in adapters(optimizer) {
                device.write_at(WEIGHTS, adapter.range.start, &weights::initial_values(adapter, seed))?;
            }
        }
        Start::Checkpoint(folder) => {
            let checkpoint = Checkpoint::open(folder)?;
            let (model, stored) = checkpoint.model().unmerged()?.unwrap_or((checkpoint.model(), Tensors::new()));
            write_weights(model)?;
            let expected = stored_adapters(optimizer).map(|(name, adapter)| (name, adapter.dimensions.clone()));
            check_tensors(&stored, expected, checkpoint.model().weights_file())?;
            for adapter in adapters(optimizer) {
                device.write_at(WEIGHTS, adapter.range.start, &stored[&adapter.name].values)?;
            }
            return read_optimizer_state(&checkpoint, optimizer);
        }
    }
    Ok(Tensors::new())
}

fn read_optimizer_state(checkpoint: &Checkpoint, optimizer: &Optimizer) -> Result<Tensors, Error> {
    let mut stored = checkpoint.optimizer()?;
    let mut expected = Vec::new();
    for (buffer, group) in optimizer.state() {
        let name = |tensor: &weights::Tensor| format!("{}{}", buffer.stored_prefix, tensor.name);
        expected.extend(group.tensors.iter().map(|tensor| (name(tensor), tensor.dimensions.clone())));
        // Earlier releases stored zeros for frozen tensors.
        for other in optimizer.parameters.tensors().filter(|tensor| !group.tensors.contains(tensor)) {
            stored.remove(&name(other));
        }
    }
    check_tensors(&stored, expected, checkpoint.optimizer_file())?;
    Ok(stored)
}

fn adapters(optimizer: &Optimizer) -> impl Iterator<Item = &weights::Tensor> {
    optimizer.parameters.tensors().filter(|tensor| tensor.role.is_adapter())
}

/// The adapters by their names in a checkpoint, where each matrix of a stack has a copy of the `a` that they share.
fn stored_adapters(optimizer: &Optimizer) -> impl Iterator<Item = (String, &weights::Tensor)> {
    let all = Vec::from_iter(adapters(optimizer));
    let mut stored = Vec::new();
    // Each `a` is followed by the `b`s of its stack.
    for stack in all.chunk_by(|_, next| next.role == Role::LoraB) {
        for &b in &stack[1..] {
            stored.extend([(b.name.replace(LORA_B, LORA_A), stack[0]), (b.name.clone(), b)]);
        }
    }
    stored.into_iter()
}

pub fn write_initial_weights(device: &mut dyn Device, spec: ModelSpec, seed: u64) -> Result<(), Error> {
    for tensor in weights::tensors(spec) {
        device.write_at(WEIGHTS, tensor.range.start, &weights::initial_values(&tensor, seed))?;
    }
    Ok(())
}

/// A digest of each part of the replicated state after one step, on its way to the host.
pub struct Digests {
    names: Vec<String>,
    download: Box<dyn Download>,
}

impl Digests {
    pub fn start(device: &mut dyn Device, optimizer: &Optimizer) -> Result<Self, Error> {
        device.run(DIGEST)?;
        Ok(Self { download: device.start_reading(&[DIGESTS])?, names: digest_names(optimizer) })
    }

    pub fn named(mut self) -> Result<Vec<(String, u64)>, Error> {
        let digests = self.download.wait()?.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        Ok(self.names.into_iter().zip(digests).collect())
    }
}

/// The weights and the optimizer's state after one step, on their way to the host.
pub struct Snapshot {
    weights: Box<dyn Download>,
    /// For each of the optimizer's buffers.
    state: Vec<Box<dyn Download>>,
}

/// The weights that a checkpoint holds: under LoRA only the adapters, which lie last.
fn saved_weights(optimizer: &Optimizer) -> Range<usize> {
    adapters(optimizer).next().map_or(0, |first| first.range.start)..optimizer.parameters.parameter_elements()
}

fn start_reading(device: &mut dyn Device, buffer: &str, elements: Range<usize>) -> Result<Box<dyn Download>, Error> {
    let byte = |element: usize| device.plan().locate(buffer).bytes.start + element * size_of::<f32>();
    let bytes = byte(elements.start)..byte(elements.end);
    Ok(device.start_download(std::slice::from_ref(&bytes))?)
}

impl Snapshot {
    pub fn bytes(optimizer: &Optimizer) -> usize {
        let state: usize = optimizer.state().map(|(_, group)| group.length).sum();
        (saved_weights(optimizer).len() + state) * size_of::<f32>()
    }

    /// All ranks must call this together, since sharded state is gathered. Only one that `keeps` it gets a snapshot.
    pub fn start(device: &mut dyn Device, optimizer: &Optimizer, keeps: bool) -> Result<Option<Self>, Error> {
        let mut state = Vec::new();
        for (buffer, group) in optimizer.state() {
            if group.is_sharded() {
                device.run(buffer.gather)?;
            }
            if keeps {
                state.push(start_reading(
                    device,
                    if group.is_sharded() { GRADIENTS } else { buffer.name },
                    0..group.length,
                )?);
            }
        }
        if optimizer.state().any(|(_, group)| group.is_sharded()) {
            device.run(CLEAR_GRADIENTS)?;
        }
        let weights = keeps.then(|| start_reading(device, WEIGHTS, saved_weights(optimizer))).transpose()?;
        Ok(weights.map(|weights| Self { weights, state }))
    }

    /// Publishes it as a checkpoint.
    pub fn save(mut self, job: &Job, progress: Progress) -> Result<PathBuf, Error> {
        let spec = job.spec.model;
        let config = spec.with_quantization(spec.variant.quantization.filter(|_| progress.has_ranges));
        let optimizer = Optimizer::of(&job.spec, 0);
        let format = Format::of(&job.spec.recipe, job.settings.retention());

        let own = weights::tensors(config);
        let saved: Vec<_> = match format.is_lora {
            true => stored_adapters(&optimizer).collect(),
            false => own.iter().map(|tensor| (tensor.name.clone(), tensor)).collect(),
        };
        let floats: &[f32] = bytemuck::cast_slice(self.weights.wait()?);
        let first = saved_weights(&optimizer).start;
        let weights = Tensors::from_iter(saved.into_iter().map(|(name, tensor)| {
            let values = &floats[tensor.range.start - first..tensor.range.end - first];
            (name, Tensor { shape: tensor.dimensions.clone(), values })
        }));

        let mut state = Tensors::new();
        for ((buffer, group), download) in optimizer.state().zip(&mut self.state) {
            let floats: &[f32] = bytemuck::cast_slice(download.wait()?);
            for tensor in &group.tensors {
                let stored = Tensor { shape: tensor.dimensions.clone(), values: &floats[group.range_of(tensor)] };
                state.insert(format!("{}{}", buffer.stored_prefix, tensor.name), stored);
            }
        }
        let contents = Contents {
            config: &ModelConfig { spec: config, notes: job.notes.clone() },
            weights: &weights,
            tokenizer: job.tokenizer.as_deref(),
            optimizer: &state,
            trainer_state: &TrainerState { progress, settings: job.spec.clone(), retention: job.settings.retention() },
            format,
        };
        Ok(Run::new(&job.run_folder).save(progress.step, &contents)?)
    }
}
