//! Ways to decode a translation from a model.

pub mod beam;
mod candidates;
