//! What each command's flags say that it will write.

use std::path::Path;

use lockstep_coordinator::Error;
use lockstep_coordinator::guard::{Guard, RunOutputs};
use lockstep_spec::setting::OUTPUT;

use crate::flags::{Command, ScoreFlags, TranslateFlags};

pub fn check_outputs(command: &Command, guard: &Guard) -> Result<(), Error> {
    match command {
        Command::Train(flags) | Command::Demo(flags) => {
            let Some(folder) = &flags.model_dir else { return Ok(()) };
            let has_test_sets = matches!(command, Command::Demo(_)) || !flags.config(folder).test_sets.is_empty();
            guard.check_run(&RunOutputs {
                folder,
                has_test_sets,
                is_auto: flags.auto,
                holds_out: flags.asked.validation_pairs.map_or(flags.auto && !has_test_sets, |pairs| pairs > 0),
                has_profile: flags.records.profile,
                synthetic_batches: flags.records.synthetic_batches.as_deref(),
            })
        }
        Command::Translate(TranslateFlags { output, .. }) | Command::Score(ScoreFlags { output, .. }) => {
            guard.check_file(OUTPUT, output.as_deref().unwrap_or(Path::new("-")))
        }
        Command::Prepare(flags) => guard.check_store(&flags.output),
        Command::Average(flags) => guard.check_model(&flags.output),
        Command::Export(flags) => guard.check_model(&flags.output),
        // These ask the guard themselves, once their test sets or their description have named the files.
        Command::Eval(_) | Command::Download(_) => Ok(()),
        Command::Serve(_) | Command::Inspect(_) | Command::Bleu(_) | Command::Doctor | Command::Completions { .. } => {
            Ok(())
        }
        Command::FlagReference | Command::Probe { .. } | Command::Worker { .. } => Ok(()),
    }
}
