//! The Transformer, its training step, scoring and beam search, written as graphs. It knows nothing of devices: it makes
//! plans, and says what the host must write before running them.
//!
//! These items are internal to lockstep and may change in any release.

// A wildcard would let a new op or activation through without a decision.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod batch;
mod cost;
pub mod decode;
pub mod ensemble;
mod forward;
mod inference;
pub mod optimizer;
mod positions;
mod replicas;
pub mod scoring;
mod techniques;
pub mod training;
mod transformer;
pub mod weights;

pub use batch::Feed;
pub use inference::inference_plan;
pub use positions::{position_encodings, position_feed};
pub use techniques::activation_type;
pub use weights::STAGE_WEIGHTS;
