//! The lines that say what is about to be trained, and on what.

use std::collections::BTreeSet;

use lockstep_coordinator::counted;
use lockstep_device::cpu::BAND;
use lockstep_model::weights::{self, Tensor};
use lockstep_protocol::Job;
use lockstep_spec::{Length, Processor, Quantization, RunSpec};

/// Each worker plans for `arena_bytes`.
pub fn show(job: &Job, arena_bytes: usize) {
    show_model(&job.spec);
    if let Some(Quantization { bits, .. }) = job.spec.model.variant.quantization {
        show_quantization(job, bits);
    }
    show_workers(job, arena_bytes);
}

fn show_model(RunSpec { model, recipe, .. }: &RunSpec) {
    let layout = weights::training_layout(*model, recipe);
    let millions = |counts: &dyn Fn(&Tensor) -> bool| {
        layout.tensors().filter(|tensor| counts(tensor)).map(|tensor| tensor.range.len() as f64).sum::<f64>() / 1e6
    };
    let trained = millions(&|tensor| weights::is_trained(tensor, recipe));
    let trained = match recipe.lora_rank {
        Some(rank) => format!(", with {trained:.2}M more trained in adapters of rank {rank}"),
        None if recipe.freeze.is_empty() => String::new(),
        None => format!(", {trained:.2}M of them trained"),
    };
    tracing::info!(
        "model: {}+{} layers of width {}, vocabulary {}, {:.2}M parameters{trained}",
        model.encoder_layers,
        model.decoder_layers,
        model.hidden_size,
        model.vocab_size,
        millions(&|tensor| !tensor.role.is_statistic() && !tensor.role.is_adapter()),
    );
}

fn show_quantization(job: &Job, bits: u32) {
    let step = job.progress.step;
    let first_observed =
        if job.progress.has_ranges { 0 } else { u64::from(job.spec.recipe.range_tracking.start).max(step + 1) };
    tracing::info!("rounding to {bits} bits from step {}", first_observed.max(step) + 1);
    if matches!(job.settings.length(), Length::Steps(last) if first_observed > last) {
        tracing::warn!("the run ends before --quantize-start, so it makes a float model");
    }
}

fn show_workers(job: &Job, arena_bytes: usize) {
    let RunSpec { recipe, hardware, .. } = &job.spec;
    let mut workers = counted(hardware.workers, "worker");
    if let hosts @ 2.. = BTreeSet::from_iter(job.places.iter().map(|place| &place.host.identity)).len() {
        workers += &format!(" on {hosts} hosts");
    }
    let each = match hardware.processor {
        Processor::Cpu { .. } => counted(job.places[0].threads, "thread"),
        Processor::Cuda(_) => format!("micro-batches of {} tokens", hardware.micro_batch_size),
    };
    let mebibytes = arena_bytes.div_ceil(1 << 20);
    tracing::info!(
        "training in {} on {}: {workers} with {each} and {mebibytes} MiB each",
        recipe.precision,
        hardware.processor
    );

    let threads = job.places[0].threads;
    let at_once = hardware.micro_batch_size;
    if matches!(hardware.processor, Processor::Cpu { .. })
        && at_once < BAND * threads
        && at_once < recipe.batch_size / hardware.workers
        && threads > 1
    {
        tracing::warn!(
            "micro-batches of {at_once} tokens leave some of the {threads} threads idle; raise --micro-batch-size to {}",
            BAND * threads
        );
    }

    // Below the efficient share, much of a step goes on the update and the all-reduce, whose cost is fixed.
    let efficient_share = if matches!(hardware.processor, Processor::Cpu { .. }) { 512 } else { 2048 };
    let share = recipe.batch_size / hardware.workers;
    if share < efficient_share {
        tracing::warn!(
            "each worker's share of the batch is {share} tokens, too small to be efficient; raise --batch-size to {}{}",
            efficient_share * hardware.workers,
            if hardware.workers > 1 { " or use fewer --workers" } else { "" },
        );
    }
}
