use serde::{Deserialize, Serialize};

use crate::ModelSpec;

/// Models that predict by the mean of their probabilities. Most have just one member.
///
/// The members have one vocabulary and the same quantization, and may differ in all else.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ensemble(Vec<ModelSpec>);

impl Ensemble {
    pub const MAX_MEMBERS: usize = 32;

    /// # Panics
    /// If there is no member.
    pub fn new(members: Vec<ModelSpec>) -> Self {
        assert!(!members.is_empty(), "an ensemble needs a member");
        Self(members)
    }

    pub fn members(&self) -> &[ModelSpec] {
        &self.0
    }

    /// It stands for all in what they share.
    pub fn first(&self) -> ModelSpec {
        self.0[0]
    }

    /// `length`, or less if a member has fewer positions.
    pub fn within_positions(&self, length: usize) -> usize {
        self.0.iter().fold(length, |length, member| member.within_positions(length))
    }
}

impl From<ModelSpec> for Ensemble {
    fn from(model: ModelSpec) -> Self {
        Self(vec![model])
    }
}
