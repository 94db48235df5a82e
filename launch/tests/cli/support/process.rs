//! A running `lockstep`, and what it has said and returned once it ends.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

/// Only a hang takes this long.
pub(super) const PATIENCE: Duration = Duration::from_secs(300);

pub struct Running {
    child: Child,
    deadline: Instant,
    output: Receiver<String>,
    log: Receiver<String>,
    log_so_far: String,
}

impl Running {
    pub(super) fn start(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (output, log) = (lines_of(child.stdout.take().unwrap()), lines_of(child.stderr.take().unwrap()));
        Self { child, deadline: Instant::now() + PATIENCE, output, log, log_so_far: String::new() }
    }

    #[cfg(target_os = "linux")]
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn send(&mut self, input: impl AsRef<[u8]>) {
        self.child.stdin.as_mut().unwrap().write_all(input.as_ref()).unwrap();
    }

    /// The next line of standard output, with its line end.
    pub fn answer(&self) -> String {
        self.next(&self.output).expect("standard output has ended")
    }

    pub fn wait_for_log(&mut self, text: &str) {
        while !self.log_so_far.contains(text) {
            let line = self.next(&self.log).unwrap_or_else(|| panic!("no {text:?} in:\n{}", self.log_so_far));
            self.log_so_far += &line;
        }
    }

    /// What follows `text` on its line of standard error.
    #[cfg(target_os = "linux")]
    pub fn logged_after(&mut self, text: &str) -> String {
        self.wait_for_log(text);
        self.log_so_far.split_once(text).unwrap().1.lines().next().unwrap().into()
    }

    /// Reads standard error to its end. Workers share it, so this returns only if none of them is left behind.
    pub fn finish(mut self) -> Outcome {
        drop(self.child.stdin.take());
        let rest = |lines| std::iter::from_fn(|| self.next(lines)).collect::<String>();
        let (output, log) = (rest(&self.output), self.log_so_far.clone() + &rest(&self.log));
        assert!(!log.contains("panicked"), "{log}");
        Outcome { status: self.child.wait().unwrap().code(), output, log }
    }

    fn next(&self, lines: &Receiver<String>) -> Option<String> {
        let line = lines.recv_timeout(self.deadline.saturating_duration_since(Instant::now()));
        let is_late = line == Err(RecvTimeoutError::Timeout) || Instant::now() > self.deadline;
        assert!(!is_late, "lockstep or one of its workers hangs, after:\n{}", self.log_so_far);
        line.ok()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        drop(self.child.kill());
        drop(self.child.wait());
    }
}

fn lines_of(pipe: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, lines) = mpsc::channel();
    thread::spawn(move || {
        let (mut pipe, mut line) = (BufReader::new(pipe), String::new());
        while pipe.read_line(&mut line).unwrap() > 0 && sender.send(std::mem::take(&mut line)).is_ok() {}
    });
    lines
}

#[must_use = "check the exit status"]
pub struct Outcome {
    /// `None` if a signal ended it.
    pub status: Option<i32>,
    pub output: String,
    pub log: String,
}

impl Outcome {
    /// Checks the exit status, and that standard error holds each of `phrases`.
    #[track_caller]
    pub fn ends(&self, status: i32, phrases: &[&str]) -> &Self {
        assert_eq!(self.status, Some(status), "{}", self.log);
        for phrase in phrases {
            assert!(self.log.contains(phrase), "no {phrase:?} in:\n{}", self.log);
        }
        self
    }

    /// With no complaint from the simulator either, which goes unheeded if it comes as a worker exits.
    #[track_caller]
    pub fn succeeds(&self) -> &Self {
        assert!(!self.log.contains("simulator: "), "{}", self.log);
        self.ends(0, &[])
    }

    /// As bad input, with no result and no step taken.
    #[track_caller]
    pub fn is_refused(&self, phrases: &[&str]) {
        assert_eq!(self.ends(2, phrases).output, "");
        assert!(!self.log.contains("training in"), "{}", self.log);
    }

    pub fn objects(&self) -> Vec<Value> {
        self.output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
