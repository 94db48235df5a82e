//! The flags that say how sentences are translated and scored, wherever that happens.

use std::path::PathBuf;

use clap::{Args, ValueHint};
use lockstep_coordinator::evaluate::TestSetFiles;
use lockstep_model::decode::beam::MAX_BEAM_SIZE;
use lockstep_spec::{DecodeOptions, LENGTH_LIMIT, ModelSpec, Precision, Sampling, SearchRequest, TranslatorOptions};
use lockstep_text::{BleuTokenizer, SideChoice};

use super::corpus::{tag, tags_or_none};
use super::values::{self, choice, count, fp32};

#[derive(Args, Clone)]
#[command(next_help_heading = "Search")]
pub struct SearchFlags {
    #[arg(help = or_the_models("Hypotheses kept for each sentence", DecodeOptions::default().beam_size))]
    #[arg(long, value_name = "N", value_parser = count(1, MAX_BEAM_SIZE))]
    pub beam_size: Option<usize>,
    /// Take the likeliest token at each step, and end at the first EOS
    #[arg(long, conflicts_with_all = ["beam_size", "alpha"])]
    pub greedy: bool,
    #[arg(help = or_the_models(
        "A score is the log-probability over ((5 + length) / 6) to this power; for an imported model, over the length to it",
        DecodeOptions::default().alpha,
    ))]
    #[arg(long, value_name = "X", value_parser = fp32(values::alpha))]
    pub alpha: Option<f32>,
    #[arg(help = or_the_models(
        "How many tokens longer than its source a translation may be",
        DecodeOptions::default().extra_decode_length,
    ))]
    #[arg(long, value_name = "N", value_parser = count(0, LENGTH_LIMIT))]
    pub extra_decode_length: Option<usize>,
    /// The most tokens in a translation, EOS included, however long its source
    #[arg(long, value_name = "N", value_parser = count(1, LENGTH_LIMIT))]
    pub max_decode_length: Option<usize>,
    #[arg(help = or_the_models("Tokens that must come before EOS; 0 also allows id 0", DecodeOptions::default().min_length))]
    #[arg(long, value_name = "N", value_parser = count(0, LENGTH_LIMIT))]
    pub min_length: Option<usize>,
    #[arg(help = or_the_models("No run of this many tokens may come twice in a translation; 0 allows any", 0))]
    #[arg(long, value_name = "N", value_parser = count(0, LENGTH_LIMIT))]
    pub no_repeat_ngram_size: Option<usize>,
    /// Sentences searched at once; it changes speed and memory, not the result
    #[arg(long, value_name = "N", default_value_t = TranslatorOptions::default().batch_size)]
    #[arg(value_parser = count(1, TranslatorOptions::MAX_BATCH_SIZE))]
    pub decode_batch_size: usize,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// Draw each token from the model's distribution, instead of searching
    #[arg(long, conflicts_with_all = ["beam_size", "alpha", "greedy"])]
    sample: bool,
    /// Draw only among the N likeliest tokens; 0 is all
    #[arg(long, value_name = "N", requires = "sample", default_value_t = Sampling::default().top_k)]
    #[arg(value_parser = count(0, ModelSpec::MAX_VOCAB_SIZE))]
    top_k: usize,
    /// Draw only among the fewest tokens that have this much of the probability
    #[arg(long, value_name = "X", requires = "sample", default_value_t = Sampling::default().top_p)]
    #[arg(value_parser = fp32(values::probability))]
    top_p: f32,
    /// Divides the logits, so that below 1 the samples vary less
    #[arg(long, value_name = "X", requires = "sample", default_value_t = Sampling::default().temperature)]
    #[arg(value_parser = fp32(values::temperature))]
    temperature: f32,
    /// With a line's number, it decides the samples
    #[arg(long, value_name = "N", requires = "sample", default_value_t = Sampling::default().seed)]
    #[arg(value_parser = count(0, u64::MAX))]
    seed: u64,
}

impl SamplingFlags {
    pub fn sampling(&self) -> Option<Sampling> {
        let Self { sample, top_k, top_p, temperature, seed } = *self;
        sample.then_some(Sampling { temperature, top_k, top_p, seed })
    }
}

