//! Evaluation workers that share each task. One that dies is replaced, and its sentences are done again.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use lockstep_checkpoint::Model;
use lockstep_protocol::{Answer, Blame, EvaluatorSetup, Order, Report, Task, Timeout};
use lockstep_spec::Processor;

use crate::process_group::{POLL, ProcessGroup};
use crate::{Error, INTERRUPTS};

/// Evaluators may be replaced this often without one of them finishing a shard of a task.
const MAX_REPLACEMENTS: u32 = 3;

/// The indices of some of a task's sentences.
type Shard = Vec<usize>;

pub struct Evaluators<'a> {
    group: Group<'a>,
    slots: Vec<Slot>,
    /// A folder for each member, or none.
    models: Vec<PathBuf>,
    /// The shards of the current task that no evaluator has been given.
    shards: VecDeque<Shard>,
    replacements: u32,
    cancelled: Arc<AtomicBool>,
    heeds_signals: bool,
}

enum Group<'a> {
    Own(Box<ProcessGroup>),
    /// Only the launcher can start its ranks again.
    Launched(&'a mut ProcessGroup),
}

/// One evaluator, and then each that replaces it.
struct Slot {
    setup: EvaluatorSetup,
    /// The evaluator's number in the group. Modulo the count of slots, it is the slot's index.
    member: usize,
    /// A shard for each order that has no answer yet, oldest first. Only a task's is not empty.
    pending: VecDeque<Shard>,
}

impl<'a> Evaluators<'a> {
    /// Starts one for each setup: the `launched` ranks, or else processes of our own. All have their memory on return.
    pub fn start(
        setups: Vec<EvaluatorSetup>,
        launched: Option<&'a mut ProcessGroup>,
        timeout: Timeout,
    ) -> Result<Self, Error> {
        let group = match launched {
            Some(group) => Group::Launched(group),
            None => Group::Own(Box::new(ProcessGroup::new(timeout)?)),
        };
        Self::start_in(group, setups, true)
    }

    /// For a server, which finishes its requests after a signal that reached its workers too.
    pub fn start_ignoring_signals(setups: Vec<EvaluatorSetup>, timeout: Timeout) -> Result<Self, Error> {
        Self::start_in(Group::Own(Box::new(ProcessGroup::new(timeout)?)), setups, false)
    }

    fn start_in(group: Group<'a>, setups: Vec<EvaluatorSetup>, heeds_signals: bool) -> Result<Self, Error> {
        let slots =
            setups.into_iter().enumerate().map(|(member, setup)| Slot { setup, member, pending: VecDeque::new() });
        let mut evaluators = Self {
            group,
            slots: slots.collect(),
            models: Vec::new(),
            shards: VecDeque::new(),
            replacements: 0,
            cancelled: Arc::default(),
            heeds_signals,
        };
        for slot in 0..evaluators.slots.len() {
            evaluators.fill(slot)?;
        }
        evaluators.load_as_agreed()?;
        Ok(evaluators)
    }

