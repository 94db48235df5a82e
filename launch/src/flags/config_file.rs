//! `--config`: each key of a TOML file becomes the flag of the same name, unless the command line overrides it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use lockstep_spec::layers::LossScaleChoice;
use lockstep_text::read_text_file;
use serde::de::DeserializeOwned;
use toml::{Spanned, Value};

use super::model_garden::Foreign;
use super::repeated::takes_a_list;
use crate::failure::{Failure, refuse};

/// Flags that set several others, whose keys they therefore override.
const UMBRELLAS: [(&str, &[&str]); 2] = [
    ("dropout", &["layer_postprocess_dropout", "attention_dropout", "relu_dropout"]),
    ("num_hidden_layers", &["encoder_layers", "decoder_layers"]),
];

/// The parser takes tens of bytes of memory for each that it reads.
const MAX_TOML_MEBIBYTES: usize = 4;

/// Returns `arguments` with those of the config files that they name, but for the flags to leave `unset`.
pub fn with_configs(
    command: &Command,
    arguments: Vec<OsString>,
    unset: &mut Vec<String>,
) -> Result<Vec<OsString>, Failure> {
    // The last file goes first, and so wins over the others as the command line does over it.
    let paths = named_in(&arguments);
    paths.iter().rev().try_fold(arguments, |arguments, path| with_config(command, arguments, path, unset))
}

pub fn named_in(arguments: &[OsString]) -> Vec<PathBuf> {
    let named = |(at, word): (usize, &OsString)| match word.as_bytes().strip_prefix(b"--config")? {
        [] => arguments.get(at + 1).map(PathBuf::from),
        [b'=', path @ ..] => Some(OsStr::from_bytes(path).into()),
        _ => None,
    };
    arguments.iter().enumerate().filter_map(named).collect()
}

pub fn with_config(
    command: &Command,
    mut arguments: Vec<OsString>,
    path: &Path,
    unset: &mut Vec<String>,
) -> Result<Vec<OsString>, Failure> {
    // Mistakes on the command line are reported when it is parsed in earnest.
    let Ok(matches) = command.clone().ignore_errors(true).try_get_matches_from(&arguments) else {
        return Ok(arguments);
    };
    let Some((name, given)) = matches.subcommand() else { return Ok(arguments) };
    let Some(subcommand) = command.find_subcommand(name) else { return Ok(arguments) };

    let text = read_text_file(path)?;
    let table: BTreeMap<Spanned<String>, Value> =
        parse_toml(&text).or_else(|problem| refuse!("{} is not valid TOML: {problem}", path.display()))?;
    let mut seen: Vec<&Arg> = Vec::new();
    for (key, value) in table {
        let place = format!("{} line {}: `{key}`", path.display(), line_at(&text, key.span().start));
        let spelt = key.get_ref().replace('_', "-");
        let is_named =
            |flag: &&Arg| flag.get_all_aliases().into_iter().flatten().chain(flag.get_long()).any(|long| long == spelt);
        let Some(flag) = subcommand.get_arguments().find(is_named) else {
            if value.is_table() {
                refuse!("{place} is a table; remove its heading, since all keys go at the top level");
            }
            let remedy = match (Foreign::named(&spelt), most_like(subcommand, &spelt)) {
                (Some(foreign), _) if as_text(&value).is_some_and(|value| foreign.is_harmless(&value)) => continue,
                (Some(foreign), _) => foreign.advice.into(),
                (None, Some(flag)) => format!("did you mean `{flag}`?"),
                (None, None) => format!("see `lockstep {name} --help`"),
            };
            refuse!("{place} is not a flag of `lockstep {name}`; {remedy}");
        };
        if let Some(other) = seen.iter().find(|&&other| other == flag || conflict(subcommand, flag, other)) {
            refuse!("{place} cannot be used with `{}`; remove one", other.get_long().unwrap_or_default());
        }
        seen.push(flag);
        let (flag, words) = match (&spelt[..], &value) {
            // The Model Garden's ways to ask for all GPUs, and for none.
            ("num-gpus", Value::Integer(-1)) => (flag, Ok(Vec::new())),
            ("num-gpus", Value::Integer(0)) => {
                let device = subcommand.get_arguments().find(|flag| flag.get_id() == "device");
                (device.unwrap_or(flag), Ok(vec!["--device=cpu".into()]))
            }
            _ => (flag, as_arguments(flag, &value)),
        };
        let words = words.or_else(|problem| refuse!("{place}: {problem}"))?;
        let long = flag.get_long().unwrap_or_default();
        if words.is_empty() {
            unset.push(long.into());
        } else if !is_overridden(subcommand, given, flag) && !unset.iter().any(|name| name == long) {
            arguments.extend(words);
        }
    }
    Ok(arguments)
}

