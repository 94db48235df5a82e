//! Search and scoring over token ids on one device. A runner's plan is made once, and its weights can be replaced.

mod scoring;
mod search;

use lockstep_checkpoint::{Model, Tensors};
use lockstep_device::cpu::Cpu;
use lockstep_device::{Device, Download, Fallback};
use lockstep_graph::Plan;
use lockstep_model::STAGE_WEIGHTS;
use lockstep_model::ensemble::member_tensors;
use lockstep_spec::Ensemble;

use crate::weights::{stream_weights, write_weights};
use crate::{Backend, Error, Workload};
pub use scoring::{ScoringRunner, scoring};
pub use search::{SearchRunner, beam_search};

/// A loaded plan for a `Task`, which is a search or scoring. It has no weights until [`Self::load_weights`].
pub struct Runner<Task> {
    device: Box<dyn Device>,
    ensemble: Ensemble,
    task: Task,
}

impl<Task> Runner<Task> {
    pub fn fallbacks(&self) -> &[Fallback] {
        self.device.fallbacks()
    }

    /// Takes a model for each member. It holds no more than one tensor on the host.
    pub fn load_models(&mut self, models: &[Model]) -> Result<(), Error> {
        assert_eq!(models.len(), self.ensemble.members().len(), "each member needs its weights");
        for (index, (model, &spec)) in models.iter().zip(self.ensemble.members()).enumerate() {
            stream_weights(&mut *self.device, member_tensors(&self.ensemble, index), model, spec)?;
        }
        Ok(self.device.run(STAGE_WEIGHTS)?)
    }

    /// For a lone model. `weights` must have passed [`checked_weights`](crate::weights::checked_weights).
    pub fn load_weights(&mut self, weights: &Tensors) -> Result<(), Error> {
        write_weights(&mut *self.device, self.ensemble.first(), weights)?;
        Ok(self.device.run(STAGE_WEIGHTS)?)
    }
}

fn load_plan(backend: &Backend, plan: Plan, workload: Workload) -> Result<Box<dyn Device>, Error> {
    let fits = match backend {
        Backend::Cpu(_) => Cpu::check_memory(plan.arena_bytes),
        Backend::Cuda(gpu) => gpu.check_memory(plan.arena_bytes, 1),
    };
    fits.map_err(|cause| Error::TooLarge { cause, workload })?;
    backend.load(plan, None)
}

/// Starts each batch before it waits for the previous one's results, so that a GPU never runs out of work.
fn one_batch_ahead<Batch: Copy>(
    batches: impl IntoIterator<Item = Batch>,
    mut start: impl FnMut(Batch) -> Result<Box<dyn Download>, Error>,
    mut finish: impl FnMut(Batch, &[u8]),
) -> Result<(), Error> {
    let mut in_flight: Option<(Batch, Box<dyn Download>)> = None;
    for batch in batches {
        let download = start(batch)?;
        if let Some((previous, mut download)) = in_flight.replace((batch, download)) {
            finish(previous, download.wait()?);
        }
    }
    if let Some((last, mut download)) = in_flight {
        finish(last, download.wait()?);
    }
    Ok(())
}
