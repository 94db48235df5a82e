//! The corpus that a run trains on: a store that was prepared for it, or its own, which it makes from files and keeps.

use std::fs;
use std::path::PathBuf;

use lockstep_checkpoint::Run;
use lockstep_engine::vocabulary;
use lockstep_spec::layers::TrainSettings;
use lockstep_spec::setting::{BATCH_SIZE, IDS, MAX_LENGTH, PREPARED, SOURCE, TARGET, TSV, VOCAB_FILE, VOCAB_SIZE};
use lockstep_spec::{CorpusIdentity, LENGTH_LIMIT};
use lockstep_text::{Cleaning, Inputs, RawCorpus, Store, StoreWriter, Vocabulary, VocabularyRequest};

use super::TrainConfig;
use crate::corpus::{CorpusConfig, OnProgress, StoreRequest, summary};
use crate::error::{Error, refuse};

/// Lets a command that names no corpus do without the files that the run has its own copy of.
pub fn adopt_last(config: &mut TrainConfig, run: &Run) -> Result<(), Error> {
    if !config.repeats_last_command {
        return Ok(());
    }
    if !run.steps()?.is_empty() {
        config.corpus.vocab_file = None;
    }
    // The last command read a pipe, or was an earlier release's.
    if config.prepared.is_none() && (config.corpus.is_empty() || config.corpus.lacks_a_side()) {
        if !Store::is_in(&run.store_folder()) {
            refuse!(
                "{} does not remember its corpus; pass {SOURCE} FILE and {TARGET} FILE, or {TSV} or {PREPARED}",
                run.folder().display()
            );
        }
        config.prepared = Some(run.store_folder());
    }
    Ok(())
}

/// A resume drops the pairs that the run dropped when it began, whatever its flags and its test sets are now.
pub fn adopt_cleaning(config: &mut TrainConfig, run: &Run) -> Result<(), Error> {
    let saved = run.cleaning_file();
    if run.has_checkpoints() && saved.exists() {
        config.corpus.cleaning = Cleaning::AsSaved(saved);
    } else if config.corpus.cleaning == Cleaning::On {
        config.corpus.test_sentences = config.test_sets.sentences()?;
    } else {
        // An attempt that never saved a checkpoint may have left one.
        drop(fs::remove_file(saved));
    }
    Ok(())
}

/// The run's own store, if it holds the corpus that the run was `trained` on.
pub fn own_store(run: &Run, trained: &CorpusIdentity) -> Option<Store> {
    Store::open(&run.store_folder()).ok().filter(|store| identity(store, trained.validation_pairs) == *trained)
}

/// Opens the store that `config` names, if any, and puts in `config` what the store decides.
pub fn adopt_prepared(config: &mut TrainConfig) -> Result<Option<Store>, Error> {
    let Some(folder) = &config.prepared else { return Ok(None) };
    let store = Store::open(folder)?;
    let name = folder.display();
    let made = &store.manifest.provenance;
    let requested_vocab_size = match made.vocabulary_request {
        Some(VocabularyRequest::Bpe { size, .. }) => size,
        _ => store.vocabulary.size(),
    };
    for (setting, asked, own) in [
        (MAX_LENGTH, config.asked.max_length, made.max_length),
        (VOCAB_SIZE, config.asked.vocab_size, requested_vocab_size),
    ] {
        if let Some(asked) = asked
            && asked != own
        {
            refuse!(
                "{name} was prepared with {setting} {own}, not {asked}; leave the flag out, or prepare again with it"
            );
        }
    }
    if config.corpus.ids && !store.vocabulary.is_ids() {
        refuse!("{name} was prepared with a vocabulary, not with {IDS}; leave the flag out");
    }
    if let Some(file) = &config.corpus.vocab_file
        && !store.vocabulary.is_made_from(config.corpus.adapt(vocabulary::from_file(file)?)?)
    {
        refuse!("{name} was prepared with another vocabulary than {}; leave out {VOCAB_FILE}", file.display());
    }
    if made.max_length > LENGTH_LIMIT {
        refuse!("{name} allows sentences of more than {LENGTH_LIMIT} tokens; prepare it again");
    }
    config.asked.max_length = Some(made.max_length);
    config.corpus.reserved_tokens = store.vocabulary.reserved_tokens();
    config.corpus.ids = store.vocabulary.is_ids();
    Ok(Some(store))
}

/// A corpus's files, read when they are first needed and only once, since they may be pipes.
#[derive(Default)]
pub struct CorpusFiles(Option<RawCorpus>);

impl CorpusFiles {
    pub fn read(
        &mut self,
        corpus: &CorpusConfig,
        run: &Run,
        resumed: Option<&CorpusIdentity>,
    ) -> Result<&mut RawCorpus, Error> {
        let raw = Self(self.0.take()).into_raw(&corpus.inputs(resumed)?, run)?;
        Ok(self.0.insert(raw))
    }