/// The error is one line, which names the line of `text`.
pub fn parse_toml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    if text.len() > MAX_TOML_MEBIBYTES << 20 {
        return Err(format!("it is over the limit of {MAX_TOML_MEBIBYTES} MiB; check that it is the right file"));
    }
    toml::from_str(text).map_err(|error| match error.span() {
        Some(span) => format!("line {}: {}", line_at(text, span.start), error.message()),
        None => error.message().into(),
    })
}

fn line_at(text: &str, offset: usize) -> usize {
    text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
}

fn most_like<'a>(command: &'a Command, key: &str) -> Option<&'a str> {
    let flags = command.get_arguments().filter_map(Arg::get_long).map(|long| (strsim::jaro_winkler(key, long), long));
    flags.filter(|&(likeness, _)| likeness > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, long)| long)
}

fn as_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Integer(number) => Some(number.to_string()),
        Value::Float(number) => Some(number.to_string()),
        Value::Boolean(is_on) => Some(is_on.to_string()),
        _ => None,
    }
}

fn conflict(command: &Command, a: &Arg, b: &Arg) -> bool {
    command.get_arg_conflicts_with(a).contains(&b) || command.get_arg_conflicts_with(b).contains(&a)
}

fn is_overridden(command: &Command, given: &ArgMatches, flag: &Arg) -> bool {
    let covers = |other: &Arg| {
        UMBRELLAS
            .iter()
            .any(|(umbrella, covered)| other.get_id() == umbrella && covered.contains(&flag.get_id().as_str()))
    };
    let scale_is_fixed = matches!(given.try_get_one("loss_scale"), Ok(Some(LossScaleChoice::Fixed(_))));
    if scale_is_fixed && ["initial_loss_scale", "loss_scale_growth_steps"].contains(&flag.get_id().as_str()) {
        return true;
    }
    let mut on_command_line = command
        .get_arguments()
        .filter(|other| given.value_source(other.get_id().as_str()) == Some(ValueSource::CommandLine));
    on_command_line.any(|other| other == flag || conflict(command, flag, other) || covers(other))
}

fn as_arguments(flag: &Arg, value: &Value) -> Result<Vec<OsString>, String> {
    let long = flag.get_long().unwrap_or_default();
    let values = match (flag.get_action(), value) {
        (ArgAction::SetTrue, Value::Boolean(on)) => {
            return Ok(on.then(|| format!("--{long}").into()).into_iter().collect());
        }
        (ArgAction::SetTrue, _) => return Err("expected true or false".into()),
        (ArgAction::Append, Value::Array(values)) => values,
        (ArgAction::Set, Value::Array(values)) if takes_a_list(flag) => {
            let texts = values.iter().map(|value| value.as_str().map(OsString::from).ok_or("expected strings".into()));
            return [Ok(format!("--{long}").into())].into_iter().chain(texts).collect();
        }
        (_, value) => std::slice::from_ref(value),
    };
    let argument = |value: &Value| {
        let text = as_text(value).filter(|_| !value.is_bool());
        let text = text.ok_or_else(|| format!("expected a number or a string, not this {}", value.type_str()))?;
        // Parsed alone first, so that a complaint can name the file and the line.
        let alone = Arg::new("value").long(long.to_owned()).value_parser(flag.get_value_parser().clone());
        let argument = format!("--{long}={text}");
        match Command::new("config").arg(alone).try_get_matches_from(["config", &argument]) {
            Ok(_) => Ok(argument.into()),
            Err(error) => {
                let message = error.to_string();
                let complaint = message.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
                Err(complaint.replace(&format!(" for '--{long} <value>'"), "").replace("\n  ", " "))
            }
        }
    };
    values.iter().map(argument).collect()
}
