//! The connections to a set of workers: pipes to those that we start, and sockets to those that a launcher started.
//!
//! A thread of its own serves the connections and sends the heartbeats, so whoever holds the group is free to block.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use lockstep_checkpoint::json_line;
use lockstep_protocol::{Order, Report, Timeout};
use lockstep_worker::{Link, Worker};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::runtime::Runtime;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::MissedTickBehavior;

use crate::error::WorkerFailure;
use crate::watchdog::Watchdog;
use crate::{Error, INTERRUPTS};

/// The hidden subcommand with which our own binary must call [`serve_worker`]. Its arguments are the rank, the timeout
/// in seconds and the worker's name.
pub const WORKER_COMMAND: &str = "worker";

const MAX_REPORT_BYTES: u64 = 256 << 20;
/// The longest that [`ProcessGroup::next`] waits, so that its caller can look at the clock and at signals.
pub const POLL: Duration = Duration::from_millis(20);
/// How long a process has to exit, or to answer an order to leave.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Works for the coordinator that started this process, and returns the status to exit with.
pub fn serve_worker(rank: usize, timeout: Timeout) -> Result<u8, Error> {
    let link = Link::to_parent(timeout).map_err(Error::system("start a worker"))?;
    Ok(Worker { link, rank, mpi: None, gpu_checks: None }.serve())
}

/// Our own binary, even if a new build has taken its place since we started.
pub fn own_binary() -> io::Result<PathBuf> {
    let path = std::env::current_exe()?;
    Ok(if path.exists() { path } else { "/proc/self/exe".into() })
}

/// Members are numbered; in training the number is the rank. Dropping the group kills those that it started.
pub struct ProcessGroup {
    members: BTreeMap<usize, Member>,
    shared: Arc<Mutex<Shared>>,
    events: Receiver<(usize, Event)>,
    pub timeout: Timeout,
    pub runtime: Runtime,
}

struct Member {
    /// What messages call the member.
    name: String,
    child: Option<Child>,
    /// Nothing more is expected of the member.
    is_gone: bool,
}

/// What the group's holder shares with the tasks that serve the connections.
struct Shared {
    /// Each stays open until its worker has ended, since a worker takes the end of its orders for our death.
    orders: BTreeMap<usize, UnboundedSender<Arc<[u8]>>>,
    watchdog: Watchdog,
    events: Sender<(usize, Event)>,
}

enum Event {
    Report(Report),
    Lost(WorkerFailure),
}

