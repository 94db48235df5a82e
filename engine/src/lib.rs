//! Translating and scoring with a trained model: text in, text out.
//!
//! ```no_run
//! use lockstep_engine::{Backend, DeviceOptions, Model, ScorerOptions, SearchRequest};
//!
//! # fn main() -> Result<(), lockstep_engine::Error> {
//! let model = Model::load("run".as_ref())?;
//! let backend = Backend::choose(&DeviceOptions::default())?;
//!
//! let mut translator = model.translator(&backend, model.search(&SearchRequest::default())?)?;
//! let best = &translator.translate(&["Two dogs play."])?[0][0];
//!
//! let mut scorer = model.scorer(&backend, ScorerOptions::default())?;
//! let score = scorer.score(&[["Two dogs play.", &best.text]])?[0];
//! println!("{} ({})", best.text, score.log_probability);
//! # Ok(())
//! # }
//! ```
//!
//! A [`Model`] reads its weights and its vocabulary once, for any number of [`Translator`]s and [`Scorer`]s. Each of
//! those has its own memory on the device, and may be sent to another thread. Nothing here exits, sets an environment
//! variable or starts a process. Warnings go to `tracing`.
//!
//! **This API may still change in any release.** The modules below it are for lockstep's other crates.

pub mod backend;
pub mod description;
pub mod devices;
mod error;
pub mod fallbacks;
pub mod inspect;
pub mod line_encoder;
mod model;
pub mod paragraph;
pub mod profile;
pub mod runners;
mod scorer;
pub mod sentences;
mod translator;
pub mod vocabulary;
pub mod weights;

pub use backend::Backend;
pub use devices::{DeviceChoice, DeviceOptions};
pub use error::{Error, Workload};
pub use lockstep_spec::{
    DecodeOptions, Languages, PairScore, Precision, Sampling, ScorerOptions, SearchRequest, TranslatorOptions,
};
pub use model::Model;
pub use scorer::Scorer;
pub use sentences::Translation;
pub use translator::{Translator, check_options};
