//! The flags that say what a corpus is made of and how it is tokenized, which `prepare` and `train` share.

use std::path::PathBuf;

use clap::{Args, ValueHint};
use lockstep_coordinator::corpus::CorpusConfig;
use lockstep_spec::layers::DEFAULT_VOCAB_SIZE;
use lockstep_spec::{LENGTH_LIMIT, ModelSpec};
use lockstep_text::{Cleaning, MAX_WEIGHT};

use super::languages::{ColumnFlags, FOR_TEXT, LanguageFlags};
use super::search::TestFileFlags;
use super::values::count;

#[derive(Args)]
pub struct PrepareFlags {
    #[command(flatten)]
    pub corpus: CorpusFlags,
    /// The folder to make, for `lockstep train --prepared`
    #[arg(long, value_name = "FOLDER")]
    pub output: PathBuf,
    #[command(flatten)]
    pub text: TextFlags,
    #[command(flatten)]
    pub test_sets: TestFileFlags,
}

#[derive(Args, Clone)]
pub struct CorpusFlags {
    /// Source text, one sentence a line: plain, gzip, zstd or xz
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, num_args = 1..)]
    pub source: Vec<PathBuf>,
    /// Its translations, line for line
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, num_args = 1..)]
    pub target: Vec<PathBuf>,
    /// Text with a source, a tab and its target on each line
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, num_args = 1..)]
    pub tsv: Vec<PathBuf>,
    /// TMX, XLIFF, CSV, TSV, JSON Lines or Parquet, by its extension; the languages or --columns pick its sides
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, num_args = 1..)]
    pub corpus: Vec<PathBuf>,
    /// A folder of the TensorFlow Model Garden's TFRecord shards, of which those named *train* are read
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["source", "target", "tsv", "corpus", "weights", "tags"])]
    pub data_dir: Option<PathBuf>,
    /// How often an epoch holds each pair, such as 2 or 0.5: one for each --source file, then each --tsv and --corpus file
    #[arg(long, value_name = "X", num_args = 1.., value_parser = weight)]
    pub weights: Vec<f64>,
    /// Draw from each file by its size to the power of one over this, so that 5 favours small ones [default: 1]
    #[arg(long, value_name = "X", value_parser = temperature)]
    pub mixing_temperature: Option<f64>,
    /// A token such as '<BT>', or several such as '<2de> <BT>', to put before each source, or `none`: one for each file, like --weights
    #[arg(long, value_name = "TOKEN", num_args = 1.., value_parser = tag)]
    pub tags: Vec<String>,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Text")]
pub struct TextFlags {
    #[arg(help = format!(
        "The size of the joint BPE to learn [default: {DEFAULT_VOCAB_SIZE}]; with --ids, one more than the \
         largest id"
    ))]
    #[arg(long, value_name = "N", value_parser = count(2, ModelSpec::MAX_VOCAB_SIZE))]
    pub vocab_size: Option<usize>,
    /// Use this tokenizer.json, SentencePiece model or subtoken vocabulary of the Model Garden, or this model's tokenizer
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath, conflicts_with_all = ["vocab_size", "ids"])]
    pub vocab_file: Option<PathBuf>,
    /// Lines are token ids, separated by spaces
    #[arg(long, conflicts_with_all = ["tags", "reserved_tokens"], conflicts_with_all = FOR_TEXT)]
    pub ids: bool,
    /// Tokens such as '<2de>' or '{0}' that are never split, wherever text holds them; --tags are reserved anyway
    #[arg(long, value_name = "TOKEN", num_args = 1.., value_parser = reserved_token, conflicts_with = "data_dir")]
    pub reserved_tokens: Vec<String>,
    /// Give new ids to these languages, tags or signs, which the tokenizer of --init-from or --vocab-file lacks
    #[arg(long, value_name = "TOKEN", num_args = 1.., value_parser = added_token, conflicts_with_all = ["ids", "data_dir"])]
    pub add_tokens: Vec<String>,
    /// Drop pairs with a side of more tokens than this, EOS included [default: {}]
    #[arg(long, value_name = "TOKENS", value_parser = count(1, LENGTH_LIMIT))]
    pub max_length: Option<usize>,
    /// Drop pairs that are not valid UTF-8, instead of refusing the corpus
    #[arg(long)]
    pub skip_invalid_utf8: bool,
    /// Drop and count the records and lines that cannot be read, instead of refusing the corpus
    #[arg(long)]
    pub skip_bad_lines: bool,
    /// Drop duplicates, copies of the source, absurd length ratios, the wrong script, and what is in a test set
    #[arg(long)]
    pub clean: bool,
    #[command(flatten)]
    pub columns: ColumnFlags,
    #[command(flatten)]
    pub languages: LanguageFlags,
}

impl CorpusFlags {
    pub fn config(&self, text: &TextFlags) -> CorpusConfig {
        CorpusConfig {
            sources: self.source.clone(),
            targets: self.target.clone(),
            tsv: self.tsv.clone(),
            corpora: self.corpus.clone(),
            sides: text.columns.sides(&text.languages),
            data_dir: self.data_dir.clone(),
            weights: self.weights.clone(),
            mixing_temperature: self.mixing_temperature,
            tags: tags_or_none(&self.tags),
            reserved_tokens: text.reserved_tokens.clone(),
            vocab_file: text.vocab_file.clone(),
            added_tokens: text.add_tokens.clone(),
            languages: text.languages.languages(),
            ids: text.ids,
            skip_invalid_utf8: text.skip_invalid_utf8,
            skip_bad_lines: text.skip_bad_lines,
            cleaning: if text.clean { Cleaning::On } else { Cleaning::Off },
            test_sentences: Default::default(),
        }
    }
}

fn weight(text: &str) -> Result<f64, String> {
    let weight = text.parse().ok().filter(|&weight| weight > 0.0 && weight <= MAX_WEIGHT as f64);
    weight.ok_or(format!("expected a number above 0, up to {MAX_WEIGHT}"))
}

fn temperature(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|temperature| (0.1..=1000.0).contains(temperature))
        .ok_or("expected a number from 0.1 to 1000".into())
}

pub fn tag(text: &str) -> Result<String, String> {
    if text != "none" {
        text.split(' ').try_for_each(|token| reserved_token(token).map(drop)).map_err(|error| error + ", or `none`")?;
    }
    Ok(text.into())
}

pub fn tags_or_none(tags: &[String]) -> Vec<Option<String>> {
    tags.iter().map(|tag| (tag != "none").then(|| tag.clone())).collect()
}

/// A token of letters and digits alone would be cut out of every word that holds them.
fn reserved_token(text: &str) -> Result<String, String> {
    if text.chars().all(char::is_alphanumeric) || text.contains(is_invisible) || ["<pad>", "<EOS>"].contains(&text) {
        return Err(
            "expected a token with a sign and no spaces, such as '<BT>' or '%s', other than <pad> and <EOS>".into()
        );
    }
    Ok(text.into())
}

fn added_token(text: &str) -> Result<String, String> {
    if text.is_empty() || text.contains(is_invisible) {
        return Err("expected a token with no spaces, such as gsw_Latn or '<BT>'".into());
    }
    Ok(text.into())
}

fn is_invisible(character: char) -> bool {
    character.is_whitespace() || character.is_control() || character == '\u{feff}'
}
