//! A run keeps its last command as a config file, which a `train` that names no corpus reads under its own flags.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use lockstep_checkpoint::Run;
use toml::{Table, Value};

use super::config_file::with_config;
use crate::failure::{Failure, refuse};
use crate::hub;

const HEADING: &str = "# The last command that trained this run. `lockstep train --model-dir RUN` repeats it.\n";
const CORPUS: [&str; 7] = ["source", "target", "tsv", "corpus", "data_dir", "prepared", "use_synthetic_data"];
/// Where one of a group is a pipe, the rest would describe only a part, so none is kept.
const CORPUS_FILES: [&str; 7] = ["source", "target", "tsv", "corpus", "weights", "mixing_temperature", "tags"];
const TEST_SETS: [&str; 7] =
    ["bleu_source", "bleu_ref", "bleu_tsv", "bleu_corpus", "bleu_tags", "bleu_name", "bleu_extra_ref"];
const PIPED_TEST_SETS: &str = "# Its test sets came through a pipe.\n";
/// These do nothing unless the corpus is read again.
const CORPUS_READING: [&str; 8] = [
    "weights",
    "mixing_temperature",
    "tags",
    "reserved_tokens",
    "vocab_file",
    "skip_invalid_utf8",
    "skip_bad_lines",
    "clean",
];
/// Nor do these, where they pick the sides of `--corpus`.
const CORPUS_SIDES: [&str; 3] = ["columns", "source_lang", "target_lang"];
/// Every resume takes these, since they give the run its length, which no checkpoint holds.
const LENGTH: [&str; 3] = ["train_steps", "train_epochs", "auto"];
/// These describe one job, and not the run.
const NOT_REPEATED: [&str; 8] =
    ["config", "model_dir", "max_time", "profile", "synthetic_batches", "interface", "port", "metric_command"];

/// Returns `arguments` with what they take from the run's last command, and whether that is all of it.
pub fn with_last_command(
    command: &Command,
    arguments: Vec<OsString>,
    mut unset: Vec<String>,
    is_launched: bool,
) -> Result<(Vec<OsString>, bool), Failure> {
    // Mistakes on the command line are reported when it is parsed in earnest.
    let matches = command.clone().ignore_errors(true).try_get_matches_from(&arguments).unwrap_or_default();
    let Some(("train", given)) = matches.subcommand() else { return Ok((arguments, false)) };
    let Some(folder) = given.get_one::<PathBuf>("model_dir") else { return Ok((arguments, false)) };
    let run = Run::new(folder);
    let has_checkpoints = run.steps().is_ok_and(|steps| !steps.is_empty());
    let names_corpus = CORPUS.iter().any(|id| is_given(given, id));
    let last = fs::read_to_string(run.last_command_file()).unwrap_or_default();
    if has_checkpoints && !names_corpus {
        check_same_reading(command, given, &last.parse().unwrap_or_default())?;
    }
    if !names_corpus && last.contains(PIPED_TEST_SETS) && !TEST_SETS.iter().any(|id| is_given(given, id)) {
        tracing::warn!("the run's test sets came through a pipe; name them again to go on scoring");
    }

    if !run.last_command_file().exists() {
        let repeats = has_checkpoints && !names_corpus;
        if repeats && !LENGTH.iter().any(|id| is_given(given, id)) {
            refuse!("{} does not remember its length; pass --train-steps or --train-epochs", folder.display());
        }
        return Ok((arguments, repeats));
    }
    if names_corpus && !has_checkpoints {
        return Ok((arguments, false));
    }
    if names_corpus {
        let others = flags_of_train(command).filter(|flag| !LENGTH.contains(&flag.get_id().as_str()));
        unset.extend(others.filter_map(Arg::get_long).map(String::from));
    }
    // A run's folder may come from anyone, so it never names a program to start.
    unset.extend(["metric-command", "config"].map(String::from));
    if is_launched {
        unset.push("workers".into());
    }
    Ok((with_config(command, arguments, &run.last_command_file(), &mut unset)?, !names_corpus))
}

fn check_same_reading(command: &Command, given: &ArgMatches, last: &Table) -> Result<(), Failure> {
    for flag in flags_of_train(command) {
        let id = flag.get_id().as_str();
        let name = flag.get_long().unwrap_or_default();
        if !is_given(given, id) || value_of(flag, given).as_ref() == last.get(name) {
            continue;
        }
        if CORPUS_READING.contains(&id) {
            refuse!("a resume keeps the corpus as it was read; leave out --{name}, or choose another --model-dir");
        }
        if CORPUS_SIDES.contains(&id) && last.contains_key("corpus") {
            refuse!(
                "a resume keeps the corpus's sides; leave out --{name}, or name the corpus again if they stay the same"
            );
        }
    }
    Ok(())
}

/// The config file that repeats the `given` flags from any working directory.
pub fn as_config(command: &Command, given: &ArgMatches) -> String {
    let is_kept = |flag: &&Arg| is_given(given, flag.get_id().as_str()) && !is_among(&NOT_REPEATED, flag);
    let mut flags = Vec::from_iter(flags_of_train(command).filter(is_kept));
    let mut drop_if_piped = |group: &[&str]| {
        let is_piped = flags.iter().any(|flag| is_among(group, flag) && value_of(flag, given).is_none());
        flags.retain(|flag| !(is_piped && is_among(group, flag)));
        is_piped
    };
    drop_if_piped(&CORPUS_FILES);
    let remark = if drop_if_piped(&TEST_SETS) { PIPED_TEST_SETS } else { "" };
    let entry = |flag: &Arg| Some((flag.get_long()?.into(), value_of(flag, given)?));
    format!("{HEADING}{remark}{}", Table::from_iter(flags.into_iter().filter_map(entry)))
}

fn is_among(ids: &[&str], flag: &Arg) -> bool {
    ids.contains(&flag.get_id().as_str())
}

/// `None` for a path that could not be read again.
fn value_of(flag: &Arg, given: &ArgMatches) -> Option<Value> {
    let id = flag.get_id().as_str();
    if let Ok(Some(files)) = given.try_get_many::<(String, PathBuf)>(id) {
        let named = files.map(|(name, path)| Some(Value::String(format!("{name}={}", lasting_path(path)?))));
        return named.collect::<Option<_>>().map(Value::Array);
    }
    let is_path = given.try_get_one::<PathBuf>(id).is_ok();
    let text = |word: &OsStr| if is_path { lasting_path(word.as_ref()) } else { word.to_str().map(String::from) };
    let mut values = given.get_raw(id)?.map(|word| text(word).map(Value::String));
    match flag.get_action() {
        ArgAction::SetTrue => Some(true.into()),
        ArgAction::Append => values.collect::<Option<_>>().map(Value::Array),
        _ => values.next()?,
    }
}

fn lasting_path(path: &Path) -> Option<String> {
    if hub::is_name(path) {
        return path.to_str().map(String::from);
    }
    let is_stream = path == Path::new("-")
        || ["/dev/stdin", "/dev/fd", "/proc"].iter().any(|start| path.starts_with(start))
        || path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir());
    let absolute = std::path::absolute(path).ok().filter(|_| !is_stream)?;
    absolute.into_os_string().into_string().ok()
}

fn flags_of_train(command: &Command) -> impl Iterator<Item = &Arg> {
    command.find_subcommand("train").into_iter().flat_map(Command::get_arguments)
}

fn is_given(given: &ArgMatches, id: &str) -> bool {
    given.value_source(id) == Some(ValueSource::CommandLine)
}
