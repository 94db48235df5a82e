//! Signals to stop, in the process that the user started. During training the coordinator sees to them.

use std::path::PathBuf;

use lockstep_coordinator::{INTERRUPTS, stop_signals};
use signal_hook::consts::SIGINT;
use signal_hook::iterator::Signals;

use crate::failure::Failure;

/// At any other time there is nothing to save, so one ends the process as resumable, after removing the `scratch` folder.
pub fn listen(scratch: Option<PathBuf>) -> Result<(), Failure> {
    stop_with("stopped while no training was under way; the same command starts again", scratch)
}

/// For a job that may end at any moment, and goes on from its output.
pub fn stop_as_resumable() -> Result<(), Failure> {
    stop_with("stopped; the same command resumes", None)
}

fn stop_with(message: &'static str, scratch: Option<PathBuf>) -> Result<(), Failure> {
    let listener = Signals::new(stop_signals()).and_then(|mut signals| {
        std::thread::Builder::new().name("signals".into()).spawn(move || {
            signals.forever().find(|&signal| !INTERRUPTS.ask(signal == SIGINT));
            drop(scratch.map(std::fs::remove_dir_all));
            std::process::exit(Failure::Stopped(message.into()).announce().into())
        })
    });
    listener.map(drop).map_err(Failure::system("listen for signals"))
}
