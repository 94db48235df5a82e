//! A prepared corpus: a folder with the encoded pairs, their vocabulary and a manifest. Any number of runs may read it.
//!
//! The manifest is removed first and written last, so a folder that has one is finished.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use crate::atomic::create_partial;
use crate::vocabulary::MAX_VOCABULARY_SIZE;
use crate::{Corpus, Error, Findings, RawCorpus, Report, Vocabulary};

const VERSION: u64 = 1;
const MANIFEST: &str = "prepared.json";
const CORPUS: &str = "corpus.bin";
const TOKENIZER: &str = "tokenizer.json";
pub(crate) const DROPPED: &str = "dropped.jsonl";
const LOCK: &str = "prepare.lock";
const SHARED: &str = "shared";
const MAX_JSON_BYTES: u64 = 100_000_000;

/// What a store was made from, which tells whether it is still the one wanted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Provenance {
    /// See [`Inputs::stamp`](crate::Inputs::stamp).
    pub stamp: Option<String>,
    pub max_length: usize,
    /// A run's batch size, if that is below `max_length`; else `max_length`.
    pub budget: usize,
    /// Set if the vocabulary was made from the corpus.
    pub vocabulary_request: Option<VocabularyRequest>,
    /// The [digest](crate::TestSentences::digest) of the test sets that cleaning went by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cleaned_against: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VocabularyRequest {
    Bpe {
        size: usize,
        reserved: Vec<String>,
    },
    /// Just large enough for the ids in the corpus.
    Ids,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format_version: u64,
    pub digest: String,
    /// The pairs read, with the dropped ones.
    pub pairs: u64,
    vocab_size: usize,
    pub corpus_xxh3_128: String,
    tokenizer_xxh3_128: Option<String>,
    pub provenance: Provenance,
    pub report: Report,
    pub findings: Findings,
}

pub struct Store {
    pub folder: PathBuf,
    pub manifest: Manifest,
    pub vocabulary: Vocabulary,
    /// The kept pairs, each as often as its weight says.
    pub epoch_len: u64,
}

impl Store {
    pub fn is_in(folder: &Path) -> bool {
        folder.join(MANIFEST).exists()
    }

    /// The files that a store in `folder` has.
    pub fn files(folder: &Path) -> [PathBuf; 6] {
        [MANIFEST, CORPUS, TOKENIZER, DROPPED, LOCK, SHARED].map(|name| folder.join(name))
    }

    /// Whether it was prepared for any number of runs, and not by one run for itself.
    pub fn is_shared(&self) -> bool {
        self.folder.join(SHARED).exists()
    }

    /// Reads every byte once, so that damage is found now and not hours into a run.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        fs::read_dir(folder).map_err(Error::reading(folder))?;
        Self::read(folder).map_err(|problem| Error::BadStore { folder: folder.into(), problem })
    }

    fn read(folder: &Path) -> Result<Self, String> {
        if !Self::is_in(folder) {
            return Err(format!("it has no {MANIFEST}, so its preparation never finished"));
        }
        let invalid = |error| format!("{MANIFEST} is invalid ({error})");
        let manifest: Value = serde_json::from_str(&read_json(folder, MANIFEST)?).map_err(invalid)?;
        if let Some(version) = manifest["format_version"].as_u64().filter(|&version| version != VERSION) {
            return Err(format!("it has format version {version}, but this lockstep reads version {VERSION}"));
        }
        let manifest: Manifest = serde_json::from_value(manifest).map_err(invalid)?;
        let vocabulary = match &manifest.tokenizer_xxh3_128 {
            None => Vocabulary::ids(manifest.vocab_size.min(MAX_VOCABULARY_SIZE)),
            Some(stated) => {
                let json = read_json(folder, TOKENIZER)?;
                if checksum(json.as_bytes()) != *stated {
                    return Err(format!("{TOKENIZER} does not match its checksum"));
                }
                Vocabulary::from_json(&json, Path::new(TOKENIZER)).map_err(|error| error.to_string())?
            }
        };
        let corpus = Corpus::open(&folder.join(CORPUS)).map_err(|error| match error {
            Error::BadCorpus { problem, .. } => format!("{CORPUS} is damaged: {problem}"),
            other => other.to_string(),
        })?;
        if checksum(corpus.bytes()) != manifest.corpus_xxh3_128 {
            return Err(format!("{CORPUS} does not match its checksum"));
        }
        let longest = corpus.longest_if_valid(&vocabulary);
        if longest != Some(manifest.report.longest) || longest > Some(manifest.provenance.max_length) {
            return Err(format!("{CORPUS} is not what {MANIFEST} describes"));
        }
        Ok(Self { folder: folder.into(), manifest, vocabulary, epoch_len: corpus.epoch_len() })
    }

    /// What [`Corpus::open`] maps.
    pub fn corpus_file(&self) -> PathBuf {
        self.folder.join(CORPUS)
    }
}

