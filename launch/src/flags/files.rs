//! The flags of the commands that only read and write files.

use std::collections::HashMap;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use lockstep_model::training::Pass;
use lockstep_text::BleuTokenizer;

use super::languages::{ColumnFlags, LanguageFlags};

#[derive(Args)]
pub struct ExportFlags {
    /// A model's folder, hf://ORG/NAME, or a run's folder for its newest good checkpoint
    #[arg(long, value_name = "MODEL")]
    pub model: PathBuf,
    /// What to write
    #[arg(long, value_enum)]
    pub format: ExportFormat,
    /// The folder to make
    #[arg(long, value_name = "FOLDER")]
    pub output: PathBuf,
    #[command(flatten)]
    pub languages: LanguageFlags,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ExportFormat {
    /// A lockstep model whose weight matrices are int8, with an fp32 scale per row
    Int8,
    /// A CTranslate2 model in fp32
    Ctranslate2,
    /// A CTranslate2 model with the same quantized weights as the format `int8`
    Ctranslate2Int8,
    /// A model for Hugging Face's transformers
    Huggingface,
}

#[derive(Args)]
pub struct InspectFlags {
    /// A model's folder, hf://ORG/NAME, or a run's folder for its checkpoints and its newest good model
    #[arg(long, value_name = "MODEL")]
    pub model: PathBuf,
    /// Show a training step's graph after this pass, with its memory plan on this CPU, instead
    #[arg(long, value_parser = pass(), value_name = "PASS", conflicts_with = "json")]
    pub graph: Option<Pass>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

fn pass() -> impl TypedValueParser<Value = Pass> {
    const PASSES: [(&str, Pass); 7] = [
        ("model", Pass::Model),
        ("batch-norm", Pass::BatchNorm),
        ("quantize", Pass::Quantize),
        ("precision", Pass::Precision),
        ("gradients", Pass::Gradients),
        ("buckets", Pass::Buckets),
        ("staging", Pass::Staging),
    ];
    PossibleValuesParser::new(PASSES.map(|(name, _)| name)).map(|name| HashMap::from(PASSES)[name.as_str()])
}

#[derive(Args)]
pub struct DownloadFlags {
    /// multi30k or wmt14, both English-German, or a .toml file that describes another
    #[arg(value_name = "CORPUS")]
    pub corpus: PathBuf,
    /// Where the text and its archives go [default: data/CORPUS]
    #[arg(long, value_name = "FOLDER")]
    pub output: Option<PathBuf>,
    /// Fetch each archive from URL/NAME instead of its own host
    #[arg(long, value_name = "URL")]
    pub mirror: Option<String>,
}

#[derive(Args)]
pub struct BleuFlags {
    /// The translations, one a line or in WMT's SGML, XML or JSON Lines; `-` is standard input
    #[arg(long, value_name = "FILE")]
    pub translation: PathBuf,
    /// The references, line for line; each further file gives every sentence one more
    #[arg(long, value_name = "FILE", num_args = 1.., required = true)]
    pub reference: Vec<PathBuf>,
    /// Another system's translations, to test by paired bootstrap whether the two differ by more than chance
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// How BLEU cuts words: 13a, intl, zh, char or none
    #[arg(long, value_name = "NAME", default_value_t)]
    pub tokenize: BleuTokenizer,
    /// Ignore case in BLEU
    #[arg(long)]
    pub lowercase: bool,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    /// The source's language, in a file that has several
    #[arg(long, value_name = "CODE", help_heading = "Languages")]
    pub source_lang: Option<String>,
    /// The references' language, in a file that has several
    #[arg(long, value_name = "CODE", help_heading = "Languages")]
    pub target_lang: Option<String>,
    #[command(flatten)]
    pub columns: ColumnFlags,
}
