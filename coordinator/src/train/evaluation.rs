//! Evaluation beside training: a queue of checkpoints, a thread that scores them, and what the scores decide: the best
//! model, and early stopping.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use lockstep_checkpoint::{Criterion, Model, Ranking, Run, Score, write_translations};
use lockstep_spec::layers::TrainSettings;
use lockstep_spec::setting::{EVAL_DEVICE, STEPS_BETWEEN_EVALS};

use crate::Error;
use crate::evaluate::{EncodedTestSets, Evaluators, TestResult};

/// Checkpoints that may wait besides the one being scored. Each takes disk space until it has been.
const QUEUE_LENGTH: usize = 4;
/// How often an idle evaluator is looked after.
const POLL: Duration = Duration::from_millis(100);

/// What a run's scores so far say.
pub struct History {
    ranking: Ranking,
    /// With whatever data and settings.
    scored: BTreeSet<u64>,
    settings: TrainSettings,
}

impl History {
    /// `scores` are those up to the step that the run goes on from.
    pub fn new(scores: &[Score], settings: &TrainSettings, criterion: Criterion) -> Self {
        let has_competed = scores.iter().any(|score| score.quantized_bits == criterion.quantized_bits);
        let ranking = Ranking::new(criterion, scores);
        if has_competed && ranking.best_first().is_empty() {
            let sets = if settings.best_by_mean { "a test set" } else { "the first test set" };
            tracing::warn!("{sets} or the way it is scored has changed, so the best and patience start afresh");
        }
        Self { ranking, scored: scores.iter().filter_map(|score| score.step).collect(), settings: settings.clone() }
    }

    pub fn has(&self, step: u64) -> bool {
        self.scored.contains(&step)
    }

    /// By the scores before `step`, if it is one at which that is decided.
    pub fn must_stop_early(&self, step: u64) -> bool {
        self.settings.is_evaluated(step)
            && self.settings.patience.is_some_and(|patience| self.ranking.stale_before(step) >= patience)
    }

    /// The checkpoints that are due to be scored, after the latest that was.
    fn unscored(&self, run: &Run) -> Result<Vec<u64>, Error> {
        let mut steps = run.steps()?;
        steps.retain(|step| Some(step) > self.scored.last() && self.settings.is_evaluated(*step));
        Ok(steps)
    }

    fn best(&self) -> Option<u64> {
        self.ranking.best_first().first().copied()
    }
}

/// A step's scores, in the order of the sets.
pub struct Evaluated {
    pub scores: Vec<Score>,
    pub is_best: bool,
}

/// What the thread does with a step's checkpoint.
#[derive(Clone)]
enum Task {
    Score,
    /// It got these scores, which are the best so far.
    CopyAsBest(Vec<Score>),
}

