use lockstep_graph::DType;
use lockstep_graph::ops::{AdvanceBeams, BeamRows, TopCandidates};

use super::{Lowering, Module, RowsOf, WARP, arguments, threads_for};

fn module() -> Module {
    Module::new("search.cu", DType::F32)
        .with("MAX_BEAM_SIZE", AdvanceBeams::MAX_BEAM_SIZE)
        .with("NOT_A_NUMBER", AdvanceBeams::NOT_A_NUMBER as usize)
        .with("CACHE_FULL", AdvanceBeams::CACHE_FULL as usize)
}

impl Lowering<'_> {
    pub(super) fn top_candidates(&mut self, op: &TopCandidates) {
        let TopCandidates { banned_logit, positions, eos_id, min_length, ids, log_probabilities, .. } = *op;
        // No vocabulary reaches this id.
        let excluded_id = op.excluded_id.unwrap_or(u32::MAX);
        let count = self.columns(ids);
        let rest = arguments![banned_logit, positions, excluded_id, eos_id, min_length, count, ids, log_probabilities];
        self.launch_on_logits(module(), "top_candidates", op.logits, op.vocabulary, rest);
    }

    pub(super) fn advance_beams(&mut self, op: &AdvanceBeams) {
        let AdvanceBeams { candidate_ids, candidate_log_probabilities, limits, alive, finished, failed, .. } = *op;
        let BeamRows { count, ids, positions, slots, spans, lineage, cache_shape, .. } = op.rows;
        assert!(!op.prunes, "a loop's shape buckets only become smaller");
        let sentences = RowsOf(limits);
        let beam_size = self.columns(candidate_ids) / 2;
        let max_length = self.columns(lineage);
        let arguments = arguments![
            candidate_ids,
            candidate_log_probabilities,
            limits,
            sentences,
            beam_size,
            max_length,
            op.eos_id,
            op.options,
            positions,
            cache_shape,
            spans,
            lineage,
            alive,
            finished,
            failed
        ];
        self.launch(module(), "advance_beams", [self.rows(limits), 1], arguments).threads = WARP;
        let arguments =
            arguments![alive.ids, alive.lengths, sentences, beam_size, max_length, spans, ids, positions, slots, count];
        self.launch(module(), "pack_beam_rows", [1, 1], arguments).threads = threads_for(self.rows(limits), 1024);
    }
}
