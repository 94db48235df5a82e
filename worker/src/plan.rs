//! The training plan on a worker's device.

use lockstep_device::Device;
use lockstep_device::cuda::Peers;
use lockstep_engine::{Backend, Error, Workload};
use lockstep_graph::Plan;
use lockstep_model::optimizer::Optimizer;
use lockstep_model::training::{self, Capacity};
use lockstep_spec::{Place, RunSpec};

use crate::state::Snapshot;

const SMALLEST_PAGE_BYTES: usize = 4096;

pub fn load(spec: &RunSpec, rank: usize, place: &Place, peers: Option<Peers>) -> Result<Box<dyn Device>, Error> {
    let mut backend = Backend::new(&spec.hardware.processor, place)?;
    if let Backend::Cuda(cuda) = &mut backend {
        let share = spec.recipe.batch_size.div_ceil(spec.hardware.workers);
        // Of several shares, the fullest is about 1% over, and all ranks go by that one.
        let fullest = if spec.hardware.workers > 1 { share + share / 100 } else { share };
        let micro_batches = fullest.div_ceil(spec.hardware.micro_batch_size);
        cuda.usual_rows = Some(share.div_ceil(micro_batches));
    }
    let mut device = backend.load(plan(spec, rank, &backend)?, peers).map_err(|error| match error {
        Error::Device(cause @ lockstep_device::Error::OutOfMemory { .. }) => {
            Error::TooLarge { cause, workload: Workload::Training }
        }
        other => other,
    })?;
    // The system gives a CPU's arena its pages only as they are written, and a lack of them should show now.
    if let Backend::Cpu(_) = backend {
        for offset in (0..device.plan().arena_bytes).step_by(SMALLEST_PAGE_BYTES) {
            device.upload(offset, &[0])?;
        }
    }
    Ok(device)
}

/// Refuses a run whose workers would not fit in memory. Returns the bytes that each one plans for.
pub fn check_training_fits(spec: &RunSpec, places: &[Place], workload: Workload) -> Result<usize, Error> {
    let backend = Backend::new(&spec.hardware.processor, &places[0])?;
    let plan = plan(spec, 0, &backend)?;
    backend.check_room(plan.arena_bytes, places, Snapshot::bytes(&Optimizer::of(spec, 0)), workload)?;
    Ok(plan.arena_bytes)
}

fn plan(spec: &RunSpec, rank: usize, backend: &Backend) -> Result<Plan, Error> {
    Ok(training::plan(spec.model, &spec.recipe, Capacity::of(spec, rank), backend.target())?)
}
