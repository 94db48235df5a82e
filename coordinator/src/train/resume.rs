//! Compares a resumed run with what it saved, in what the table of settings does not cover: its corpus and hardware.

use lockstep_checkpoint::{Run, TrainerState};
use lockstep_spec::layers::{Change, Changed, Layer};
use lockstep_spec::setting::{BATCH_SIZE, INIT_FROM, MODEL_DIR, TAGS, WEIGHTS};
use lockstep_spec::{Processor, Progress, RunSpec};
use serde_json::Value;

use super::corpus::TrainingCorpus;
use crate::error::{Error, refuse};

/// The remedy for a change that would make another run.
pub fn start_anew() -> String {
    format!("To start a new run from its weights, use {INIT_FROM} and another {MODEL_DIR}")
}

pub fn check_same_corpus(run: &Run, corpus: &TrainingCorpus, saved: &RunSpec) -> Result<(), Error> {
    if corpus.digest() != saved.corpus.digest {
        refuse!(
            "{} was trained on another corpus ({} pairs, digest {}), or with other {WEIGHTS} or {TAGS}, or otherwise mixed or cleaned, than {} \
             ({} pairs, digest {}). {}",
            run.folder().display(),
            saved.corpus.pairs,
            saved.corpus.digest,
            corpus.name,
            corpus.pairs(),
            corpus.digest(),
            start_anew(),
        );
    }
    Ok(())
}

/// Where the run goes on from, as it is set up `now`. Logs what has changed.
pub fn progress(run: &Run, saved: &TrainerState, now: &RunSpec) -> Result<Progress, Error> {
    let TrainerState { progress, settings: before, retention } = saved;
    let name = run.folder().display();
    if now.corpus.joins_tags != before.corpus.joins_tags {
        refuse!(
            "this prepared corpus gives the tagged sources other ids than the run began with; resume from the files \
             or the prepared corpus that it was trained on"
        );
    }
    if now.corpus.kept_pairs != before.corpus.kept_pairs {
        refuse!(
            "{BATCH_SIZE} {} keeps {} pairs of the corpus, but {name} was trained on the {} that fit {}. {}",
            now.recipe.batch_size,
            now.corpus.kept_pairs,
            before.corpus.kept_pairs,
            before.recipe.batch_size,
            start_anew(),
        );
    }
    tracing::info!("resuming {name} from step {}", progress.step);
    let changes = Layer::of_run(before, *retention).changes_to(&Layer::of_run(now, *retention), Changed::Logged);
    for Change { setting, before, now } in changes {
        log_change(&setting.to_string(), before, now);
    }
    log_processor_changes(&before.hardware.processor, &now.hardware.processor);

    if now.recipe.loss_scale == before.recipe.loss_scale {
        return Ok(*progress);
    }
    Ok(Progress { loss_scale: now.recipe.loss_scale.initial(), steps_at_scale: 0, futile_skips: 0, ..*progress })
}

fn log_processor_changes(before: &Processor, now: &Processor) {
    if std::mem::discriminant(before) != std::mem::discriminant(now) {
        return log_change("the processor", before, now);
    }
    let fields = |processor| serde_json::to_value(processor).expect("it is plain data");
    let (Value::Object(before), Value::Object(now)) = (fields(before), fields(now)) else { return };
    for (key, value) in &before {
        if *value != now[key] {
            log_change(&format!("processor {}", key.replace('_', " ")), value, &now[key]);
        }
    }
}

fn log_change(name: &str, before: impl std::fmt::Display, now: impl std::fmt::Display) {
    tracing::warn!("{name} was {before} until now, and is {now} from here on");
}
