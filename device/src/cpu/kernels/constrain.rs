use bytemuck::cast_slice_mut;
use lockstep_graph::ops::ConstrainLogits;

use super::Kernels;

const ROWS_PER_TASK: usize = 16;

impl Kernels<'_> {
    pub(super) fn constrain_logits(&mut self, op: &ConstrainLogits) {
        let operands = self.operands;
        let [positions, slots, history, limits] =
            [op.positions, op.slots, op.history, op.limits].map(|id| operands.slice::<u32>(id));
        let max_length = operands.value(op.history).shape.columns;
        let beam_size = history.len() / max_length / limits.len();
        let forced_first = op.forced_first.map(|id| operands.slice::<u32>(id));
        let results = operands.slice_mut::<f32>(op.banned_logit).chunks_mut(ROWS_PER_TASK);
        self.team.for_each(
            operands.matrix_mut(op.logits).bands(ROWS_PER_TASK).zip(results),
            |(mut band, results), _| {
                for (row, whole_row) in band.row_range().enumerate() {
                    let slot = slots[whole_row] as usize;
                    let so_far = &history[slot * max_length..][..positions[whole_row] as usize];
                    let logits = cast_slice_mut(band.piece_mut(row, 0, op.vocabulary).bytes);
                    let sentence = slot / beam_size;
                    let first = forced_first.map(|ids| ids[sentence]);
                    results[row] = constrain(op, logits, so_far, limits[sentence] as usize, first);
                }
            },
        );
    }
}

/// Returns the logit that stands for the banned ones.
fn constrain(op: &ConstrainLogits, logits: &mut [f32], so_far: &[u32], limit: usize, forced_first: Option<u32>) -> f32 {
    let position = so_far.len();
    let forced_eos = (op.forces_eos && position + 1 == limit).then_some(op.eos_id);
    if let Some(forced) = forced_eos.or(forced_first.filter(|_| position == 0)) {
        logits.fill(f32::NEG_INFINITY);
        logits[forced as usize] = 0.0;
        return f32::NEG_INFINITY;
    }

    let id_at = |place: usize| if place == 0 { op.start_id } else { so_far[place - 1] };
    let before = op.ngram_size.saturating_sub(1);
    let starts = if op.ngram_size == 0 { 0 } else { (position + 1).saturating_sub(before) };
    let is_repeated = |&start: &usize| (0..before).all(|at| id_at(start + at) == id_at(position + 1 - before + at));
    let repeats = (0..starts).filter(is_repeated).map(|start| id_at(start + before));
    let too_early = (position < op.min_length).then_some(op.eos_id);
    let banned = repeats.chain(op.banned_id).chain(too_early);
    banned
        .fold(f32::NEG_INFINITY, |sum, id| log_add(sum, std::mem::replace(&mut logits[id as usize], f32::NEG_INFINITY)))
}

/// `ln(e^a + e^b)`
fn log_add(a: f32, b: f32) -> f32 {
    if b == f32::NEG_INFINITY { a } else { a.max(b) + (1.0 + (-(a - b).abs()).exp()).ln() }
}
