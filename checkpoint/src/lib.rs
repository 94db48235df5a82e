//! Models and runs on disk. This crate owns the MODEL folder and every name in a RUN folder, and knows nothing of what
//! the tensors mean. Its Rust items are internal to lockstep, with no stability promise.
//!
//! ```text
//! RUN/lock                          held while a job trains here
//! RUN/status.json                   whether the run has finished
//! RUN/*.jsonl, RUN/tensorboard/     its logs
//! RUN/best/                         a copy of the MODEL with the best score
//! RUN/checkpoints/step-<number>/
//!     config.json                   a MODEL ...
//!     model.safetensors
//!     tokenizer.json                (optional)
//!     optimizer.safetensors         ... with what training needs to go on ...
//!     trainer.json
//!     manifest.json                 ... and the size and checksum of each file
//! ```

mod best;
mod checkpoint;
mod choices;
mod error;
pub mod huggingface;
mod input;
mod layout;
mod lock;
mod lora;
mod manifest;
mod metrics;
mod model;
mod new_folder;
mod ownership;
mod ranking;
mod retention;
mod run;
mod score;
mod status;
mod tensorboard;
mod tensors;
mod translations;
mod writer;

pub use checkpoint::{Checkpoint, Contents, Format, TrainerState};
pub use choices::CHOICES_HEADING;
pub use error::Error;
pub use layout::{RENDEZVOUS_PREFIX, SCORES};
pub use lock::RunLock;
pub use metrics::{Event, Log, Metrics, Timing, TrainEvent, json_line};
pub use model::{Model, save_model};
pub use new_folder::{check_new_folder, save_folder};
pub use ownership::{is_foreign_score_log, model_files, model_owning};
pub use ranking::{Criterion, Ranking};
pub use retention::SavedSteps;
pub use run::{Health, Run};
pub use score::{Likelihood, Score, ScoreSettings};
pub use status::{Reason, Status};
pub use tensors::{Elements, SCALES_SUFFIX, Storable, Tensor, Tensors, read_tensors};
pub use translations::{TranslationsFile, translations_file, translations_in, write_translations};
pub use writer::Writer;