    fn into_raw(self, inputs: &Inputs, run: &Run) -> Result<RawCorpus, Error> {
        Ok(self.0.map_or_else(|| RawCorpus::read(inputs, run.folder()), Ok)?)
    }
}

/// A corpus that is known well enough to tell whether it is the one that a run began with.
pub struct TrainingCorpus {
    /// For messages.
    pub name: String,
    state: State,
}

enum State {
    Prepared(Box<Store>),
    Read { request: Box<StoreRequest>, raw: Box<RawCorpus>, folder: PathBuf },
}

impl TrainingCorpus {
    /// Reads the files, unless the run's own store was made from them as they are. `known` is the model's vocabulary.
    pub fn find(
        corpus: &CorpusConfig,
        files: CorpusFiles,
        settings: &TrainSettings,
        shared: Option<Store>,
        run: &Run,
        known: Option<&Vocabulary>,
        resumed: Option<&CorpusIdentity>,
    ) -> Result<Self, Error> {
        if let Some(store) = shared {
            check_fit(&store, known, settings.batch_size)?;
            return Ok(Self { name: store.folder.display().to_string(), state: State::Prepared(store.into()) });
        }
        let request = StoreRequest::new(corpus, settings, known, resumed, settings.batch_size)?;
        let name = match &corpus.data_dir {
            Some(folder) => folder.display().to_string(),
            None => Vec::from_iter(request.inputs.paths().map(|file| file.display().to_string())).join(", "),
        };
        let folder = run.store_folder();
        let state = match Store::open(&folder) {
            Ok(store) if request.is_met_by(&store) => State::Prepared(store.into()),
            unfit => {
                let mut raw = files.into_raw(&request.inputs, run)?;
                raw.hold_out(settings.validation_pairs)?;
                unfit.map_or(Ok(()), |store| crate::guard::check_replaceable(&store, run, &raw.digest()))?;
                State::Read { request: request.into(), raw: raw.into(), folder }
            }
        };
        Ok(Self { name, state })
    }

    pub fn digest(&self) -> String {
        match &self.state {
            State::Prepared(store) => store.manifest.digest.clone(),
            State::Read { raw, .. } => raw.digest(),
        }
    }

    pub fn pairs(&self) -> u64 {
        match &self.state {
            State::Prepared(store) => store.manifest.pairs,
            State::Read { raw, .. } => raw.pairs(),
        }
    }

    pub fn prepare(self, run: &Run, on_progress: impl OnProgress) -> Result<Store, Error> {
        let store = match self.state {
            State::Prepared(store) => {
                tracing::info!("using {}, which {}", store.folder.display(), store.manifest.report);
                *store
            }
            State::Read { request, raw, folder } => {
                let writer = StoreWriter::claim(&folder)?;
                raw.save_cleaning(&run.cleaning_file())?;
                let store = request.fill(writer, &raw, on_progress)?;
                for line in summary(&store) {
                    tracing::info!("{line}");
                }
                store
            }
        };
        for warning in &store.manifest.findings.warnings {
            tracing::warn!("{warning}");
        }
        Ok(store)
    }
}

fn check_fit(store: &Store, known: Option<&Vocabulary>, batch_size: usize) -> Result<(), Error> {
    let name = store.folder.display();
    let longest = store.manifest.report.longest;
    if longest > batch_size {
        refuse!(
            "{name} has a sentence of {longest} tokens, more than {BATCH_SIZE} {batch_size}; raise that, or prepare \
             with {MAX_LENGTH} {batch_size}"
        );
    }
    let Some(known) = known else { return Ok(()) };
    let own = &store.vocabulary;
    if known.is_ids() && own.is_ids() && known.special_tokens().eos == own.special_tokens().eos {
        if own.size() > known.size() {
            refuse!("{name} has {} tokens and the model only {}; use ids that it knows", own.size(), known.size());
        }
    } else if !known.same_as(own) {
        refuse!(
            "the vocabulary in {name} differs from the model's; prepare the corpus with {VOCAB_FILE} and the \
             tokenizer.json of the model or checkpoint, or a pretrained model's folder and the same languages"
        );
    }
    Ok(())
}

pub fn identity(store: &Store, validation_pairs: usize) -> CorpusIdentity {
    let manifest = &store.manifest;
    CorpusIdentity {
        digest: manifest.digest.clone(),
        pairs: manifest.pairs,
        kept_pairs: store.epoch_len,
        max_length: manifest.provenance.max_length,
        longest: manifest.report.longest,
        joins_tags: manifest.report.joins_tags,
        validation_pairs,
    }
}
