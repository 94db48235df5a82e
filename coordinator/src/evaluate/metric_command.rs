//! An outside program, such as COMET, that scores translations.

use std::env;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use lockstep_protocol::Timeout;
use lockstep_spec::setting::METRIC_COMMAND;
use rustix::fs::{Access, access};
use rustix::process::{Pid, Signal, kill_process_group};

use super::TestSet;
use crate::Error;

const LEAST_TIME_LIMIT: Duration = Duration::from_secs(3600);
/// Only the end of what it prints is read.
const TAIL_BYTES: u64 = 1000;

#[derive(Clone)]
pub struct MetricCommand {
    program: PathBuf,
    time_limit: Duration,
}

/// The program as it runs. Dropping this ends it, and whatever it has started.
struct Running {
    child: Child,
    has_ended: bool,
    /// Standard output and standard error.
    logs: [File; 2],
    _folder: tempfile::TempDir,
}

impl MetricCommand {
    pub fn new(program: PathBuf, timeout: Timeout) -> Self {
        if let Some(advice) = advice_on(&program) {
            tracing::warn!("{METRIC_COMMAND} {} cannot be started; {advice}", program.display());
        }
        Self { program, time_limit: timeout.duration().max(LEAST_TIME_LIMIT) }
    }

    /// `None`, with a warning, if the program fails. `wait` returns after a moment, and its error ends the program.
    pub fn score(
        &self,
        set: &TestSet,
        translations: &[String],
        mut wait: impl FnMut() -> Result<(), Error>,
    ) -> Result<Option<f64>, Error> {
        let started = Instant::now();
        let outcome = match self.start(set, translations) {
            Err(cause) => {
                let advice =
                    advice_on(&self.program).unwrap_or("check a script's `#!` line, which must not end in CRLF");
                Err(format!("could not be started ({cause}); {advice}"))
            }
            Ok(mut running) => loop {
                match running.child.try_wait() {
                    Ok(Some(status)) => break running.result(status),
                    Ok(None) if started.elapsed() < self.time_limit => wait()?,
                    Ok(None) => break Err(format!("was stopped after {} s", self.time_limit.as_secs())),
                    Err(cause) => break Err(format!("was lost ({cause})")),
                }
            },
        };
        let program = self.program.display();
        let warn =
            |problem: &String| tracing::warn!("{} has no score from {METRIC_COMMAND}: {program} {problem}", set.name);
        Ok(outcome.inspect_err(warn).ok())
    }

    fn start(&self, set: &TestSet, translations: &[String]) -> io::Result<Running> {
        let folder = tempfile::Builder::new().prefix("lockstep-metric-").tempdir()?;
        let references = (1..).zip(set.all_references()).map(|(number, lines)| (format!("reference-{number}"), lines));
        let mut command = Command::new(&self.program);
        for (name, lines) in [("source".into(), set.untagged_sources()), ("translation".into(), translations.to_vec())]
            .into_iter()
            .chain(references.map(|(name, lines)| (name, lines.to_vec())))
        {
            let file = folder.path().join(name + ".txt");
            // Python also ends a line at a CR.
            fs::write(&file, String::from_iter(lines.iter().map(|line| line.replace('\r', " ") + "\n")))?;
            command.arg(file);
        }
        let logs = [tempfile::tempfile()?, tempfile::tempfile()?];
        command.stdin(Stdio::null()).stdout(logs[0].try_clone()?).stderr(logs[1].try_clone()?).process_group(0);
        Ok(Running { child: command.spawn()?, has_ended: false, logs, _folder: folder })
    }
}

impl Running {
    /// The score is the last word of standard output.
    fn result(&mut self, status: ExitStatus) -> Result<f64, String> {
        self.has_ended = true;
        let [output, errors] = self.logs.each_mut().map(|log| last_line(log).unwrap_or_default());
        if !status.success() {
            return Err(format!("failed ({status}), saying {errors:?}"));
        }
        let score = output.split_whitespace().next_back().and_then(|word| word.parse::<f64>().ok());
        score
            .filter(|score| score.is_finite())
            .ok_or(format!("printed {output:?} last, which does not end in a number"))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.has_ended {
            _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            drop(self.child.wait());
        }
    }
}

/// What to do, if `program` names nothing that could be started.
fn advice_on(program: &Path) -> Option<&'static str> {
    let is_searched_for = program.components().count() == 1;
    let folders =
        if is_searched_for { env::split_paths(&env::var_os("PATH")?).collect() } else { vec![PathBuf::new()] };
    match Vec::from_iter(folders.iter().map(|folder| folder.join(program)).filter(|file| file.is_file())) {
        files if files.iter().any(|file| access(file, Access::EXEC_OK).is_ok()) => None,
        files if !files.is_empty() => Some("make it executable, with `chmod +x`"),
        _ if program.is_file() => Some("put `./` before a program in this folder"),
        _ => Some("give one program's path, with no arguments"),
    }
}

fn last_line(log: &mut File) -> io::Result<String> {
    let length = log.metadata()?.len();
    let mut tail = Vec::new();
    log.seek(SeekFrom::Start(length.saturating_sub(TAIL_BYTES)))?;
    log.take(TAIL_BYTES).read_to_end(&mut tail)?;
    Ok(String::from_utf8_lossy(&tail).trim_end().lines().next_back().unwrap_or_default().into())
}