    /// Setting this flag makes the call in progress, and any later one, give up.
    pub fn canceller(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.cancelled)
    }

    /// After an error, another model can still be loaded.
    pub fn load(&mut self, models: &[Model]) -> Result<(), Error> {
        self.models = models.iter().map(|model| model.folder().into()).collect();
        for slot in 0..self.slots.len() {
            self.send(slot, &Order::Load(self.models.clone()), Shard::new());
        }
        self.load_as_agreed().inspect_err(|_| self.models.clear())
    }

    /// The sentences are batched alike however many evaluators there are, so the answers are the same too.
    pub fn answer(&mut self, task: &Task) -> Result<Vec<Answer>, Error> {
        self.answer_in_blocks(task, &[task.sizes().len()])
    }

    /// See [`Task::shards`].
    pub fn answer_in_blocks(&mut self, task: &Task, blocks: &[usize]) -> Result<Vec<Answer>, Error> {
        self.shards = task.shards(blocks, self.slots[0].setup.batch_size(), Some(self.slots.len())).into();
        let mut answers = self.await_answers(Some(task))?;
        answers.sort_by_key(|&(index, _)| index);
        Ok(answers.into_iter().map(|(_, answer)| answer).collect())
    }

    /// Waits a moment between models. It replaces an evaluator that has died, and fails on a request to stop.
    pub fn poll(&mut self) -> Result<(), Error> {
        // The model may have been pruned by now, so a replacement must not ask for it.
        self.models.clear();
        self.wait_a_moment()
    }

    /// As [`Self::poll`], while the model is still needed.
    pub fn wait_a_moment(&mut self) -> Result<(), Error> {
        self.receive(POLL).map(drop)
    }

    /// As [`Self::wait_a_moment`], without the wait.
    pub fn supervise(&mut self) -> Result<(), Error> {
        self.receive(Duration::ZERO).map(drop)
    }

    /// Waits for the plans to load. A fallback of any evaluator becomes that of all, so that they round alike.
    fn load_as_agreed(&mut self) -> Result<(), Error> {
        loop {
            self.await_answers(None)?;
            let processors = self.slots.iter().map(|slot| &slot.setup.processor);
            let agreed = processors.fold(self.slots[0].setup.processor.clone(), Processor::limited_to);
            if self.slots.iter().all(|slot| slot.setup.processor == agreed) {
                return Ok(());
            }
            for slot in 0..self.slots.len() {
                if self.slots[slot].setup.processor != agreed {
                    self.slots[slot].setup.processor = agreed.clone();
                    self.set_up(slot);
                }
            }
        }
    }

    /// Hands out the shards of `task`, and waits until no order is pending. The first failure is returned only then, so
    /// that no answer is left over for the next task.
    fn await_answers(&mut self, task: Option<&Task>) -> Result<Vec<(usize, Answer)>, Error> {
        let mut answers = Vec::new();
        let mut failure = None;
        loop {
            if let (Some(task), None) = (task, &failure) {
                self.hand_out(task);
            }
            if self.slots.iter().all(|slot| slot.pending.is_empty()) {
                self.shards.clear();
                return failure.map_or(Ok(answers), Err);
            }
            match self.receive(POLL) {
                Ok(received) => answers.extend(received),
                Err(error @ Error::Failed { .. }) => _ = failure.get_or_insert(error),
                Err(error) => return Err(error),
            }
        }
    }

    fn hand_out(&mut self, task: &Task) {
        for slot in 0..self.slots.len() {
            if self.slots[slot].pending.is_empty()
                && let Some(shard) = self.shards.pop_front()
            {
                self.send(slot, &Order::Do(task.part(&shard)), shard);
            }
        }
    }

    /// Handles one report, if one comes within `wait`. Returns its answers, each with the index of its sentence.
    fn receive(&mut self, wait: Duration) -> Result<Vec<(usize, Answer)>, Error> {
        if self.heeds_signals && INTERRUPTS.asked() || self.cancelled.load(Ordering::Relaxed) {
            return Err(Error::Interrupted("the evaluation was stopped".into()));
        }
        match self.group().next_within(wait) {
            Ok(Some((member, Report::Done(answers)))) => {
                let shard = self.take_pending(member);
                if !shard.is_empty() {
                    self.replacements = 0;
                }
                return Ok(shard.into_iter().zip(answers).collect());
            }
            Ok(Some((member, Report::Loaded(processor)))) => {
                let slot = member % self.slots.len();
                self.slots[slot].setup.processor = processor;
            }
            Ok(Some((member, Report::Failed { message, blame }))) => {
                let who = self.group().name(member);
                self.recover(member, Error::Failed { who, message, blame })?;
            }
            Ok(_) => {}
            Err(Error::Lost { failure, .. }) if self.heeds_signals && failure.is_request_to_stop() => {
                _ = INTERRUPTS.ask(false)
            }
            Err(error @ Error::Lost { member, .. }) => self.recover(member, error)?,
            Err(error) => return Err(error),
        }
        Ok(Vec::new())
    }

    /// Replaces the evaluator that failed, if another may do better.
    fn recover(&mut self, member: usize, error: Error) -> Result<(), Error> {
        let is_transient = matches!(error, Error::Lost { .. } | Error::Failed { blame: Blame::Device, .. });
        if !is_transient || matches!(self.group, Group::Launched(_)) || self.replacements == MAX_REPLACEMENTS {
            self.take_pending(member);
            return Err(error);
        }
        tracing::warn!("{error}; starting another");
        self.group().kill(member);
        self.replacements += 1;
        let count = self.slots.len();
        let slot = &mut self.slots[member % count];
        self.shards.extend(slot.pending.drain(..).filter(|shard| !shard.is_empty()));
        slot.member += count;
        self.fill(member % count)
    }

    /// The shard of the oldest order that `member` had yet to answer.
    fn take_pending(&mut self, member: usize) -> Shard {
        let slot = self.slots.iter_mut().find(|slot| slot.member == member);
        slot.and_then(|slot| slot.pending.pop_front()).unwrap_or_default()
    }

    fn fill(&mut self, slot: usize) -> Result<(), Error> {
        if let Group::Own(group) = &mut self.group {
            let name = if self.slots.len() == 1 { "the evaluator".into() } else { format!("evaluator {slot}") };
            group.start(self.slots[slot].member, name)?;
        }
        self.set_up(slot);
        Ok(())
    }

    fn set_up(&mut self, slot: usize) {
        self.send(slot, &Order::Evaluate(Box::new(self.slots[slot].setup.clone())), Shard::new());
        if !self.models.is_empty() {
            self.send(slot, &Order::Load(self.models.clone()), Shard::new());
        }
    }

    fn send(&mut self, slot: usize, order: &Order, shard: Shard) {
        let member = self.slots[slot].member;
        self.group().send(order, |to| to == member);
        self.slots[slot].pending.push_back(shard);
    }

    fn group(&mut self) -> &mut ProcessGroup {
        match &mut self.group {
            Group::Own(group) => group,
            Group::Launched(group) => group,
        }
    }
}
