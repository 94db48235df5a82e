//! The command line. The doc comments of these structs are the text of `--help`, in which `{}` stands for the default
//! that the table of settings gives the flag of that name.
//!
//! A flag of `train` sets the setting of its name, which must have its type. So a new one is a field here and a row in
//! that table.

mod config_file;
mod corpus;
mod evaluation;
mod files;
mod hardware;
mod inference;
mod inputs;
mod languages;
mod last_command;
pub mod manual;
mod model;
mod model_garden;
mod quantization;
mod recipe;
mod repeated;
mod search;
mod train;
mod values;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Arg, ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand, ValueHint};
use lockstep_coordinator::cluster::SharedSetting;
use lockstep_coordinator::guard::Guard;
use lockstep_coordinator::{PROBE_COMMAND, WORKER_COMMAND, counted};
use lockstep_spec::layers::Layer;

pub use config_file::parse_toml;
pub use corpus::PrepareFlags;
pub use files::{BleuFlags, DownloadFlags, ExportFlags, ExportFormat, InspectFlags};
pub use hardware::{ClusterFlags, DeviceFlags};
pub use inference::{AverageFlags, BulkFlags, EvalFlags, ScoreFlags, ServeFlags, TranslateFlags};
pub use train::{SyntheticLengths, TrainFlags};

use crate::failure::{Failure, refuse};
use crate::terminal;

/// Ranks may differ in these, since hosts mount a folder in different places and name their networks differently.
const OWN_TO_EACH_RANK: [&str; 8] =
    ["bleu_extra_ref", "config", "model_dir", "output_dir", "model", "init_from", "interface", "port"];

/// A data-parallel trainer for translation Transformers
#[derive(Parser)]
#[command(name = "lockstep", bin_name = "lockstep", version, args_override_self = true, max_term_width = 110)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,

    /// A TOML file whose keys are this command's flags, such as `batch-size = 4096`; flags win, then later files
    #[arg(long, global = true, value_name = "FILE")]
    config: Vec<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Train a small English-German model on a built-in grammar, and translate with it
    #[command(after_help = "Examples:\n  lockstep demo\n  lockstep demo --workers 1 --model-dir demo-run")]
    Demo(TrainFlags),
    /// Fetch a public corpus, check it, and unpack it as train, val and test files
    #[command(after_help = "Examples:\n  lockstep download multi30k\n  lockstep download wmt14 --output /data/wmt14")]
    Download(DownloadFlags),
    /// Check and tokenize a corpus once, for any number of runs
    #[command(after_help = "Example:\n  lockstep prepare --source train.en.gz --target train.de.gz --output corpus")]
    Prepare(PrepareFlags),
    /// Train a model, or resume the run in --model-dir
    #[command(after_help = "Example:\n  lockstep train --source train.en.gz --target train.de.gz --model-dir run \
                            --param-set small --vocab-size 8000")]
    Train(TrainFlags),
    /// Translate text, one sentence a line
    #[command(after_help = "Example:\n  lockstep translate --model run --input test.en --output test.out.de")]
    Translate(TranslateFlags),
    /// Translate over HTTP, for clients of LibreTranslate
    #[command(after_help = "Example:\n  lockstep serve --model run/best --source-lang en --target-lang de")]
    Serve(ServeFlags),
    /// Translate a test set with one checkpoint or all of a run's, and score it
    #[command(after_help = "Example:\n  lockstep eval --model run --bleu-source test.en --bleu-ref test.de --all")]
    Eval(EvalFlags),
    /// Give the model's log-probability of each pair of sentences
    #[command(after_help = "Example:\n  lockstep score --model run --source crawl.en --target crawl.de")]
    Score(ScoreFlags),
    /// Make a model whose weights are the mean of several checkpoints'
    #[command(after_help = "Example:\n  lockstep average --model run --last 5 --output averaged")]
    Average(AverageFlags),
    /// Write a model in another format
    #[command(after_help = "Examples:\n  lockstep export --model run --format int8 --output small\n  \
                            lockstep export --model run/best --format ctranslate2 --output served")]
    Export(ExportFlags),
    /// Show a model's settings, tensors, ranges and statistics, a run's checkpoints, or a step's graph
    #[command(
        after_help = "Examples:\n  lockstep inspect --model run\n  lockstep inspect --model run --graph gradients"
    )]
    Inspect(InspectFlags),
    /// Score translations with BLEU and chrF, as sacreBLEU does
    #[command(after_help = "Examples:\n  lockstep bleu --translation test.out.de --reference test.de\n  \
                            lockstep bleu --translation new.de --baseline old.de --reference newstest.xml")]
    Bleu(BleuFlags),
    /// Show this machine's devices and libraries, and check that its GPUs compute correctly
    #[command(after_help = "Example:\n  lockstep doctor")]
    Doctor,
    /// Print the script with which a shell completes commands and flags
    #[command(
        after_help = "Example:\n  lockstep completions bash > ~/.local/share/bash-completion/completions/lockstep"
    )]
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
    /// Print docs/flags.md
    #[command(hide = true)]
    FlagReference,
    #[command(name = PROBE_COMMAND, hide = true)]
    Probe { request: String },
    #[command(name = WORKER_COMMAND, hide = true)]
    Worker { rank: usize, timeout: u64, name: String },
}

