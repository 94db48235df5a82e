use lockstep_graph::DType;
use lockstep_graph::ops::{MixLogits, ScoreLogits, SmoothedLabel};

use super::{Lowering, Module, arguments};

fn module() -> Module {
    Module::new("ensemble.cu", DType::F32)
}

impl Lowering<'_> {
    pub(super) fn mix_logits(&mut self, op: &MixLogits) {
        let members = op.members as f32;
        self.launch_on_logits(module(), "mix_logits", op.logits, op.vocabulary, arguments![members, op.mixture]);
    }

    pub(super) fn score_logits(&mut self, op: &ScoreLogits) {
        let SmoothedLabel { on_true_id, on_other_ids, entropy } = SmoothedLabel::new(op.smoothing, op.vocabulary);
        let arguments = arguments![op.labels, on_true_id, on_other_ids, entropy, op.scores];
        self.launch_on_logits(module(), "score_logits", op.logits, op.vocabulary, arguments);
    }
}
