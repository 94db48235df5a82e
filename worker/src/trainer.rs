//! One replica of the model, and its share of each training step.
//!
//! This is data parallelism as in PyTorch's DDP: every rank holds the whole model, takes a share of the batch, and
//! applies the same all-reduced gradient.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::pod_read_unaligned;
use lockstep_device::{Device, Download};
use lockstep_engine::backend::{write_feed, write_position_encodings};
use lockstep_engine::profile::time_ops;
use lockstep_graph::ops::UpdateState;
use lockstep_model::optimizer::Optimizer;
use lockstep_model::training::{
    self, ACCUMULATE, ACCUMULATE_AND_REDUCE, MicroBatch, TOKEN_COUNTS, TOTALS, Totals, UPDATE, UPDATE_STATE, WAITED,
};
use lockstep_model::{Feed, STAGE_WEIGHTS};
use lockstep_protocol::{Activity, Job};
use lockstep_spec::{Hardware, Norm, OpTime, Processor, Progress, Recipe};
use lockstep_text::{Batch, Corpus, Cursor, Pair};

use crate::link::Reporter;
use crate::state::{self, Digests, Snapshot};
use crate::{Error, overflow};

/// What the host reads of each step.
const RESULTS: [&str; 3] = [TOTALS, UPDATE_STATE, WAITED];

/// What a rank asks of the others. Requests are summed with the gradients, so all ranks learn of them at one step.
#[derive(Clone, Copy, Default)]
pub struct Requests {
    pub stop: bool,
    pub save: bool,
}

/// A step that the device may still be working on.
pub struct Launched {
    /// After this step. The fields that the device decides, such as the loss scale, are not known yet.
    pub progress: Progress,
    target_tokens: usize,
    /// The values of [`RESULTS`].
    results: Box<dyn Download>,
    profile: Vec<OpTime>,
}

/// What a step did. Every rank sees the same, but for the times.
pub struct Step {
    pub progress: Progress,
    pub target_tokens: usize,
    pub totals: Totals,
    pub update: UpdateState,
    /// What any rank asked for.
    pub requests: Requests,
    pub all_reduce_seconds: f32,
    /// Empty unless this step was profiled.
    pub profile: Vec<OpTime>,
}

impl Step {
    /// Per target token, unless the forward pass overflowed.
    pub fn loss(&self) -> Option<f32> {
        let loss = self.totals.scores.loss / self.target_tokens as f32;
        loss.is_finite().then_some(loss)
    }
}

pub struct Trainer {
    job: Arc<Job>,
    rank: usize,
    device: Box<dyn Device>,
    optimizer: Optimizer,
    corpus: Arc<Corpus>,
    pair_cost: training::PairCost,
    reporter: Reporter,
    /// Of the latest step launched, as in [`Launched`].
    progress: Progress,
    /// The op times of the step being launched, if it is profiled.
    profile: Option<Vec<OpTime>>,
}

impl Trainer {
    /// `device` has the job's plan. All ranks must call this together, since rank 0 broadcasts its state.
    pub fn new(job: Arc<Job>, rank: usize, mut device: Box<dyn Device>, reporter: Reporter) -> Result<Self, Error> {
        write_position_encodings(&mut *device, job.spec.model, job.spec.corpus.longest)?;
        write_feed(&mut *device, &training::first_feed(job.spec.model, rank))?;
        let optimizer = Optimizer::of(&job.spec, rank);
        state::restore(&mut *device, &job, &optimizer, rank)?;
        device.run(STAGE_WEIGHTS)?;
        let corpus = Arc::new(Corpus::open(&job.corpus_file)?);
        let pair_cost = training::PairCost::of(job.spec.model);
        Ok(Self { rank, device, optimizer, corpus, pair_cost, reporter, progress: job.progress, profile: None, job })
    }

    /// Puts the next step on the device, without waiting for it.
    pub fn launch_step(&mut self, requests: Requests) -> Result<Launched, Error> {
        // Batch: every rank computes the whole of it, and takes its own share in micro-batches.
        let corpus = Arc::clone(&self.corpus);
        corpus.check_unchanged(&self.job.corpus_checksum)?;
        let batch = self.next_batch(&corpus);
        let shares = self.divide(&batch);
        let (last, earlier) = shares[self.rank].split_last().expect("a share has a micro-batch, if only an empty one");
        self.begin_step(&batch, &shares, requests)?;

        // Backward: gradient accumulation over the micro-batches, in fp32.
        for micro_batch in earlier {
            self.run(ACCUMULATE, &self.feed(&batch, micro_batch))?;
        }

        // Reduce: the last backward pass starts each bucket's all-reduce as soon as its gradients are final.
        self.run(ACCUMULATE_AND_REDUCE, &self.feed(&batch, last))?;

        // Update: the device tests the summed gradient for overflow, so all ranks apply it or skip it together.
        self.run(UPDATE, &Feed::default())?;

        // Report: the results start for the host, where `finish_step` waits for them.
        Ok(Launched {
            progress: self.progress,
            target_tokens: batch.target_tokens(),
            results: self.device.start_reading(&RESULTS)?,
            profile: self.profile.take().unwrap_or_default(),
        })
    }