/// How messages write a setting.
pub fn spelling(key: &str) -> String {
    format!("--{}", key.replace('_', "-"))
}

/// The command line, with the defaults written into its help.
fn command() -> clap::Command {
    let complete = |flag: Arg| {
        let help = flag.get_help().unwrap_or_default().to_string();
        let help = table_default(&flag).map_or(help.clone(), |default| help.replace("{}", &default));
        // So that `--alpha -1` is refused as a value, and not as an unknown flag.
        let takes_values = flag.get_action().takes_values();
        flag.help(help).allow_negative_numbers(takes_values)
    };
    CommandLine::command().mut_subcommands(|subcommand| subcommand.mut_args(complete))
}

fn table_default(flag: &Arg) -> Option<String> {
    Layer::defaults().rows().into_iter().find(|row| *flag.get_id() == row.setting.key())?.value
}

/// `None` if the default depends on a preset, a saved run or another flag, as the help then says.
fn fixed_default(flag: &Arg) -> Option<String> {
    let help = flag.get_help()?.to_string();
    table_default(flag).filter(|default| help.ends_with(&format!("[default: {default}]")))
}

/// Returns the command, the flags that its ranks must agree on, and a guard that knows its inputs. It exits by itself
/// after `--help` or a mistake.
pub fn parse(is_launched: bool) -> Result<(Command, Vec<SharedSetting>, Guard), Failure> {
    let command = command();
    let (arguments, mut unset) = model_garden::translated(&command, std::env::args_os().map(with_dashes).collect())?;
    repeated::warn_of_dropped_values(&command, &arguments);
    let configs = config_file::named_in(&arguments);
    let arguments = config_file::with_configs(&command, arguments, &mut unset)?;
    let (arguments, repeats) = last_command::with_last_command(&command, arguments, unset, is_launched)?;
    let matches = command.clone().try_get_matches_from(arguments).unwrap_or_else(|error| exit_with(&error));
    check_columns(&matches)?;
    let mut parsed = command_of(&matches).unwrap_or_else(|error| exit_with(&error));
    if let (Command::Train(flags), Some((_, given))) = (&mut parsed, matches.subcommand()) {
        flags.as_config = Some(last_command::as_config(&command, given));
        flags.repeats_last_command = repeats;
    }
    let guard = Guard::new([configs, inputs::paths(&matches)].concat());
    Ok((parsed, shared_settings(&command, &matches), guard))
}

/// A config file gives a list one value at a time, so clap cannot count them.
fn check_columns(matches: &ArgMatches) -> Result<(), Failure> {
    let Some((command, given)) = matches.subcommand() else { return Ok(()) };
    let Ok(Some(columns)) = given.try_get_many::<String>("columns") else { return Ok(()) };
    let count = |id| given.try_get_raw(id).ok().flatten().map_or(0, Iterator::count);
    let files = count("corpus") + count("bleu_corpus");
    if columns.len() != 2 && columns.len() != 2 * files {
        let or_each = if files > 1 { format!(", once or for each of the {files} files") } else { String::new() };
        refuse!("--columns takes the source's and the target's{or_each}, but has {}", counted(columns.len(), "value"));
    }
    let has = |id: &&str| given.try_contains_id(id).is_ok_and(|is_given| is_given);
    if ["source", "tsv"].iter().any(has) && !["corpus", "bleu_corpus"].iter().any(has) {
        refuse!("--columns picks among those of --corpus; pass the file so, or see `lockstep {command} --help`");
    }
    Ok(())
}