pub struct Evaluation {
    run: Run,
    pub history: History,
    waiting: VecDeque<u64>,
    /// What the thread is busy with.
    current: Option<(u64, Task)>,
    /// The steps that were ever queued in this process.
    seen: BTreeSet<u64>,
    /// `None` ends the thread.
    tasks: Option<Sender<(u64, Task)>>,
    results: Receiver<Result<Vec<Score>, Error>>,
    canceller: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Evaluation {
    pub fn start(
        run: Run,
        history: History,
        sets: EncodedTestSets,
        evaluators: Evaluators<'static>,
    ) -> Result<Self, Error> {
        keep_displaced_best(&run, &history)?;
        if let Some(step) = history.best() {
            restore_best(&run, step, &history)?;
        }
        let (tasks, task_receiver) = mpsc::channel();
        let (result_sender, results) = mpsc::channel();
        let canceller = evaluators.canceller();
        let scorer = CheckpointScorer { run: run.clone(), sets, evaluators };
        let thread = std::thread::Builder::new().name("evaluation".into());
        let thread = thread
            .spawn(move || scorer.serve(&task_receiver, &result_sender))
            .map_err(Error::system("start a thread"))?;
        Ok(Self {
            run,
            history,
            waiting: VecDeque::new(),
            current: None,
            seen: BTreeSet::new(),
            tasks: Some(tasks),
            results,
            canceller,
            thread: Some(thread),
        })
    }

    /// Does nothing for a step that has been scored or queued.
    pub fn queue(&mut self, step: u64) {
        if self.history.has(step) || !self.seen.insert(step) {
            return;
        }
        self.waiting.push_back(step);
        if self.waiting.len() > QUEUE_LENGTH && self.history.settings.patience.is_none() {
            let dropped = self.waiting.pop_front().unwrap_or_default();
            tracing::warn!(
                "evaluation is falling behind, so step {dropped} is dropped from its queue; raise \
                 {STEPS_BETWEEN_EVALS}, or use {EVAL_DEVICE} or a smaller test set"
            );
        }
        self.start_next();
    }

    /// Queues the checkpoints up to `step` that a stop or a kill left without their scores.
    pub fn catch_up(&mut self, step: u64) -> Result<(), Error> {
        for unscored in self.history.unscored(&self.run)? {
            if unscored <= step {
                self.queue(unscored);
            }
        }
        Ok(())
    }

    /// The earliest step that still waits for its scores.
    pub fn pending(&self) -> Option<u64> {
        self.current.as_ref().map(|&(step, _)| step).or(self.waiting.front().copied())
    }

    /// The steps that must not be pruned.
    pub fn needs(&self) -> Vec<u64> {
        let mut steps = self.history.ranking.best_first();
        steps.truncate(self.history.settings.keep_best);
        steps.extend(&self.waiting);
        steps.extend(self.pending());
        steps
    }

    /// Waits at most `time`. A new best is copied before its scores are returned, so the records never promise more
    /// than the disk holds.
    pub fn poll(&mut self, time: Duration) -> Result<Option<Evaluated>, Error> {
        let Ok(result) = self.results.recv_timeout(time) else { return Ok(None) };
        let evaluated = match (result, self.current.take()) {
            (Err(Error::Checkpoint(damage)), Some((step, Task::Score))) if damage.is_bad_input() => {
                tracing::warn!("step {step} is not evaluated: {damage}");
                None
            }
            // The step stays pending, so that its checkpoint is kept for the resume to score.
            (Err(error), unfinished) => {
                self.current = unfinished;
                return Err(error);
            }
            (Ok(scores), Some((step, Task::Score))) => self.rank(step, scores),
            (Ok(scores), _) => Some(Evaluated { scores, is_best: true }),
        };
        self.start_next();
        Ok(evaluated)
    }

    /// `None` for a new best, which has yet to be copied.
    fn rank(&mut self, step: u64, mut scores: Vec<Score>) -> Option<Evaluated> {
        for score in &mut scores {
            score.scheduled = Some(self.history.settings.is_evaluated(step));
        }
        self.history.scored.insert(step);
        self.history.ranking.add(&scores);
        if self.history.best() != Some(step) {
            return Some(Evaluated { scores, is_best: false });
        }
        self.begin(step, Task::CopyAsBest(scores));
        None
    }

    fn start_next(&mut self) {
        if self.current.is_none()
            && let Some(step) = self.waiting.pop_front()
        {
            self.begin(step, Task::Score);
        }
    }

    fn begin(&mut self, step: u64, task: Task) {
        self.current = Some((step, task.clone()));
        if let Some(tasks) = &self.tasks {
            drop(tasks.send((step, task)));
        }
    }
}

impl Drop for Evaluation {
    /// The evaluator's process ends with the thread.
    fn drop(&mut self) {
        self.canceller.store(true, Ordering::Relaxed);
        self.tasks = None;
        if let Some(thread) = self.thread.take() {
            drop(thread.join());
        }
    }
}

/// A model that was the best by other data, settings or metric may have no other copy.
fn keep_displaced_best(run: &Run, history: &History) -> Result<(), Error> {
    if let Ok(best) = Model::open(&run.best_folder())
        && let Some(step) = best.step().filter(|&step| history.has(step) && history.best() != Some(step))
    {
        tracing::info!("the best model until now is kept as {}", run.keep_earlier_best(&best, step)?.display());
    }
    Ok(())
}

/// A kill may have come while `RUN/best` was being replaced, or the run may now go by another metric.
fn restore_best(run: &Run, step: u64, history: &History) -> Result<(), Error> {
    match Model::open(&run.checkpoint_folder(step)) {
        Ok(best) => run.make_best(&best)?,
        Err(_) if Model::open(&run.best_folder()).is_ok_and(|copy| copy.step() == Some(step)) => {}
        // A step that beat it may have been copied just before its scores were lost, and is now scored again.
        Err(_) if !history.unscored(run)?.is_empty() => {}
        Err(_) => tracing::warn!(
            "step {step} has the best score but was pruned, so {} is not the best until a later step beats it",
            run.best_folder().display()
        ),
    }
    Ok(())
}

/// The thread's side.
struct CheckpointScorer {
    run: Run,
    sets: EncodedTestSets,
    evaluators: Evaluators<'static>,
}

impl CheckpointScorer {
    fn serve(mut self, tasks: &Receiver<(u64, Task)>, results: &Sender<Result<Vec<Score>, Error>>) {
        loop {
            let result = match tasks.recv_timeout(POLL) {
                Ok((step, task)) => self.carry_out(step, task),
                Err(RecvTimeoutError::Timeout) => match self.evaluators.poll() {
                    Ok(()) | Err(Error::Interrupted(_)) => continue,
                    Err(error) => Err(error),
                },
                Err(RecvTimeoutError::Disconnected) => return,
            };
            drop(results.send(result));
        }
    }

    fn carry_out(&mut self, step: u64, task: Task) -> Result<Vec<Score>, Error> {
        let model = Model::open(&self.run.checkpoint_folder(step))?;
        if let Task::CopyAsBest(scores) = task {
            self.run.make_best(&model)?;
            return Ok(scores);
        }
        let mut scores = Vec::new();
        for TestResult { score, translations, not_a_number, .. } in
            self.sets.score(&mut self.evaluators, std::slice::from_ref(&model))?
        {
            if let Some(error) = not_a_number {
                tracing::warn!("step {step}: {error}");
            }
            write_translations(&self.run.translations_folder(), &score, &translations)?;
            // A run's metrics are the same on every run, so they hold no speed.
            scores.push(Score { sentences_per_second: None, checksum: None, ..score });
        }
        Ok(scores)
    }
}
