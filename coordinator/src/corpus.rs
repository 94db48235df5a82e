//! Making a store, which is a corpus checked and tokenized for workers to map.

use std::path::{Path, PathBuf};

use lockstep_engine::vocabulary;
use lockstep_spec::layers::{DEFAULT_VOCAB_SIZE, TrainSettings};
use lockstep_spec::setting::{
    ADD_TOKENS, CORPUS, DATA_DIR, INIT_FROM, OUTPUT, SOURCE, SOURCE_PREFIX, TAGS, TARGET, TSV, VOCAB_FILE, WEIGHTS,
};
use lockstep_spec::{CorpusIdentity, Languages, ModelSpec};
use lockstep_text::{
    Cleaning, Inputs, Provenance, RawCorpus, SideChoice, Store, StoreWriter, TestSentences, Vocabulary,
    VocabularyRequest, training_shards,
};

use crate::error::{Error, counted, refuse};

/// What a corpus is made of, and how it is read.
#[derive(Clone, Debug, Default)]
pub struct CorpusConfig {
    pub sources: Vec<PathBuf>,
    pub targets: Vec<PathBuf>,
    pub tsv: Vec<PathBuf>,
    /// Files whose records hold both sides.
    pub corpora: Vec<PathBuf>,
    pub sides: SideChoice,
    /// A folder of the Model Garden's TFRecord shards.
    pub data_dir: Option<PathBuf>,
    /// Like `tags`, one for each source file, then each TSV file and each of `corpora`, or none at all.
    pub weights: Vec<f64>,
    pub mixing_temperature: Option<f64>,
    /// Several tags of one part have spaces between them.
    pub tags: Vec<Option<String>>,
    pub reserved_tokens: Vec<String>,
    pub vocab_file: Option<PathBuf>,
    /// For a vocabulary that exists already.
    pub added_tokens: Vec<String>,
    pub languages: Languages,
    /// Lines are token ids.
    pub ids: bool,
    pub skip_invalid_utf8: bool,
    pub skip_bad_lines: bool,
    pub cleaning: Cleaning,
    pub test_sentences: TestSentences,
}

