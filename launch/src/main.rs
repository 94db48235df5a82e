//! The `lockstep` binary: the flags and config files, the terminal, and a module for each command. Results go to
//! standard output; progress and logs go to standard error.

mod average;
mod bleu;
mod bulk;
mod demo;
mod doctor;
mod download;
mod eval;
mod export;
mod failure;
mod flags;
mod guard;
mod hub;
mod inspect;
mod models;
mod output;
mod prepare;
mod profile;
mod ranks;
mod score;
mod scratch;
mod serve;
mod signals;
mod stalled;
mod synthetic;
mod terminal;
mod train;
mod translate;

use std::process::ExitCode;
use std::sync::LazyLock;
use std::time::Instant;

use lockstep_coordinator::cluster::Launcher;
use lockstep_coordinator::hardware::serve_probe;
use lockstep_coordinator::serve_worker;
use lockstep_protocol::Timeout;
use lockstep_spec::Setting;

use bulk::BulkJob;
use failure::Failure;
use flags::Command;

static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);

fn main() -> ExitCode {
    LazyLock::force(&STARTED);
    Setting::spell_with(flags::spelling);
    terminal::start_logging();
    run().unwrap_or_else(|failure| failure.announce().into())
}

fn run() -> Result<ExitCode, Failure> {
    let launcher = Launcher::detect();
    if let Ok(Some(Launcher { rank: rank @ 1.., .. })) = launcher {
        terminal::speak_as(format!("rank {rank}"));
    }
    let is_launched = matches!(launcher, Ok(Some(Launcher { size: 2.., .. })));
    let (command, shared, guard) = flags::parse(is_launched)?;
    guard::check_outputs(&command, &guard)?;
    match command {
        Command::Demo(flags) => return ranks::train(launcher?, flags, &shared, demo::run),
        Command::Train(flags) if flags.records.use_synthetic_data => {
            return ranks::train(launcher?, flags, &shared, synthetic::run);
        }
        Command::Train(flags) => return ranks::train(launcher?, flags, &shared, train::run),
        Command::Eval(flags) => return ranks::evaluate(launcher?, flags, &shared, guard),
        Command::Translate(flags) => {
            let job = BulkJob::new(
                flags.input.as_ref().is_none_or(|input| input == "-"),
                &flags.output,
                &flags.cluster,
                &flags.device,
                &shared,
            );
            return job.run(launcher.ok().flatten(), move |cluster| translate::run(&flags, cluster));
        }
        Command::Score(flags) => {
            let reads_stdin =
                [&flags.source, &flags.target, &flags.tsv].into_iter().flatten().any(|input| input == "-");
            let job = BulkJob::new(reads_stdin, &flags.output, &flags.cluster, &flags.device, &shared);
            return job.run(launcher.ok().flatten(), move |cluster| score::run(&flags, cluster));
        }
        // One rank prepares for all.
        Command::Prepare(_) if matches!(launcher, Ok(Some(Launcher { rank: 1.., .. }))) => {}
        Command::Prepare(flags) => prepare::run(&flags)?,
        Command::Serve(flags) => serve::run(&flags)?,
        Command::Average(flags) => average::run(&flags)?,
        Command::Export(flags) => export::run(&flags)?,
        Command::Inspect(flags) => inspect::run(&flags)?,
        Command::Bleu(flags) => bleu::run(&flags)?,
        Command::Doctor => ranks::on_this_host(doctor::run)?,
        Command::Download(flags) => download::run(&flags, &guard)?,
        Command::Completions { shell } => flags::manual::print_completions(shell)?,
        Command::FlagReference => flags::manual::print_reference()?,
        Command::Probe { request } => return Ok(serve_probe(&request)),
        Command::Worker { rank, timeout, name } => {
            terminal::speak_as(name);
            return Ok(serve_worker(rank, Timeout { seconds: timeout })?.into());
        }
    }
    Ok(ExitCode::SUCCESS)
}
