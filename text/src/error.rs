//! What can go wrong with text, and what to do about it.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use lockstep_spec::setting::{ADD_TOKENS, DATA_DIR, RESERVED_TOKENS, VALIDATION_PAIRS, VOCAB_FILE, VOCAB_SIZE};

use crate::report::Report;

/// Each message is complete, its cause included.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {file}: {cause}")]
    Read { file: String, cause: io::Error },

    #[error("cannot write to {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },

    #[error("{file} is a damaged or truncated compressed file ({cause}); copy or download it again")]
    DamagedCompression { file: String, cause: io::Error },

    #[error(
        "{file} is bzip2, a zip archive, a tar archive, UTF-32 or compressed twice, but lockstep reads UTF-8 or UTF-16, \
         plain or in gzip, zstd or xz; unpack it with `bzip2 -d`, `unzip` or `tar -xf`, or convert it with `iconv`"
    )]
    UnsupportedFormat { file: String },

    #[error("{file} is {format}, where lines of plain text are expected; {remedy}")]
    ForeignFormat { file: String, format: &'static str, remedy: String },

    #[error("{file} is text whose lines end in CR alone; convert it with `tr '\\r' '\\n'`")]
    CarriageReturns { file: String },

    #[error("{0}")]
    BadFile(String),

    #[error("`-` is given twice, but standard input can be read only once; put one of the inputs in a file")]
    StdinTwice,

    #[error("{file}, line {line}: byte {column} (0x{byte:02X}) is not valid UTF-8; {remedy}")]
    InvalidUtf8 { file: String, line: u64, column: usize, byte: u8, remedy: String },

    #[error("{file}, line {line}: byte {column} is NUL, as in binary data or UTF-16 with no byte-order mark; {remedy}")]
    Nul { file: String, line: u64, column: usize, remedy: String },

    #[error(
        "{file} has more than {limit}, which is the limit for text that is held in memory to be scored; check that it \
         is the right file, or score a sample of it"
    )]
    TooLarge { file: String, limit: String },

    #[error("{file}, line {line}: longer than the limit of {limit} bytes; put one sentence on each line")]
    LineTooLong { file: String, line: u64, limit: usize },

    #[error(
        "the line counts differ: {first_lines} in {first}, but {second_lines} in {second}; \
         line N of one must belong to line N of the other"
    )]
    LineCounts { first: String, first_lines: u64, second: String, second_lines: u64 },

    #[error("{file}, line {line}: `{value}` {problem}")]
    BadId { file: String, line: u64, value: String, problem: String },

    #[error("{} is not a usable tokenizer.json or subtoken vocabulary: {problem}", path.display())]
    BadTokenizer { path: PathBuf, problem: String },

    #[error("{} only lists a SentencePiece model's pieces; give the .model file beside it as {VOCAB_FILE}", path.display())]
    PieceList { path: PathBuf },

    #[error("the tokenizer of {} cannot be used: {problem}", path.display())]
    BadPretrained { path: PathBuf, problem: String },

    /// A whole message.
    #[error("{0}")]
    Adapting(String),

    #[error("{file}, line {line}: {problem}")]
    BadLine { file: String, line: u64, problem: String },

    #[error("`{token}` cannot be reserved, since a token of that form stands for a byte; choose another name")]
    ReservedByte { token: String },

    #[error("{file}, line {line}: the tokenizer cannot encode this line ({problem}); use one that covers this text")]
    Untokenizable { file: String, line: u64, problem: String },

    #[error(
        "{VOCAB_SIZE} is {size}, but must be at least {least}: the 256 bytes, <pad>, <EOS> and any reserved tokens"
    )]
    VocabularyTooSmall { size: usize, least: usize },

    #[error(
        "{VALIDATION_PAIRS} {count} needs twice as many different sources of up to 1000 bytes, and the corpus has \
         {sources}; hold out fewer, or pass a test set"
    )]
    TooFewToHoldOut { count: usize, sources: usize },

    #[error("cannot learn a vocabulary: {problem}")]
    Learning { problem: String },

    #[error("no sentence pair is left to train on: {report}; {}", report.remedy())]
    NoPairs { report: Box<Report> },

    #[error("{} is not a usable encoded corpus: {problem}; delete it and run again", path.display())]
    BadCorpus { path: PathBuf, problem: String },

    #[error(
        "{} was overwritten while the job trained on it; no checkpoint has seen the new data. Restore it and resume, \
         and prepare other data in another folder",
        path.display()
    )]
    Overwritten { path: PathBuf },

    #[error("{file}, line {line}: {tabs} tabs, where one must part the source from the target; {remedy}")]
    Columns { file: String, line: u64, tabs: usize, remedy: String },

    #[error("{file}, record {record}: {problem}; the file is damaged, or is no TFRecord shard of the Model Garden")]
    BadRecord { file: String, record: u64, problem: String },

    #[error("{DATA_DIR} {}: {problem}", folder.display())]
    BadShards { folder: PathBuf, problem: String },

    #[error("{} is not a usable prepared corpus: {problem}; make it anew with `lockstep prepare`", folder.display())]
    BadStore { folder: PathBuf, problem: String },

    #[error("{} {problem}; choose another folder for the prepared corpus", folder.display())]
    FolderTaken { folder: PathBuf, problem: &'static str },

    #[error(
        "`{tag}` is not one token of this vocabulary; pass `{ADD_TOKENS} '{tag}'`, or use one that was learnt with \
         `{RESERVED_TOKENS} '{tag}'`"
    )]
    UnknownTag { tag: String },
}

impl Error {
    /// Whether the remedy is to change the command or its input, as opposed to a failure of the machine.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Read { cause, .. } => matches!(
                cause.kind(),
                ErrorKind::NotFound
                    | ErrorKind::PermissionDenied
                    | ErrorKind::IsADirectory
                    | ErrorKind::NotADirectory
                    | ErrorKind::InvalidFilename
                    | ErrorKind::InvalidInput
            ),
            Self::Write { .. } | Self::Learning { .. } | Self::BadCorpus { .. } | Self::Overwritten { .. } => false,
            _ => true,
        }
    }

    /// The line, if the fault lies in it alone and reading can go on.
    pub fn bad_line(&self) -> Option<u64> {
        match self {
            Self::InvalidUtf8 { line, .. }
            | Self::Nul { line, .. }
            | Self::BadLine { line, .. }
            | Self::BadId { line, .. }
            | Self::Untokenizable { line, .. }
            | Self::Columns { line, .. } => Some(*line),
            _ => None,
        }
    }

    pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Read { file: path.display().to_string(), cause }
    }

    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Write { path: path.to_owned(), cause }
    }
}
