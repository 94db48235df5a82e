use std::ops::RangeInclusive;
use std::path::PathBuf;

use lockstep_spec::setting::{
    BATCH_SIZE, BEAM_SIZE, CPU_INSTRUCTIONS, DECODE_BATCH_SIZE, DEVICE, EVAL_DEVICE, IDS, MAX_LENGTH, MICRO_BATCH_SIZE,
    MODEL, N_BEST, NORM, SHARE_GPUS, TARGET_LANG, THREADS, TIMEOUT, WORKERS,
};
use lockstep_spec::{Ensemble, Precision, Setting};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {problem}; check that the two files belong together", file.display())]
    OtherTensors { file: PathBuf, problem: String },

    #[error("{tensor} of {} is not finite; {remedy}", model.display())]
    NotFinite { tensor: String, model: PathBuf, remedy: &'static str },

    #[error("{} has no tokenizer.json; pass {IDS} and give token ids", model.display())]
    NoTokenizer { model: PathBuf },

    #[error("{} has {tokens} tokens and the model only {vocab_size}; use the tokenizer it was trained with", file.display())]
    TooManyTokens { file: PathBuf, tokens: usize, vocab_size: usize },

    #[error(
        "{} has the pad and eos ids {found:?}, but the model has {wanted:?}; use the tokenizer it was trained with",
        file.display()
    )]
    SpecialIds { file: PathBuf, found: [u32; 2], wanted: [u32; 2] },

    #[error("{} has no tokenizer, which would know its languages; leave out {TARGET_LANG}", model.display())]
    NoLanguageIds { model: PathBuf },

    #[error("{} and {} cannot form an ensemble, since they differ in their {difference}", first.display(), other.display())]
    UnlikeModels { first: PathBuf, other: PathBuf, difference: &'static str },

    #[error("{MODEL} names {count} models, and an ensemble has at most {}; take fewer", Ensemble::MAX_MEMBERS)]
    TooManyModels { count: usize },

    #[error("the model cannot translate: {0}; mend its generation_config.json")]
    GenerationSettings(String),

    #[error("this processor has no `{name}` instructions; {CPU_INSTRUCTIONS} can be {available}")]
    Instructions { name: String, available: String },

    #[error("{CPU_INSTRUCTIONS} is for {DEVICE} cpu; remove one of them")]
    InstructionsForGpu,

    #[error("{DEVICE} cuda cannot be used: {reason}")]
    NoGpu { reason: String },

    #[error("{cause}; {}", workload.remedy())]
    TooLarge { cause: lockstep_device::Error, workload: Workload },

    #[error(
        "{BEAM_SIZE} {beam_size} needs a vocabulary of at least {needed}, and the model's has {found}; lower {BEAM_SIZE}"
    )]
    BeamTooWide { beam_size: usize, needed: usize, found: usize },

    #[error("{N_BEST} {n_best} is more than {BEAM_SIZE} {beam_size}; raise {BEAM_SIZE}")]
    BeamTooNarrow { n_best: usize, beam_size: usize },

    #[error("{setting} is {value}; it must be from {} to {}", limits.start(), limits.end())]
    OutOfRange { setting: Setting, value: usize, limits: RangeInclusive<usize> },

    #[error("{file} line {line}: the model's scores are NaN; {}", nan_remedy(*precision))]
    NotANumber { file: String, line: u64, precision: Precision },

    #[error("internal error in the graph: {0}")]
    Graph(#[from] lockstep_graph::Error),

    #[error("{0}{remedy}", remedy = device_remedy(.0))]
    Device(#[from] lockstep_device::Error),

    #[error(transparent)]
    Checkpoint(#[from] lockstep_checkpoint::Error),

    #[error(transparent)]
    Text(#[from] lockstep_text::Error),
}

impl Error {
    pub(crate) fn check_range(setting: Setting, value: usize, limits: RangeInclusive<usize>) -> Result<(), Self> {
        if limits.contains(&value) { Ok(()) } else { Err(Self::OutOfRange { setting, value, limits }) }
    }

    /// Whether the fault lies in one line alone, so that the others can still be answered.
    pub fn is_of_one_line(&self) -> bool {
        matches!(self, Self::NotANumber { .. }) || matches!(self, Self::Text(error) if error.bad_line().is_some())
    }

    /// Whether the caller's settings or files are at fault, rather than the model or the machine.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::NotANumber { .. } | Self::Graph(_) | Self::Device(_) => false,
            Self::Checkpoint(error) => error.is_bad_input(),
            Self::Text(error) => error.is_bad_input(),
            _ => true,
        }
    }
}

/// What a plan that did not fit was for.
#[derive(Clone, Copy, Debug)]
pub enum Workload {
    Training,
    /// Training that takes a worker's whole share of the batch at once.
    BatchNormTraining,
    Search,
    Scoring,
}

impl Workload {
    fn remedy(self) -> String {
        match self {
            Self::Training => format!("lower {MICRO_BATCH_SIZE}, {WORKERS} or the model's sizes"),
            Self::BatchNormTraining => format!(
                "{NORM} batch takes a worker's share at once; lower {BATCH_SIZE}, or pass {MICRO_BATCH_SIZE} to accept \
                 statistics over smaller parts"
            ),
            Self::Search => format!("lower {DECODE_BATCH_SIZE}, {BEAM_SIZE} or {MAX_LENGTH}"),
            Self::Scoring => format!("lower {MAX_LENGTH}"),
        }
    }
}

fn nan_remedy(precision: Precision) -> &'static str {
    match precision {
        Precision::Fp16 => "fp16 may have overflowed, so try decoding in fp32",
        _ => "its training has probably diverged, so try an earlier checkpoint",
    }
}

/// Devices and collectives know nothing of settings, so the ones that would help are added here.
fn device_remedy(error: &lockstep_device::Error) -> String {
    use lockstep_collective::Error::{NcclTimeout, WorkerCount};
    use lockstep_device::Error::{Collective, GpuTaken, Thread, Timeout};
    match error {
        Thread(_) => format!("; lower {THREADS}"),
        Timeout(_) | Collective(NcclTimeout { .. }) => format!("; {TIMEOUT} allows longer"),
        Collective(WorkerCount { .. }) => format!("; change {WORKERS}"),
        GpuTaken { .. } => format!(
            ". Give each worker a GPU of its own, leave out {SHARE_GPUS}, and evaluate with {EVAL_DEVICE} cpu or on a \
             GPU that does not train"
        ),
        _ => String::new(),
    }
}
