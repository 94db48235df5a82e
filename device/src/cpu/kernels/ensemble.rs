use bytemuck::{cast_slice, cast_slice_mut};
use lockstep_graph::ops::{MixLogits, ScoreLogits, Scores, SmoothedLabel};

use super::Kernels;
use crate::cpu::simd::{Isa, exp, inlined, lane_max, lane_sum, vectorized};

impl Kernels<'_> {
    pub(super) fn mix_logits(&mut self, op: &MixLogits) {
        let Self { level, operands, .. } = *self;
        let logits = operands.matrix(op.logits).columns_in(0..op.vocabulary);
        self.team.for_each(operands.matrix_mut(op.mixture).bands(1), |mut band, _| {
            let own = cast_slice(logits.row(band.row_range().start).bytes);
            mix(level, cast_slice_mut(band.piece_mut(0, 0, op.vocabulary).bytes), op.members as f32, own);
        });
    }

    pub(super) fn score_logits(&mut self, op: &ScoreLogits) {
        let Self { level, operands, .. } = *self;
        let logits = operands.matrix(op.logits).columns_in(0..op.vocabulary);
        let labels = operands.slice::<u32>(op.labels);
        let smoothed = SmoothedLabel::new(op.smoothing, op.vocabulary);
        self.team.for_each((0..logits.rows()).zip(operands.slice_mut::<Scores>(op.scores)), |(row, scores), _| {
            *scores = score(level, cast_slice(logits.row(row).bytes), labels[row] as usize, &smoothed);
        });
    }
}

#[inline(always)]
fn log_partition(isa: impl Isa, logits: &[f32]) -> f32 {
    let highest = lane_max(isa, logits, 1.0);
    highest + lane_sum(isa, logits, inlined!(|x| exp(isa, x - highest))).ln()
}

vectorized! {
    use isa;

    fn mix(mixture: &mut [f32], members: f32, logits: &[f32]) {
        let shift = log_partition(isa, mixture) - log_partition(isa, logits);
        for (mixed, logit) in mixture.iter_mut().zip(logits) {
            let lead = logit - *mixed + shift;
            // The larger term is taken out of the logarithm, so that no exponential overflows.
            let smaller = exp(isa, -lead.abs());
            let sum = if lead > 0.0 { members * smaller + 1.0 } else { members + smaller };
            *mixed += lead.max(0.0) + (sum / (members + 1.0)).ln();
        }
    }

    fn score(logits: &[f32], label: usize, smoothed: &SmoothedLabel) -> Scores {
        let shift = log_partition(isa, logits);
        let own = logits[label];
        let log_probability = own - shift;
        let of_others = lane_sum(isa, logits, inlined!(|x| x - shift)) - log_probability;
        let ahead = logits[..label].iter().filter(|&&x| x >= own).count() + logits[label..].iter().filter(|&&x| x > own).count();
        let within = |top: usize| f32::from(ahead < top && !log_probability.is_nan());
        let loss = -(smoothed.on_true_id * log_probability + smoothed.on_other_ids * of_others) - smoothed.entropy;
        Scores { loss, log_probability, top1: within(1), top5: within(5) }
    }
}