impl ProcessGroup {
    pub fn new(timeout: Timeout) -> Result<Self, Error> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.map_err(Error::system("start the workers"))?;
        let (sender, events) = mpsc::channel();
        let shared = Shared { orders: BTreeMap::new(), watchdog: Watchdog::new(timeout), events: sender };
        let shared = Arc::new(Mutex::new(shared));
        runtime.spawn(send_heartbeats(Arc::clone(&shared), timeout));
        Ok(Self { members: BTreeMap::new(), shared, events, timeout, runtime })
    }

    /// Starts a worker process.
    pub fn start(&mut self, member: usize, name: String) -> Result<(), Error> {
        let spawn = async {
            let mut command = Command::new(own_binary()?);
            command.args([WORKER_COMMAND, &member.to_string(), &self.timeout.seconds.to_string(), &name]);
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()
        };
        let mut child = self.runtime.block_on(spawn).map_err(Error::system("start the workers"))?;
        let reports = child.stdout.take().expect("it is piped");
        let orders = child.stdin.take().expect("it is piped");
        self.add(member, name, Some(child), reports, orders);
        Ok(())
    }

    pub fn add(
        &mut self,
        member: usize,
        name: String,
        child: Option<Child>,
        reports: impl AsyncRead + Send + Unpin + 'static,
        mut orders: impl AsyncWrite + Send + Unpin + 'static,
    ) {
        let (queue, mut queued) = unbounded_channel::<Arc<[u8]>>();
        let mut shared = locked(&self.shared);
        shared.orders.insert(member, queue);
        shared.watchdog.watch(member);
        self.runtime.spawn(read_reports(member, name.clone(), reports, Arc::clone(&self.shared)));
        self.runtime.spawn(async move {
            while let Some(line) = queued.recv().await
                && orders.write_all(&line).await.is_ok()
            {}
        });
        self.members.insert(member, Member { name, child, is_gone: false });
    }

    /// Ends a worker that we started, and ignores whatever else it has reported.
    pub fn kill(&mut self, member: usize) {
        let mut shared = locked(&self.shared);
        shared.watchdog.forget(member);
        let orders = shared.orders.remove(&member);
        drop(shared);
        if let Some(Member { child: Some(child), is_gone, .. }) = self.members.get_mut(&member) {
            *is_gone = true;
            self.runtime.block_on(async { drop(tokio::time::timeout(5 * EXIT_TIMEOUT, child.kill()).await) });
        }
        drop(orders);
    }

    pub fn has(&self, member: usize) -> bool {
        self.members.contains_key(&member)
    }

    pub fn name(&self, member: usize) -> String {
        self.members[&member].name.clone()
    }

    /// Never waits. A worker that is gone shows by its missing heartbeat.
    pub fn send(&self, order: &Order, to: impl Fn(usize) -> bool) {
        locked(&self.shared).send(order, to);
    }

    pub fn broadcast(&self, order: &Order) {
        self.send(order, |_| true);
    }

    /// The next report, or `None` if none came for a moment. The error is the loss of a member, and comes once.
    pub fn next(&mut self) -> Result<Option<(usize, Report)>, Error> {
        self.next_within(POLL)
    }

    pub fn next_within(&mut self, wait: Duration) -> Result<Option<(usize, Report)>, Error> {
        locked(&self.shared).watchdog.coordinator_is_busy = false;
        let event = self.events.recv_timeout(wait);
        locked(&self.shared).watchdog.coordinator_is_busy = true;
        match event {
            Ok((member, _)) if self.members[&member].is_gone => Ok(None),
            Ok((member, Event::Report(report))) => Ok(Some((member, report))),
            Ok((member, Event::Lost(failure))) => Err(self.lose(member, failure)),
            Err(_) => Ok(None),
        }
    }

    /// Like [`Self::next`], but any failure or request to stop is an error, since there is nothing to save yet.
    pub fn next_before_training(&mut self) -> Result<Option<(usize, Report)>, Error> {
        match self.next()? {
            _ if INTERRUPTS.asked() => Err(Error::Interrupted("stopped while no training was under way".into())),
            Some((member, Report::Failed { message, blame })) => {
                Err(Error::Failed { who: self.name(member), message, blame })
            }
            report => Ok(report),
        }
    }

    /// Gives all members an `order`, and returns what `answer` picks from the reports of each.
    pub fn ask<T>(&mut self, order: &Order, answer: impl Fn(Report) -> Option<T>) -> Result<Vec<T>, Error> {
        self.broadcast(order);
        let mut answers = BTreeMap::new();
        while answers.len() < self.members.len() {
            if let Some((member, report)) = self.next_before_training()?
                && let Some(answer) = answer(report)
            {
                answers.insert(member, answer);
            }
        }
        Ok(answers.into_values().collect())
    }

    /// Watches for failures while the members have nothing to do.
    pub fn poll_until(&mut self, is_done: impl Fn() -> bool) -> Result<(), Error> {
        while !is_done() {
            self.next_before_training()?;
        }
        Ok(())
    }

    /// Tells all members to exit with `status`.
    pub fn dismiss(&mut self, status: u8) {
        // Member 0 may be this very process, so it goes last.
        self.dismiss_some(status, |member| member > 0);
        self.dismiss_some(status, |member| member == 0);
        self.await_children();
    }

    fn dismiss_some(&mut self, status: u8, is_meant: fn(usize) -> bool) {
        self.send(&Order::Leave { status, reason: None }, is_meant);
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while Instant::now() < deadline && self.members.iter().any(|(&id, member)| is_meant(id) && !member.is_gone) {
            if let Ok(Some((member, Report::Left))) = self.next() {
                self.members.entry(member).and_modify(|member| member.is_gone = true);
            }
        }
    }

    fn lose(&mut self, member: usize, mut failure: WorkerFailure) -> Error {
        let Member { name, child, is_gone } = self.members.get_mut(&member).expect("it was added");
        *is_gone = true;
        // A child's exit status says more than its closed pipe.
        if failure == WorkerFailure::Disconnected
            && let Some(child) = child
            && let Ok(Ok(status)) =
                self.runtime.block_on(async { tokio::time::timeout(EXIT_TIMEOUT, child.wait()).await })
        {
            failure = WorkerFailure::Exited(status);
        }
        Error::Lost { member, who: name.clone(), failure, step: None }
    }

    fn await_children(&mut self) {
        let children = self.members.values_mut().filter_map(|member| member.child.as_mut());
        let all = async {
            for child in children {
                drop(child.wait().await);
            }
        };
        self.runtime.block_on(async { drop(tokio::time::timeout(5 * EXIT_TIMEOUT, all).await) });
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        for child in self.members.values_mut().filter_map(|member| member.child.as_mut()) {
            drop(child.start_kill());
        }
        self.await_children();
    }
}

impl Shared {
    fn send(&self, order: &Order, to: impl Fn(usize) -> bool) {
        let line: Arc<[u8]> = json_line(order).expect("paths were checked to be UTF-8").into();
        for (&member, orders) in &self.orders {
            if to(member) {
                drop(orders.send(line.clone()));
            }
        }
    }
}

async fn send_heartbeats(shared: Arc<Mutex<Shared>>, timeout: Timeout) {
    let mut ticks = tokio::time::interval(timeout.tick());
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let mut shared = locked(&shared);
        let verdict = shared.watchdog.tick();
        shared.send(&Order::Alive { keep_waiting: verdict.keep_waiting }, |_| true);
        if let Some((member, failure)) = verdict.lost {
            drop(shared.events.send((member, Event::Lost(failure))));
        }
    }
}

async fn read_reports(member: usize, name: String, input: impl AsyncRead + Unpin, shared: Arc<Mutex<Shared>>) {
    let mut input = BufReader::new(input);
    let mut line = Vec::new();
    while (&mut input).take(MAX_REPORT_BYTES).read_until(b'\n', &mut line).await.is_ok() && line.ends_with(b"\n") {
        match serde_json::from_slice(&line) {
            Ok(Report::Alive(heartbeat)) => {
                locked(&shared).watchdog.record_heartbeat(member, heartbeat);
                if heartbeat.signalled {
                    INTERRUPTS.ask(false);
                }
            }
            Ok(report) => drop(locked(&shared).events.send((member, Event::Report(report)))),
            Err(_) if line.trim_ascii().is_empty() => {}
            // NCCL logs to standard output.
            Err(_) => tracing::info!("{name}: {}", String::from_utf8_lossy(line.trim_ascii_end())),
        }
        line.clear();
    }
    let mut shared = locked(&shared);
    shared.watchdog.forget(member);
    drop(shared.events.send((member, Event::Lost(WorkerFailure::Disconnected))));
}

fn locked(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}
