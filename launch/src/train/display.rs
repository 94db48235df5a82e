//! What the user sees of a run.

use std::path::Path;
use std::time::Instant;

use lockstep_checkpoint::{Score, Timing, TrainEvent};
use lockstep_coordinator::train::{Finding, Observer};
use lockstep_protocol::Job;
use lockstep_spec::{Length, OpTime, Processor, Progress};

use super::{advice, announcement, profile, recap};
use crate::eval::summary;
use crate::output::Output;
use crate::terminal::{Meter, duration};

pub struct Display {
    job: Job,
    meter: Meter,
    started: Instant,
    /// The end of the first step, from which speeds are measured so that they leave out the start-up.
    first: Option<(Instant, Progress)>,
    latest: Progress,
    loss_is_finite: bool,
    has_shown_signature: bool,
}

impl Display {
    /// The share of the run that is done at `progress`.
    fn fraction(&self, progress: &Progress) -> f64 {
        match self.job.settings.length() {
            Length::Steps(steps) => progress.step as f64 / steps as f64,
            Length::Epochs(epochs) => progress.epochs(&self.job.spec.corpus) / epochs as f64,
        }
    }

    fn position(&self) -> String {
        let step = self.latest.step;
        match self.job.settings.length() {
            Length::Steps(steps) => format!("step {step}/{steps}"),
            Length::Epochs(epochs) => {
                format!("step {step}  epoch {:.2}/{epochs}", self.latest.epochs(&self.job.spec.corpus))
            }
        }
    }

    /// Target tokens a second, and the time left.
    fn pace(&self) -> Option<(f64, String)> {
        let (since, first) = self.first.filter(|(_, first)| first.step < self.latest.step)?;
        let seconds = since.elapsed().as_secs_f64();
        let done = self.fraction(&self.latest);
        let left = seconds * (1.0 - done) / (done - self.fraction(&first));
        Some(((self.latest.target_tokens - first.target_tokens) as f64 / seconds, format!("  {} left", duration(left))))
    }
}

impl Observer for Display {
    /// The run keeps them too, so it can go on without standard output.
    fn chose(config: &str) {
        drop(Output::standard().lines(config.lines()));
    }

    fn start(job: &Job, arena_bytes: usize) -> Self {
        announcement::show(job, arena_bytes);
        Self {
            job: job.clone(),
            meter: Meter::bar(),
            started: Instant::now(),
            first: None,
            latest: job.progress,
            loss_is_finite: true,
            has_shown_signature: false,
        }
    }

    fn stepped(&mut self, progress: &Progress, loss: Option<f32>) {
        self.latest = *progress;
        self.loss_is_finite = loss.is_some();
        self.first.get_or_insert((Instant::now(), *progress));
        let pace = self.pace().map(|(speed, left)| format!("  {speed:.0} tokens/s{left}")).unwrap_or_default();
        let status = format!("{}  loss {:.3}{pace}", self.position(), loss.unwrap_or(f32::NAN));
        self.meter.show(self.fraction(progress), status);
    }

    fn logged(&mut self, event: &TrainEvent) {
        let mut line = format!(
            "{}  loss {:.3}  accuracy {:.1}%  gradient norm {:.2}  rate {:.2e}",
            self.position(),
            event.loss.unwrap_or(f64::NAN),
            100.0 * event.accuracy.unwrap_or(f64::NAN),
            event.gradient_norm.unwrap_or(f32::INFINITY),
            event.learning_rate,
        );
        if event.loss_scale != 1.0 {
            line += &format!("  scale {}", event.loss_scale);
        }
        if event.skipped_steps > 0 {
            line += &format!("  skipped {}", event.skipped_steps);
        }
        let left = self.pace().map(|(_, left)| left).unwrap_or_default();
        self.meter.log(format_args!("{line}  {:.0} tokens/s{left}", event.target_tokens_per_second));
    }

    fn profiled(&mut self, times: Vec<OpTime>) {
        profile::show(&self.job, &mut self.meter, times);
    }

    fn saved(&mut self, folder: &Path) {
        self.meter.log(format_args!("saved {}", folder.display()));
    }

    fn evaluated(&mut self, scores: &[Score], is_best: bool) {
        for (index, score) in scores.iter().enumerate() {
            let mark = if is_best && index == 0 { "  best so far" } else { "" };
            self.meter.log(format_args!("step {}  {}{mark}", score.step.unwrap_or_default(), summary(score)));
        }
        if !self.has_shown_signature {
            self.has_shown_signature = true;
            self.meter.log(format_args!("BLEU is {}", scores[0].signature));
        }
    }

    fn found_overhead(&mut self, finding: &Finding) {
        let on_gpus = matches!(self.job.spec.hardware.processor, Processor::Cuda(_));
        tracing::warn!("{}", advice::warning(finding, &self.job.settings, on_gpus));
    }

    fn timed(&mut self, totals: &[Timing]) {
        const MOST_SHOWN: usize = 8;
        if totals.len() == 1 {
            return;
        }
        // Of many ranks, the slowest are the ones of interest.
        let mut ranks = Vec::from_iter(totals.iter().enumerate());
        ranks.sort_by(|(_, a), (_, b)| b.computing_seconds.total_cmp(&a.computing_seconds));
        ranks.truncate(MOST_SHOWN);
        ranks.sort_by_key(|&(rank, _)| rank);
        for (rank, Timing { computing_seconds, waiting_seconds }) in ranks {
            let line =
                format_args!("rank {rank} computed for {computing_seconds:.1}s and waited for {waiting_seconds:.1}s");
            self.meter.log(line);
        }
    }

    fn finished(self) {
        let Self { job, meter, started, latest, loss_is_finite, .. } = self;
        drop(meter);
        let steps = latest.step - job.progress.step;
        if steps == 0 {
            return;
        }
        if latest.updates == job.progress.updates {
            tracing::warn!("every step overflowed and was skipped, so the weights have not changed; see --loss-scale");
        } else if !loss_is_finite {
            tracing::warn!(
                "the last step's loss is not finite, so the model has probably diverged; lower the learning rate"
            );
        }
        tracing::info!("trained {steps} steps in {}", duration(started.elapsed().as_secs_f64()));
        recap::show(&job.run_folder, job.settings.retention());
    }
}
