//! The flags of the commands that use a trained model.

use std::path::PathBuf;

use clap::{ArgAction, Args};
use lockstep_model::decode::beam::MAX_BEAM_SIZE;
use lockstep_spec::{LENGTH_LIMIT, Metric, Precision, ScorerOptions, TranslatorOptions};

use super::hardware::{ClusterFlags, DeviceFlags, WorkerFlags};
use super::languages::{ColumnFlags, FOR_TEXT, LanguageFlags};
use super::search::{DecodeFlags, SamplingFlags, SearchFlags, TestSetFlags};
use super::values::{choice, count, fp32, fraction};

#[derive(Args, Clone)]
pub struct TranslateFlags {
    /// A model's folder, hf://ORG/NAME, or a run's folder for its newest good checkpoint; several form an ensemble
    #[arg(long, value_name = "MODEL", num_args = 1.., action = ArgAction::Set, required = true)]
    pub model: Vec<PathBuf>,
    /// One sentence a line, plain or compressed [default: standard input]
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// Gets line N for line N of the input; compressed if it ends in .gz [default: standard output]
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Read and write token ids, separated by spaces
    #[arg(long, conflicts_with_all = FOR_TEXT)]
    pub ids: bool,
    /// Write a JSON object a line, with each hypothesis's text, ids and score
    #[arg(long)]
    pub json: bool,
    /// The most hypotheses for a line, or its samples; more than 1 needs --json
    #[arg(long, value_name = "N", default_value_t = TranslatorOptions::default().n_best, value_parser = count(1, MAX_BEAM_SIZE))]
    pub n_best: usize,
    /// Time each op of the first batch's encoder and of one of its decoding steps, and log the times
    #[arg(long)]
    pub profile: bool,
    /// Translate each sentence of a line by itself, and join them with the line's own spacing
    #[arg(long, conflicts_with = "ids")]
    pub split_sentences: bool,

    #[command(flatten)]
    pub bulk: BulkFlags,
    #[command(flatten)]
    pub search: SearchFlags,
    #[command(flatten)]
    pub decode: DecodeFlags,
    #[command(flatten)]
    pub sampling: SamplingFlags,
    #[command(flatten)]
    pub languages: LanguageFlags,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    pub workers: WorkerFlags,
    #[command(flatten)]
    pub cluster: ClusterFlags,
}

#[derive(Args, Clone)]
pub struct EvalFlags {
    /// A model's folder, hf://ORG/NAME, or a run's folder for its newest good checkpoint; several form an ensemble
    #[arg(long, value_name = "MODEL", num_args = 1.., action = ArgAction::Set, required = true)]
    pub model: Vec<PathBuf>,
    /// Score every checkpoint of the run
    #[arg(long)]
    pub all: bool,
    /// Score every checkpoint as it appears, until the run has finished
    #[arg(long, conflicts_with = "all")]
    pub watch: bool,
    /// Where scores and translations are kept [default: RUN/eval with --all or --watch, else nowhere]
    #[arg(long, value_name = "FOLDER")]
    pub output_dir: Option<PathBuf>,
    /// Lines are token ids, separated by spaces
    #[arg(long, conflicts_with_all = FOR_TEXT)]
    pub ids: bool,
    /// Print a JSON object for each score
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub test_sets: TestSetFlags,
    #[command(flatten)]
    pub columns: ColumnFlags,
    /// For the loss [default: what the checkpoint was trained with, or {}]
    #[arg(long, value_name = "RATE", value_parser = fp32(fraction))]
    pub label_smoothing: Option<f32>,
    #[command(flatten)]
    pub search: SearchFlags,
    #[command(flatten)]
    pub decode: DecodeFlags,
    #[command(flatten)]
    pub languages: LanguageFlags,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    pub workers: WorkerFlags,
    #[command(flatten)]
    pub cluster: ClusterFlags,
}