    /// Waits for a step's results.
    pub fn finish_step(&mut self, mut launched: Launched) -> Result<Step, Error> {
        // The corpus may have changed while the step read it, and then the step must not be saved.
        self.corpus.check_unchanged(&self.job.corpus_checksum)?;
        let (totals, rest) = launched.results.wait()?.split_at(size_of::<Totals>());
        let (update, waited) = rest.split_at(size_of::<UpdateState>());
        let totals: Totals = pod_read_unaligned(totals);
        let update: UpdateState = pod_read_unaligned(update);
        let progress = state::with_update_state(launched.progress, &update);
        overflow::check(&mut *self.device, &self.job.spec.recipe, &self.optimizer, progress)?;
        Ok(Step {
            progress,
            target_tokens: launched.target_tokens,
            totals,
            update,
            requests: Requests { stop: totals.stop_requests > 0.0, save: totals.save_requests > 0.0 },
            all_reduce_seconds: pod_read_unaligned(waited),
            profile: launched.profile,
        })
    }

    /// How many steps the host runs ahead of the results that it has read: one on a GPU, and none on the CPU.
    pub fn steps_ahead(&self) -> usize {
        usize::from(self.device.is_asynchronous())
    }

    /// Of the state after the latest step launched. All ranks take part, and rank 0 gets it.
    pub fn snapshot(&mut self) -> Result<Option<Snapshot>, Error> {
        Snapshot::start(&mut *self.device, &self.optimizer, self.rank == 0)
    }

    /// Of the state after the latest step launched.
    pub fn digests(&mut self) -> Result<Digests, Error> {
        Digests::start(&mut *self.device, &self.optimizer)
    }

    /// Pinning host memory stalls a GPU and can fail, so it must not wait for the first replica check or checkpoint.
    /// The device keeps the pinned memory of a download that has been dropped.
    pub fn pin_downloads(&mut self) -> Result<(), Error> {
        let mut downloads = Vec::new();
        // This many steps are in flight at once, and each may have its digests read.
        for _ in 0..=self.steps_ahead() {
            downloads.push(self.device.start_reading(&RESULTS)?);
            downloads.push(self.device.start_reading(&[training::DIGESTS])?);
        }
        self.snapshot().map(drop)
    }

    /// Moves `self.progress` on to the end of the batch that it returns.
    fn next_batch<'a>(&mut self, corpus: &'a Corpus) -> Batch<'a> {
        let Recipe { seed, batch_size, .. } = self.job.spec.recipe;
        let progress = &mut self.progress;
        let batch = corpus.batch(seed, batch_size, Cursor { epoch: progress.epoch, position: progress.position });
        progress.step += 1;
        progress.epoch = batch.next.epoch;
        progress.position = batch.next.position;
        progress.target_tokens += batch.target_tokens() as u64;
        batch
    }

    /// For each rank its micro-batches, as ranges of the batch's pairs.
    fn divide(&self, batch: &Batch<'_>) -> Vec<Vec<Range<usize>>> {
        let Hardware { workers, micro_batch_size, .. } = self.job.spec.hardware;
        let model = self.job.spec.model;
        let cost = |pair: &Pair| self.pair_cost.multiply_adds(pair.source.len(), pair.target.len());
        if model.variant.norm == Norm::Batch {
            // Batch norm has collectives in each micro-batch, so all ranks need the same number of them.
            return batch.divide_alike(workers, micro_batch_size);
        }
        let mut shares = batch.divide(workers, micro_batch_size, cost);
        // Every pass on a GPU covers the largest micro-batch of any rank, so one rank's halves would cost two wholes.
        if !matches!(self.job.spec.hardware.processor, Processor::Cpu { .. }) {
            batch.cut_alike(&mut shares, micro_batch_size);
        }
        shares
    }

    fn begin_step(&mut self, batch: &Batch<'_>, shares: &[Vec<Range<usize>>], requests: Requests) -> Result<(), Error> {
        let settings = &self.job.settings;
        if settings.profile && settings.length().is_reached(&self.progress) {
            self.profile = Some(Vec::new());
        }
        // Ranks must replay matching CUDA graphs, so each goes by the largest micro-batch of any rank.
        for (side, count) in TOKEN_COUNTS.into_iter().enumerate() {
            let tokens =
                |range: &Range<usize>| batch.pairs[range.clone()].iter().map(|pair| sides(pair)[side].len()).sum();
            self.device.bound_rows(count, shares.iter().flatten().map(tokens).max().unwrap_or(0));
        }
        let totals =
            Totals { stop_requests: requests.stop.into(), save_requests: requests.save.into(), ..Totals::default() };
        self.device.write(TOTALS, &[totals])?;
        Ok(self.device.write(WAITED, &[0f32])?)
    }

    fn feed(&self, batch: &Batch<'_>, micro_batch: &Range<usize>) -> Feed {
        let micro_batch = MicroBatch {
            pairs: batch.pairs[micro_batch.clone()].iter().map(sides).collect(),
            first_place: micro_batch.start,
            batch_target_tokens: batch.target_tokens(),
            seed: self.job.spec.recipe.seed,
            step: self.progress.step,
        };
        micro_batch.feed(self.job.spec.model)
    }

    fn run(&mut self, program: &str, feed: &Feed) -> Result<(), Error> {
        // The coordinator takes a long silence between these for a stuck worker.
        self.reporter.now(Activity::Stepping);
        write_feed(&mut *self.device, feed)?;
        match &mut self.profile {
            Some(times) => times.extend(time_ops(&mut *self.device, program, feed, self.rank)?),
            None => self.device.run(program)?,
        }
        Ok(())
    }
}

fn sides<'a>(pair: &Pair<'a>) -> [&'a [u32]; 2] {
    [pair.source, pair.target]
}