impl CorpusConfig {
    pub fn is_empty(&self) -> bool {
        self.files().next().is_none() && self.data_dir.is_none()
    }

    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.sources, &self.targets, &self.tsv, &self.corpora].into_iter().flatten()
    }

    pub fn lacks_a_side(&self) -> bool {
        self.sources.is_empty() != self.targets.is_empty()
    }

    /// Unless it is for an existing model.
    pub(crate) fn learns_vocabulary(&self) -> bool {
        self.vocab_file.is_none() && !self.ids && self.data_dir.is_none()
    }

    /// The reserved tokens and the tags, sorted.
    pub fn reserved(&self) -> Vec<String> {
        let tags = self.tags.iter().flatten().flat_map(|tags| tags.split(' ')).map(String::from);
        let mut reserved = Vec::from_iter(tags.chain(self.reserved_tokens.iter().cloned()));
        reserved.sort();
        reserved.dedup();
        reserved
    }

    /// An existing vocabulary, with this corpus's further tokens and languages.
    pub(crate) fn adapt(&self, vocabulary: Vocabulary) -> Result<Vocabulary, Error> {
        self.check_prefix(vocabulary.remembers_languages())?;
        if let Some(letters) = self.added_tokens.iter().find(|token| token.chars().all(char::is_alphabetic))
            && vocabulary.remembers_languages()
        {
            tracing::warn!(
                "an added token is a word of its own, so the model will learn to put a space after {letters:?}, also \
                 within a word; {ADD_TOKENS} suits languages and tags better than letters"
            );
        }
        let vocabulary = vocabulary.with_added_tokens(&self.added_tokens)?.with_languages(&self.languages)?;
        vocabulary.require_languages()?;
        Ok(vocabulary)
    }

    fn check_prefix(&self, is_remembered: bool) -> Result<(), Error> {
        if self.languages.prefix.is_some() && !is_remembered {
            refuse!("in training, {SOURCE_PREFIX} is for a pretrained model's tokenizer; use {TAGS} with any other");
        }
        Ok(())
    }

    pub(crate) fn inputs(&self, resumed: Option<&CorpusIdentity>) -> Result<Inputs, Error> {
        if self.is_empty() || self.lacks_a_side() {
            refuse!(
                "a corpus needs {SOURCE} FILE and {TARGET} FILE, or {TSV} FILE, {CORPUS} FILE or {DATA_DIR} FOLDER"
            );
        }
        let inputs = Inputs {
            sources: self.sources.clone(),
            targets: self.targets.clone(),
            tsv: self.tsv.clone(),
            shards: self.data_dir.as_deref().map_or(Ok(Vec::new()), training_shards)?,
            corpora: self.corpora.clone(),
            sides: self.sides.clone(),
            skip_invalid_utf8: self.skip_invalid_utf8,
            skip_bad_lines: self.skip_bad_lines,
            cleaning: self.cleaning.clone(),
            test_sentences: self.test_sentences.clone(),
            mixing_temperature: self.mixing_temperature.filter(|&temperature| temperature != 1.0),
            weights: self.weights.clone(),
            tags: self.tags.clone(),
            encodes_tags_alone: resumed.is_some_and(|resumed| !resumed.joins_tags),
        };
        for (setting, given) in [(WEIGHTS, inputs.weights.len()), (TAGS, inputs.tags.len())] {
            if given > 0 && given != inputs.parts() {
                refuse!(
                    "{setting} has {} for {}; give one for each {SOURCE} file and its {TARGET} file, then for each \
                     {TSV} file and each {CORPUS} file",
                    counted(given, "value"),
                    counted(inputs.parts(), "corpus part"),
                );
            }
        }
        Ok(inputs)
    }
}

/// Is told how many pairs of how many have been tokenized.
pub trait OnProgress: FnMut(u64, u64) + Send {}
impl<F: FnMut(u64, u64) + Send> OnProgress for F {}

/// Makes a store in `folder` for any number of runs, unless this very one is there already.
pub fn prepare(
    corpus: &CorpusConfig,
    settings: &TrainSettings,
    folder: &Path,
    on_progress: impl OnProgress,
) -> Result<Store, Error> {
    let request = StoreRequest::new(corpus, settings, None, None, usize::MAX)?;
    if !Store::is_in(folder) {
        let writer = StoreWriter::claim(folder)?;
        writer.mark_shared()?;
        return request.fill(writer, &RawCorpus::read(&request.inputs, folder)?, on_progress);
    }
    // Runs may be reading a finished store, and it may be read-only.
    let store = Store::open(folder).or_else(|error| refuse!("{error}, after deleting it"))?;
    let name = folder.display();
    if !request.is_met_by(&store) {
        refuse!(
            "{name} was prepared from other files or flags, and runs may be using it; delete it, or choose another \
             {OUTPUT}"
        );
    }
    tracing::info!("{name} is prepared already");
    Ok(store)
}

/// The lines that describe a store.
pub fn summary(store: &Store) -> Vec<String> {
    let mut lines = vec![store.manifest.report.to_string()];
    lines.extend_from_slice(&store.manifest.findings.details);
    lines
}

/// The store that is wanted.
pub(crate) struct StoreRequest {
    pub inputs: Inputs,
    vocabulary: WantedVocabulary,
    provenance: Provenance,
}

enum WantedVocabulary {
    Given(Vocabulary),
    Made(VocabularyRequest),
}