#[derive(Args, Clone)]
pub struct ScoreFlags {
    /// A model's folder, hf://ORG/NAME, or a run's folder for its newest good checkpoint; several form an ensemble
    #[arg(long, value_name = "MODEL", num_args = 1.., action = ArgAction::Set, required = true)]
    pub model: Vec<PathBuf>,
    /// One sentence a line, plain or compressed; `-` is standard input
    #[arg(long, value_name = "FILE")]
    pub source: Option<PathBuf>,
    /// The translations to score, line for line
    #[arg(long, value_name = "FILE")]
    pub target: Option<PathBuf>,
    /// Instead of those two, a sentence, a tab and its translation on each line; it is read as --source is
    #[arg(long, value_name = "FILE", conflicts_with_all = ["source", "target"])]
    pub tsv: Option<PathBuf>,
    /// Or TMX, XLIFF, CSV, TSV, JSON Lines or Parquet, with a score for each record
    #[arg(long, value_name = "FILE", conflicts_with_all = ["source", "target", "tsv"])]
    pub corpus: Option<PathBuf>,
    /// Gets each pair's natural log-probability [default: standard output]
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Lines are token ids, separated by spaces
    #[arg(long, conflicts_with_all = FOR_TEXT)]
    pub ids: bool,
    /// Write a JSON object a line, with the target's token count too
    #[arg(long)]
    pub json: bool,
    /// A pair with a longer side scores -inf, with a warning
    #[arg(long, value_name = "TOKENS", default_value_t = ScorerOptions::default().max_length)]
    #[arg(value_parser = count(1, LENGTH_LIMIT))]
    pub max_length: usize,
    /// The type of activations and matmuls
    #[arg(long, default_value_t = ScorerOptions::default().precision, value_parser = choice::<Precision>())]
    pub dtype: Precision,

    #[command(flatten)]
    pub bulk: BulkFlags,
    #[command(flatten)]
    pub columns: ColumnFlags,
    #[command(flatten)]
    pub languages: LanguageFlags,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    pub workers: WorkerFlags,
    #[command(flatten)]
    pub cluster: ClusterFlags,
}

#[derive(Args, Clone)]
pub struct BulkFlags {
    /// Keep the lines that --output has from an earlier try, and go on after them
    #[arg(long, requires = "output")]
    pub resume: bool,
    /// Give a line that cannot be read a warning and an empty answer, and go on
    #[arg(long)]
    pub skip_bad_lines: bool,
}

#[derive(Args)]
pub struct ServeFlags {
    /// A model's folder, hf://ORG/NAME, or a run's folder for its newest good checkpoint; several form an ensemble
    #[arg(long, value_name = "MODEL", num_args = 1.., action = ArgAction::Set, required = true)]
    pub model: Vec<PathBuf>,
    /// The address to listen on; 0.0.0.0 admits other machines
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    pub host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, value_name = "N", default_value_t = 5000, value_parser = count(0, u16::MAX))]
    pub port: u16,
    /// Serve a run's best model, or its newest while it has no best, and take up each new one
    #[arg(long)]
    pub watch: bool,
    /// Translate only for clients that send one of this file's lines as `api_key`
    #[arg(long, value_name = "FILE")]
    pub api_key_file: Option<PathBuf>,
    /// How long a worker may be silent before it is replaced
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = count(1, u64::from(u32::MAX)))]
    pub timeout: u64,

    #[command(flatten)]
    pub search: SearchFlags,
    #[command(flatten)]
    pub decode: DecodeFlags,
    #[command(flatten)]
    pub languages: LanguageFlags,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    pub workers: WorkerFlags,
}

#[derive(Args)]
pub struct AverageFlags {
    /// A run, or several models
    #[arg(long, value_name = "MODEL", num_args = 1.., required = true)]
    pub model: Vec<PathBuf>,
    /// The folder to make
    #[arg(long, value_name = "FOLDER")]
    pub output: PathBuf,
    /// Take the run's newest N checkpoints [default: up to 5]
    #[arg(long, value_name = "N", value_parser = count(1usize, 200))]
    pub last: Option<usize>,
    /// Take the N that scored best during training
    #[arg(long, value_name = "N", conflicts_with = "last", value_parser = count(1usize, 200))]
    pub best: Option<usize>,
    /// What --best goes by [default: what the run went by]
    #[arg(long, value_name = "NAME", value_parser = choice::<Metric>())]
    pub best_metric: Option<Metric>,
}
