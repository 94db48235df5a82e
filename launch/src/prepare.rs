//! `lockstep prepare`

use lockstep_coordinator::corpus::{OnProgress, prepare, summary};
use lockstep_spec::layers::Layer;
use lockstep_text::check_stdin;

use crate::failure::Failure;
use crate::flags::PrepareFlags;
use crate::models;
use crate::output::Output;
use crate::terminal::Meter;

pub fn run(flags: &PrepareFlags) -> Result<(), Failure> {
    let mut corpus = flags.corpus.config(&flags.text);
    corpus.vocab_file = corpus.vocab_file.as_deref().map(models::folder).transpose()?;
    let test_sets = flags.test_sets.files(corpus.sides.clone());
    check_stdin(corpus.files().chain(test_sets.paths()))?;
    corpus.test_sentences = test_sets.sentences()?;
    let asked = Layer { vocab_size: flags.text.vocab_size, max_length: flags.text.max_length, ..Layer::default() };
    let store = prepare(&corpus, &asked.resolve(), &flags.output, show_progress())?;
    for warning in &store.manifest.findings.warnings {
        tracing::warn!("{warning}");
    }
    Output::standard().lines(summary(&store))?;
    tracing::info!("to train on it: lockstep train --prepared {:?} --model-dir RUN", flags.output.display());
    Ok(())
}

/// Its meter appears with the first call, and goes when it is dropped.
pub fn show_progress() -> impl OnProgress {
    let mut meter = None;
    move |done, pairs| {
        let status = format!("tokenized {done} of {pairs} pairs");
        meter.get_or_insert_with(Meter::bar).show(done as f64 / pairs as f64, status);
    }
}
