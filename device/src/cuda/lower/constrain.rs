use lockstep_graph::DType;
use lockstep_graph::ops::{ConstrainLogits, Lookup};

use super::{Lowering, Module, RowsOf, arguments, threads_for};

impl Lowering<'_> {
    pub(super) fn constrain_logits(&mut self, op: &ConstrainLogits) {
        let ConstrainLogits { logits, vocabulary, positions, slots, history, limits, .. } = *op;
        let banned_id = op.banned_id.unwrap_or(Lookup::NO_ID);
        let beam_size = self.rows(history) / self.graph[limits].shape.capacity();
        let place = arguments![logits, RowsOf(logits), vocabulary, self.columns(logits), positions, slots];
        let search = arguments![history, self.columns(history), limits, beam_size];
        let bans = arguments![banned_id, op.eos_id, op.min_length, op.ngram_size, op.start_id];
        let arguments =
            [&place[..], search, bans, arguments![op.forced_first, op.forces_eos, op.banned_logit]].concat();
        let module = Module::new("constrain.cu", DType::F32);
        self.launch(module, "constrain_logits", [self.rows(logits), 1], &arguments).threads =
            threads_for(vocabulary, 256);
    }
}