/// A store's folder, which nobody else is writing to.
pub struct StoreWriter {
    folder: PathBuf,
    _lock: File,
}

impl StoreWriter {
    /// Refuses a folder that holds anything but a store, finished or not.
    pub fn claim(folder: &Path) -> Result<Self, Error> {
        let taken = |problem| Err(Error::FolderTaken { folder: folder.into(), problem });
        let has_files = folder.is_file() || fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some());
        if has_files && !folder.join(LOCK).exists() && !Store::is_in(folder) {
            return taken("holds something else");
        }
        let lock = fs::create_dir_all(folder).and_then(|()| File::create(folder.join(LOCK)));
        let lock = lock.map_err(Error::writing(folder))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => taken("is being prepared by another process"),
            // Some network file systems have no locks.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(Self { folder: folder.into(), _lock: lock }),
        }
    }

    /// See [`Store::is_shared`].
    pub fn mark_shared(&self) -> Result<(), Error> {
        self.publish(SHARED, "")
    }

    /// Replaces what the folder held. `progress` is as in [`RawCorpus::encode`].
    pub fn write(
        self,
        raw: &RawCorpus,
        vocabulary: Vocabulary,
        provenance: Provenance,
        progress: &mut dyn FnMut(u64),
    ) -> Result<Store, Error> {
        for path in [MANIFEST, TOKENIZER, CORPUS, DROPPED].map(|name| self.folder.join(name)) {
            match fs::remove_file(&path) {
                Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(Error::Write { path, cause }),
                _ => {}
            }
        }
        let file = self.folder.join(CORPUS);
        let (report, mut findings) =
            raw.encode(&vocabulary, provenance.max_length, provenance.budget, &file, progress)?;
        findings.warnings.extend(raw.warnings().into_iter().chain(report.warning()));
        let corpus = Corpus::open(&file)?;
        let tokenizer = vocabulary.to_json();
        if let Some(json) = &tokenizer {
            self.publish(TOKENIZER, json)?;
        }
        let manifest = Manifest {
            format_version: VERSION,
            digest: raw.digest(),
            pairs: raw.pairs(),
            vocab_size: vocabulary.size(),
            corpus_xxh3_128: corpus.checksum_of_file().map_err(Error::reading(&file))?,
            tokenizer_xxh3_128: tokenizer.map(|json| checksum(json.as_bytes())),
            provenance,
            report,
            findings,
        };
        self.publish(MANIFEST, &(serde_json::to_string_pretty(&manifest).expect("it is plain data") + "\n"))?;
        Ok(Store { folder: self.folder, manifest, vocabulary, epoch_len: corpus.epoch_len() })
    }

    fn publish(&self, name: &str, text: &str) -> Result<(), Error> {
        let path = self.folder.join(name);
        let write = || -> io::Result<()> {
            let (mut file, partial) = create_partial(&path)?;
            file.write_all(text.as_bytes())?;
            file.sync_data()?;
            Ok(partial.persist(&path)?)
        };
        write().map_err(Error::writing(&path))
    }
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:032x}", xxh3_128(bytes))
}

fn read_json(folder: &Path, name: &str) -> Result<String, String> {
    let read = File::open(folder.join(name)).and_then(|file| io::read_to_string(file.take(MAX_JSON_BYTES)));
    read.map_err(|error| format!("cannot read {name} ({error})"))
}