impl StoreRequest {
    /// `known` is the vocabulary of an existing model, which then stands in for the settings that choose one.
    pub fn new(
        corpus: &CorpusConfig,
        settings: &TrainSettings,
        known: Option<&Vocabulary>,
        resumed: Option<&CorpusIdentity>,
        batch_size: usize,
    ) -> Result<Self, Error> {
        use WantedVocabulary::{Given, Made};
        let inputs = corpus.inputs(resumed)?;
        let reserved = corpus.reserved();

        let has_ids = corpus.ids || corpus.data_dir.is_some();
        if known.is_none() && corpus.vocab_file.is_none() {
            corpus.check_prefix(false)?;
            if !corpus.added_tokens.is_empty() {
                refuse!(
                    "{ADD_TOKENS} adds to the vocabulary of {INIT_FROM} or {VOCAB_FILE}; pass one, or leave it out"
                );
            }
        }
        let vocabulary = match (known, &corpus.vocab_file, settings.vocab_size) {
            (Some(known), ..) => Given(known.clone()),
            (None, Some(file), _) if has_ids => Given(vocabulary::from_file_as_it_is(file)?),
            (None, Some(file), _) => Given(corpus.adapt(vocabulary::from_file(file)?)?.reserving(&reserved)),
            (None, None, Some(size)) if has_ids => Given(Vocabulary::ids(size)),
            (None, None, None) if has_ids => Made(VocabularyRequest::Ids),
            (None, None, size) => {
                Made(VocabularyRequest::Bpe { size: size.unwrap_or(DEFAULT_VOCAB_SIZE), reserved: reserved.clone() })
            }
        };
        let vocabulary_request = match &vocabulary {
            Given(given) => {
                for token in &reserved {
                    // A run that began with a tag as the unknown token goes on so.
                    if resumed.is_some() { given.reserved_id(token).map(drop)? } else { given.check_reserved(token)? }
                }
                None
            }
            Made(request) => Some(request.clone()),
        };
        let max_length = settings.max_length;
        let stamp = inputs.stamp(settings.validation_pairs)?;
        let cleaned_against = (inputs.cleaning == Cleaning::On).then(|| inputs.test_sentences.digest());
        let budget = max_length.min(batch_size);
        let provenance = Provenance { stamp, max_length, budget, vocabulary_request, cleaned_against };
        Ok(Self { inputs, vocabulary, provenance })
    }

    pub fn is_met_by(&self, store: &Store) -> bool {
        let wanted = &self.provenance;
        let made = &store.manifest.provenance;
        let has_vocabulary = match &self.vocabulary {
            WantedVocabulary::Given(given) => given.same_as(&store.vocabulary),
            WantedVocabulary::Made(_) => wanted.vocabulary_request == made.vocabulary_request,
        };
        let has_files = wanted.stamp.is_some() && wanted.stamp == made.stamp;
        let is_cleaned_alike = wanted.cleaned_against.is_none() || wanted.cleaned_against == made.cleaned_against;
        has_vocabulary
            && has_files
            && is_cleaned_alike
            && wanted.max_length == made.max_length
            && wanted.budget == made.budget
    }

    pub fn fill(&self, writer: StoreWriter, raw: &RawCorpus, mut on_progress: impl OnProgress) -> Result<Store, Error> {
        let vocabulary = match &self.vocabulary {
            WantedVocabulary::Given(given) => given.clone(),
            WantedVocabulary::Made(VocabularyRequest::Ids) => Vocabulary::ids((raw.largest_id()? as usize + 1).max(2)),
            WantedVocabulary::Made(VocabularyRequest::Bpe { size, reserved }) => {
                tracing::info!("learning a vocabulary of {size} from {} pairs", raw.pairs());
                raw.learn_vocabulary(*size, reserved)?
            }
        };
        if vocabulary.size() > ModelSpec::MAX_VOCAB_SIZE {
            refuse!(
                "the vocabulary has {} tokens, and the limit is {}; use a smaller vocabulary",
                vocabulary.size(),
                ModelSpec::MAX_VOCAB_SIZE
            );
        }
        Ok(writer.write(raw, vocabulary, self.provenance.clone(), &mut |done| on_progress(done, raw.pairs()))?)
    }
}
