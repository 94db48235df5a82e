//! Everything between text and token ids: reading lines, vocabularies, corpora, the order of the data, BLEU and chrF,
//! and the demo's grammar. Its Rust items are internal to lockstep, with no stability promise.
//!
//! Training text takes this path, in memory that does not grow with the corpus:
//!
//! ```text
//! Inputs -> RawCorpus::read, which may clean -> learn_vocabulary -> encode -> a Store -> Corpus::open -> batch -> divide
//! ```

mod adapt;
mod alignment;
mod atomic;
mod batch;
mod clean;
mod corpus;
mod coverage;
mod dropped_pairs;
mod encode;
mod error;
mod fingerprint;
mod foreign;
mod format;
pub mod grammar;
mod gzip;
mod held_out;
mod ids;
mod inputs;
mod language;
mod learn;
mod lines;
mod metrics;
mod mixture;
mod pair_files;
mod panics;
mod pretrained;
mod random;
mod raw_corpus;
mod records;
mod renumber;
mod report;
mod reserved;
mod segment;
mod sentencepiece;
mod shuffle;
mod size;
mod space;
mod spool;
mod store;
mod subtokens;
mod tally;
mod test_texts;
mod text_file;
mod tfrecord;
mod tsv;
mod unspaced;
mod utf16;
mod vocabulary;
mod vocabulary_file;
mod word_counts;

pub use batch::{Batch, Cursor};
pub use clean::TestSentences;
pub use corpus::{Corpus, Pair};
pub use error::Error;
pub use fingerprint::{fingerprint, lines_digest};
pub use inputs::{Cleaning, Inputs};
pub use language::{LanguageTag, language_match};
pub use lines::{Line, LineReader, MAX_LINE_BYTES, check_stdin};
pub use metrics::{BleuCounts, BleuOptions, BleuTokenizer, ChrfCounts, RESAMPLES, Statistics, bleu, chrf, p_value};
pub use mixture::MAX_WEIGHT;
pub use pair_files::PairFiles;
pub use raw_corpus::RawCorpus;
pub use records::{Record, Records, Role, SideChoice, sgml_segments};
pub use report::{Findings, Report};
pub use reserved::split_tags;
pub use segment::{Segmenter, Spacing};
pub use sentencepiece::SentencePiece;
pub use space::is_space;
pub use store::{Manifest, Provenance, Store, StoreWriter, VocabularyRequest};
pub use test_texts::{TestTexts, Text};
pub use text_file::read_text_file;
pub use tfrecord::training_shards;
pub use tsv::SpreadsheetSigns;
pub use vocabulary::{Side, Vocabulary};
pub use vocabulary_file::{VocabularyFile, read_vocabulary_file};
