//! The validation set that a run holds out of its own corpus.

use lockstep_checkpoint::Run;
use lockstep_spec::setting::{BLEU_REF, BLEU_SOURCE, DATA_DIR, PREPARED, SOURCE, TARGET, TSV, VALIDATION_PAIRS};

use super::TrainConfig;
use super::corpus::CorpusFiles;
use super::origin::Origin;
use crate::error::{Error, refuse};

/// Makes `count` held-out pairs the first test set of `config`, which is the one that decides the best model.
pub fn adopt(
    config: &mut TrainConfig,
    count: usize,
    run: &Run,
    origin: &Origin,
    files: &mut CorpusFiles,
) -> Result<(), Error> {
    if count == 0 {
        return Ok(());
    }
    let resumed = origin.trainer_state().map(|saved| &saved.settings.corpus);
    let [sources, references] = run.held_out_files();
    let missing = [&sources, &references].into_iter().find(|file| !file.exists());
    let has_text = config.prepared.is_none() && config.corpus.data_dir.is_none();
    match (resumed, missing) {
        (Some(_), None) => {}
        (None, _) if !has_text => refuse!(
            "pairs can be held out of text, but not of {PREPARED} or {DATA_DIR}; pass a test set as {BLEU_SOURCE} FILE \
             and {BLEU_REF} FILE, or {VALIDATION_PAIRS} 0"
        ),
        (Some(_), Some(file)) if !has_text => refuse!(
            "{} is missing; to make it again, pass the run's corpus as {SOURCE} and {TARGET}, or {TSV}",
            file.display()
        ),
        _ => {
            if let (Some(_), Some(file)) = (resumed, missing) {
                tracing::warn!("{} is missing, so the corpus is read to make it again", file.display());
            }
            let raw = files.read(&config.corpus, run, resumed)?;
            raw.hold_out(count)?;
            if resumed.is_some_and(|resumed| resumed.digest != raw.digest()) {
                refuse!(
                    "the run's validation set is missing, and it came from another corpus than this; pass that one"
                );
            }
            // Translations have no EOS, which a line of ids may end with.
            let eos = config.corpus.ids.then(|| format!(" {}", origin.model.variant.conventions.special_tokens.eos));
            let without_eos = |line: &str| line.strip_suffix(eos.as_deref().unwrap_or("")).unwrap_or(line).to_owned();
            let text = |side: usize| raw.held_out_pairs().map(|pair| without_eos(&pair[side]) + "\n").collect();
            run.write_held_out([text(0), text(1)])?;
        }
    }
    config.test_sets.held_out = Some([sources, references]);
    Ok(())
}
