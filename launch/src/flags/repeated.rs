//! A flag that is given twice takes its later value. Where that drops a file, a folder or a language, a warning says so.

use std::any::TypeId;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Arg, ArgAction, Command};

/// `arguments` are the command line's own, since overriding a config file is meant.
pub fn warn_of_dropped_values(command: &Command, arguments: &[OsString]) {
    let keep_all = |flag: Arg| if takes_later_path_or_language(&flag) { flag.action(ArgAction::Append) } else { flag };
    let lenient = command.clone().mut_subcommands(|subcommand| subcommand.mut_args(keep_all)).ignore_errors(true);
    // Mistakes on the command line are reported when it is parsed in earnest.
    let Ok(matches) = lenient.try_get_matches_from(arguments) else { return };
    let Some((name, given)) = matches.subcommand() else { return };
    let flags = command.find_subcommand(name).into_iter().flat_map(Command::get_arguments);
    for flag in flags.filter(|flag| takes_later_path_or_language(flag)) {
        let occurrences = given.get_raw_occurrences(flag.get_id().as_str()).into_iter().flatten();
        let paths =
            Vec::from_iter(occurrences.map(|paths| Vec::from_iter(paths.map(|path| path.to_string_lossy())).join(" ")));
        let Some((used, earlier)) = paths.split_last() else { continue };
        let name = flag.get_long().unwrap_or_default();
        for dropped in earlier.iter().filter(|&path| path != used) {
            match takes_a_list(flag) {
                true => tracing::warn!(
                    "--{name} is given again, so {dropped} is ignored in favour of {used}; to use both, pass --{name} {dropped} {used}"
                ),
                false => tracing::warn!(
                    "--{name} takes one {} and is given again, so {dropped} is ignored in favour of {used}",
                    if is_language(flag) { "language" } else { "path" }
                ),
            }
        }
    }
}

/// Whether one use of the flag takes several values.
pub fn takes_a_list(flag: &Arg) -> bool {
    flag.get_num_args().is_some_and(|count| count.max_values() > 1)
}

fn takes_later_path_or_language(flag: &Arg) -> bool {
    let is_path = flag.get_value_parser().type_id() == TypeId::of::<PathBuf>();
    (is_path || is_language(flag)) && !flag.is_positional() && matches!(flag.get_action(), ArgAction::Set)
}

fn is_language(flag: &Arg) -> bool {
    ["source_lang", "target_lang"].contains(&flag.get_id().as_str())
}
