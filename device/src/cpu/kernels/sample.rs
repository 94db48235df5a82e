use bytemuck::cast_slice;
use lockstep_graph::ops::SampleCandidate;

use super::Kernels;
use crate::cpu::simd::{exp, inlined, lane_max, lane_sum, vectorized};

impl Kernels<'_> {
    pub(super) fn sample_candidate(&mut self, op: &SampleCandidate) {
        let Self { level, operands, .. } = *self;
        let logits = operands.matrix(op.logits).columns_in(0..op.vocabulary);
        let [positions, slots] = [op.positions, op.slots].map(|id| operands.slice::<u32>(id));
        let keys = operands.slice::<[u32; 2]>(op.keys);
        let banned_logits = operands.slice::<f32>(op.banned_logit);
        let results = operands.slice_mut::<[u32; 2]>(op.ids).iter_mut();
        let results = results.zip(operands.slice_mut::<[f32; 2]>(op.log_probabilities));
        self.team.for_each((0..logits.rows()).zip(results), |(row, (ids, scores)), mut scratch| {
            let logits: &[f32] = cast_slice(logits.row(row).bytes);
            let weights = &mut scratch.take(op.vocabulary)[..op.vocabulary];
            let log_partition = weigh(level, logits, banned_logits[row], op.temperature, weights);
            let least = least_weight(level, weights, op.top_k, op.top_p);
            let id = draw(weights, least, SampleCandidate::row_key(keys[slots[row] as usize], positions[row]));
            *ids = [id, op.filler_id];
            *scores = [logits[id as usize] - log_partition, f32::NEG_INFINITY];
        });
    }
}

vectorized! {
    use isa;

    /// Fills `weights`, and returns the log of the softmax's denominator.
    fn weigh(logits: &[f32], banned: f32, temperature: f32, weights: &mut [f32]) -> f32 {
        let highest = lane_max(isa, logits, 1.0);
        weights.iter_mut().zip(logits).for_each(|(weight, logit)| *weight = exp(isa, (logit - highest) / temperature));
        let highest = highest.max(banned);
        highest + (lane_sum(isa, logits, inlined!(|x| exp(isa, x - highest))) + exp(isa, banned - highest)).ln()
    }

    /// The lightest weight that top-k and top-p keep.
    fn least_weight(weights: &[f32], top_k: usize, top_p: f32) -> f32 {
        let count = inlined!(|least: f32| lane_sum(isa, weights, inlined!(|w| if w >= least { 1.0 } else { 0.0 })));
        let mass = inlined!(|least: f32| lane_sum(isa, weights, inlined!(|w| if w >= least { w } else { 0.0 })));
        let least = if top_k > 0 { highest_reaching(top_k as f32, count) } else { 0.0 };
        if top_p < 1.0 { highest_reaching(top_p * mass(least), mass) } else { least }
    }
}

/// The highest threshold in [0, 1] whose `total` reaches `goal`, a bit at a time. Such floats order as their bits do.
#[inline(always)]
fn highest_reaching(goal: f32, total: impl Fn(f32) -> f32) -> f32 {
    let mut bits = 0;
    for bit in (0..30).rev() {
        if total(f32::from_bits(bits | 1 << bit)) >= goal {
            bits |= 1 << bit;
        }
    }
    f32::from_bits(bits)
}

fn draw(weights: &[f32], least: f32, key: u64) -> u32 {
    let mut best = -1.0;
    let mut winner = 0;
    for (id, &weight) in (0..).zip(weights).filter(|&(_, &weight)| weight >= least && weight > 0.0) {
        let uniform = SampleCandidate::noise(key, id);
        // The noise is at least the uniform, which spares nearly all ids the logarithm.
        if weight >= best * uniform && weight / -(-uniform).ln_1p() > best {
            best = weight / -(-uniform).ln_1p();
            winner = id;
        }
    }
    winner
}
