//! The settings that messages refer to. A message holds a [`Setting`], and the front end says how its users write one:
//! the command line as a flag, and any other program as it likes.

use std::fmt::{self, Display, Formatter};
use std::sync::OnceLock;

static SPELLING: OnceLock<fn(&str) -> String> = OnceLock::new();

#[derive(Clone, Copy, Debug)]
pub struct Setting(pub(crate) &'static str);

impl Setting {
    /// Such as `batch_size`.
    pub fn key(self) -> String {
        self.0.to_lowercase()
    }

    /// From now on, this process writes each setting as `spelling` writes its [key](Self::key). Only the first call counts.
    pub fn spell_with(spelling: fn(&str) -> String) {
        SPELLING.get_or_init(|| spelling);
    }
}

impl PartialEq for Setting {
    fn eq(&self, other: &Self) -> bool {
        self.0.eq_ignore_ascii_case(other.0)
    }
}

impl Display for Setting {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match SPELLING.get() {
            Some(spelling) => f.write_str(&spelling(&self.key())),
            None => write!(f, "`{}`", self.key()),
        }
    }
}

macro_rules! settings {
    ($($name:ident)*) => {
        $(pub const $name: Setting = Setting(stringify!($name));)*

        /// So that a front end can test that it has them all.
        pub const SETTINGS: &[Setting] = &[$($name),*];
    };
}

settings! {
    ACTIVATION ADD_TOKENS ALL API_KEY_FILE AUTO BATCH_SIZE BEAM_SIZE BEST BEST_METRIC BLEU_CORPUS BLEU_EXTRA_REF
    BLEU_NAME BLEU_REF BLEU_SOURCE BLEU_TAGS BLEU_TSV CLEAN COLUMNS CORPUS CPU_INSTRUCTIONS DATA_DIR DECAY_STEPS
    DECODER_LAYERS DECODE_BATCH_SIZE DEVICE DTYPE ENCODER_LAYERS EVAL_DEVICE EVAL_DTYPE EXTRA_DECODE_LENGTH FILTER_SIZE
    FORMAT FREEZE GATED GREEDY HIDDEN_SIZE HOST IDS INITIAL_LOSS_SCALE INIT_FROM INTERFACE KEEP_BEST KEEP_CHECKPOINTS
    LAST LORA_RANK LOSS_SCALE LOSS_SCALE_GROWTH_STEPS MAX_DECODE_LENGTH MAX_LENGTH MAX_TIME METRIC_COMMAND
    MICRO_BATCH_SIZE MIN_LENGTH MODEL MODEL_DIR NORM NUM_HEADS N_BEST OUTPUT OUTPUT_DIR PATIENCE PEAK_LEARNING_RATE PORT
    POST_NORM PREPARED PROFILE QUANTIZE QUANTIZE_DECAY QUANTIZE_FREEZE QUANTIZE_START RESERVED_TOKENS SCHEDULE
    SHARE_GPUS SKIP_BAD_LINES SKIP_INVALID_UTF8 SOURCE SOURCE_LANG SOURCE_PREFIX SPLIT_SENTENCES
    STEPS_BETWEEN_CHECKPOINTS STEPS_BETWEEN_EVALS SYNTHETIC_BATCHES TAGS TARGET TARGET_LANG THREADS TIMEOUT TOKENIZE
    TRAIN_EPOCHS TRAIN_STEPS TSV VALIDATION_PAIRS VOCAB_FILE VOCAB_SIZE WARMUP_STEPS WATCH WEIGHTS WEIGHT_RANGES WORKERS
}