fn command_of(matches: &ArgMatches) -> Result<Command, clap::Error> {
    let mut command = CommandLine::from_arg_matches(matches)?.command;
    if let (Command::Train(flags) | Command::Demo(flags), Some((_, given))) = (&mut command, matches.subcommand()) {
        flags.read_settings(given);
    }
    Ok(command)
}

/// Under a launcher one rank explains in full, and the others give a line.
fn exit_with(error: &clap::Error) -> ! {
    // clap would repeat an argument's control characters, which the log escapes.
    let needs_escapes = std::env::args_os().any(|word| word.to_string_lossy().contains(terminal::needs_escape));
    if !error.use_stderr() || !terminal::has_speaker() && !needs_escapes {
        error.exit()
    }
    let end = if needs_escapes { "\n\n" } else { "\n" };
    tracing::error!("{}", error.to_string().trim_start_matches("error: ").split(end).next().unwrap_or_default());
    std::process::exit(error.exit_code())
}

fn shared_settings(command: &clap::Command, matches: &ArgMatches) -> Vec<SharedSetting> {
    let Some((name, matches)) = matches.subcommand() else { return Vec::new() };
    let flags = command.find_subcommand(name).into_iter().flat_map(clap::Command::get_arguments);
    let shared = flags.filter(|flag| !OWN_TO_EACH_RANK.contains(&flag.get_id().as_str()));
    let setting = |flag: &Arg| SharedSetting {
        name: spelling(flag.get_id().as_str()),
        values: match matches.get_raw(flag.get_id().as_str()) {
            Some(values) => values.map(OsString::from).collect(),
            None => Vec::from_iter(fixed_default(flag).map(OsString::from)),
        },
        is_file: flag.get_value_hint() == ValueHint::FilePath,
    };
    shared.map(setting).collect()
}

/// `--model_dir=a_b` becomes `--model-dir=a_b`.
fn with_dashes(argument: OsString) -> OsString {
    match argument.to_str() {
        Some(text) if text.starts_with("--") => {
            let (name, value) = text.split_at(text.find('=').unwrap_or(text.len()));
            (name.replace('_', "-") + value).into()
        }
        _ => argument,
    }
}

#[cfg(test)]
mod tests {
    use lockstep_spec::setting::SETTINGS;

    use super::*;

    fn flags() -> Vec<Arg> {
        command().get_subcommands().flat_map(clap::Command::get_arguments).cloned().collect()
    }

    #[test]
    fn every_setting_that_a_message_can_name_is_a_flag() {
        let flags = Vec::from_iter(flags().iter().filter_map(Arg::get_long).map(|long| format!("--{long}")));
        let of_table = Layer::default().rows().into_iter().map(|row| row.setting);
        for setting in of_table.chain(SETTINGS.iter().copied()) {
            assert!(flags.contains(&spelling(&setting.key())), "{setting}");
        }
    }

    #[test]
    fn every_default_in_the_help_is_filled_in() {
        for flag in flags() {
            assert!(!flag.get_help().unwrap_or_default().to_string().contains("{}"), "{}", flag.get_id());
        }
    }

    #[test]
    fn every_setting_of_the_table_gets_its_flags_value() {
        let candidates = ["2", "0.5", "bf16", "batch", "relu6", "ema", "constant", "chrf", "all", "muon"];
        for row in Layer::default().rows() {
            let flag = spelling(&row.setting.key());
            let mut spellings = candidates.iter().map(|value| format!("{flag}={value}")).chain([flag.clone()]);
            let parse = |word: String| CommandLine::command().try_get_matches_from(["lockstep", "train", &word]).ok();
            let matches = spellings.find_map(parse).expect(&flag);
            let Ok(Command::Train(flags)) = command_of(&matches) else { panic!("{flag}") };
            let set = Vec::from_iter(flags.asked.rows().into_iter().filter(|row| row.value.is_some()));
            assert!(matches!(&set[..], [only] if only.setting == row.setting), "{flag}");
        }
    }
}
