//! What a model is, how it is trained and how it decodes: plain data, with each default and each limit stated once.
//!
//! These items are internal to lockstep and may change in any release. Their JSON, which `config.json` and
//! `trainer.json` hold, is stored by users and may not.

pub mod config_file;
mod decode;
mod ensemble;
mod hardware;
mod imported;
pub mod layers;
mod model;
mod profile;
mod progress;
mod recipe;
mod run;
mod search_request;
pub mod setting;
mod variant;

pub use decode::{
    DecodeOptions, EarlyStopping, Hypothesis, PairScore, Sampling, ScorerOptions, Source, SourceOptions,
    TransformersRules, TranslatorOptions,
};
pub use ensemble::Ensemble;
pub use hardware::{CudaChoices, DeviceInfo, Gpu, Hardware, Host, Place, Processor};
pub use imported::{Family, FileBytes, Imported, Languages, OwnTokenizer, TokenizerFiles};
pub use model::{ModelSpec, Outline};
pub use profile::{OpTime, SearchProfile};
pub use progress::{Length, Metric, Progress, Retention};
pub use recipe::{
    Dropouts, LinearDecay, LossScale, OptimizerKind, OptimizerSpec, Precision, RangeTracking, Recipe, Schedule,
};
pub use run::{CorpusIdentity, RunSpec};
pub use search_request::SearchRequest;
pub use setting::Setting;
pub use variant::{
    Activation, Biases, Conventions, Norm, Padding, Positions, Quantization, SpecialTokens, Variant, WeightRanges,
    is_default,
};

/// The most tokens on either side of a sentence. Attention's scratch memory grows with its square.
pub const LENGTH_LIMIT: usize = 4096;
