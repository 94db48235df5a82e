use lockstep_graph::DType;
use lockstep_graph::ops::SampleCandidate;

use super::{Lowering, Module, arguments};

impl Lowering<'_> {
    pub(super) fn sample_candidate(&mut self, op: &SampleCandidate) {
        let rows = arguments![op.banned_logit, op.positions, op.slots, op.keys];
        let draw = arguments![op.temperature, op.top_k, op.top_p, op.filler_id, op.ids, op.log_probabilities];
        let module = Module::new("sample.cu", DType::F32);
        self.launch_on_logits(module, "sample_candidate", op.logits, op.vocabulary, &[&rows[..], draw].concat());
    }
}