/// In `train` these names mean something else.
#[derive(Args, Clone)]
#[command(next_help_heading = "Search")]
pub struct DecodeFlags {
    #[arg(help = or_the_models("Longer sources are cut to this, with a warning; a server refuses them", TranslatorOptions::default().max_length))]
    #[arg(long, value_name = "TOKENS", value_parser = count(2, LENGTH_LIMIT))]
    pub max_length: Option<usize>,
    /// The type of activations and matmuls
    #[arg(long, default_value_t = DecodeOptions::default().precision, value_parser = choice::<Precision>())]
    pub dtype: Precision,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Evaluation")]
pub struct TestFileFlags {
    /// The sentences of each test set, as lines or in WMT's formats; in training the first set decides what is best
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, num_args = 1..)]
    pub bleu_source: Vec<PathBuf>,
    /// Their references, line for line
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, num_args = 1..)]
    pub bleu_ref: Vec<PathBuf>,
    /// Instead of those two, a file for each test set with a sentence, a tab and its reference on each line
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, num_args = 1.., conflicts_with_all = ["bleu_source", "bleu_ref"])]
    pub bleu_tsv: Vec<PathBuf>,
    /// A file for each further test set, in a format of --corpus or in WMT's XML, with all its references
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, num_args = 1..)]
    pub bleu_corpus: Vec<PathBuf>,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Evaluation")]
pub struct TestSetFlags {
    #[command(flatten)]
    pub files: TestFileFlags,
    /// Tags to put before each source, or `none`: one value for each test set
    #[arg(long, value_name = "TOKEN", num_args = 1.., value_parser = tag, conflicts_with = "ids")]
    pub bleu_tags: Vec<String>,
    /// A name for each test set [default: its source's file name, up to the first dot]
    #[arg(long, value_name = "NAME", num_args = 1.., value_parser = values::set_name)]
    pub bleu_name: Vec<String>,
    /// One more file of references, line for line, for the test set of that name
    #[arg(long, value_name = "NAME=FILE", num_args = 1.., value_parser = values::named_file())]
    pub bleu_extra_ref: Vec<(String, PathBuf)>,
    /// How BLEU cuts words: 13a, intl, zh, char or none [default: 13a; in training, as the run had it, or zh or char
    /// for references without spaces]
    #[arg(long, value_name = "NAME")]
    pub tokenize: Option<BleuTokenizer>,
    /// A program that is given the files of sources, translations and references, and prints a score, higher if better
    #[arg(long, value_name = "PROGRAM")]
    pub metric_command: Option<PathBuf>,
}

fn or_the_models(help: &str, default: impl std::fmt::Display) -> String {
    format!("{help} [default: {default}, or an imported model's own]")
}

impl SearchFlags {
    pub fn request(&self) -> SearchRequest {
        SearchRequest {
            beam_size: self.beam_size,
            greedy: self.greedy,
            alpha: self.alpha,
            extra_decode_length: self.extra_decode_length,
            max_decode_length: self.max_decode_length,
            min_length: self.min_length,
            no_repeat_ngram_size: self.no_repeat_ngram_size,
            batch_size: self.decode_batch_size,
            ..SearchRequest::default()
        }
    }
}

impl DecodeFlags {
    pub fn apply(&self, request: SearchRequest) -> SearchRequest {
        SearchRequest { max_length: self.max_length, precision: self.dtype, ..request }
    }
}

impl TestFileFlags {
    pub fn files(&self, mut sides: SideChoice) -> TestSetFiles {
        // The training corpus's come first.
        sides.columns_by_file.drain(..sides.columns_by_file.len().saturating_sub(self.bleu_corpus.len()));
        TestSetFiles {
            sources: self.bleu_source.clone(),
            references: self.bleu_ref.clone(),
            tsv: self.bleu_tsv.clone(),
            corpora: self.bleu_corpus.clone(),
            sides,
            ..TestSetFiles::default()
        }
    }
}

impl TestSetFlags {
    pub fn files(&self, sides: SideChoice) -> TestSetFiles {
        TestSetFiles {
            names: self.bleu_name.clone(),
            tags: tags_or_none(&self.bleu_tags),
            extra_references: self.bleu_extra_ref.clone(),
            tokenize: self.tokenize,
            ..self.files.files(sides)
        }
    }
}
