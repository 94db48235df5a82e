//! Attention of one new position over the KV cache.

use std::ops::Range;

use lockstep_graph::ops::CachedAttention;

use super::Kernels;
use super::attention_head::Bias;
use crate::cpu::matrix::{Matrix, Row, RowMut};
use crate::cpu::pool::LINE;
use crate::cpu::prefetch::prefetch_piece;
use crate::cpu::simd::{dot, softmax, vectorized};

const ROWS_PER_TASK: usize = 8;

impl Kernels<'_> {
    pub(super) fn cached_attention(&mut self, op: &CachedAttention) {
        let Self { level, operands, .. } = *self;
        let projections = operands.matrix(op.projections);
        let mut cache = operands.matrix_mut(op.cache);
        let [positions, slots, lineage] = [op.positions, op.slots, op.lineage].map(|id| operands.slice::<u32>(id));
        let width = projections.columns() / 3;
        let max_length = operands.value(op.lineage).shape.columns;
        let head_dim = width / op.heads;
        let heads = Heads { head_dim, scale: op.scores.scale(head_dim), bias: self.relative_bias(op.scores, op.heads) };
        let slot_count = operands.slice::<u32>(op.cache_shape)[1] as usize;
        let entry = |position: usize, slot: u32| position * slot_count + slot as usize;

        let queries = projections.columns_in(0..width);
        let key_values = projections.columns_in(width..3 * width);
        for row in 0..projections.rows() {
            cache.row_mut(entry(positions[row] as usize, slots[row])).bytes.copy_from_slice(key_values.row(row).bytes);
        }

        let cache = cache.view();
        let history = |row: usize| {
            let ancestors = &lineage[slots[row] as usize * max_length..][..positions[row] as usize];
            KvHistory { cache, ancestors, slot: slots[row], slot_count }
        };
        self.team.for_each(operands.matrix_mut(op.output).bands(ROWS_PER_TASK), |mut band, mut scratch| {
            let spare = scratch.take(3 * width);
            let weights = scratch.take(op.heads * max_length.next_multiple_of(LINE));
            for (row, whole_row) in band.row_range().enumerate() {
                let histories = [whole_row, (whole_row + 1).min(queries.rows() - 1)].map(history);
                let weights = &mut weights[..op.heads * (positions[whole_row] as usize + 1).next_multiple_of(LINE)];
                attend(level, queries.row(whole_row), histories, heads, weights, spare, band.row_mut(row));
            }
        });
    }
}

#[derive(Clone, Copy)]
struct Heads<'a> {
    head_dim: usize,
    scale: f32,
    bias: Option<Bias<'a>>,
}

/// The entries of the KV cache that one hypothesis sees.
#[derive(Clone, Copy)]
struct KvHistory<'a> {
    cache: Matrix<'a>,
    ancestors: &'a [u32],
    slot: u32,
    slot_count: usize,
}

impl KvHistory<'_> {
    /// The row of the KV cache that holds `position`.
    #[inline(always)]
    fn entry(&self, position: usize) -> usize {
        position * self.slot_count + *self.ancestors.get(position).unwrap_or(&self.slot) as usize
    }

    /// Entries lie too far apart for the hardware to prefetch. One that is shared with `read` is in cache already.
    #[inline(always)]
    fn prefetch(&self, read: &Self, position: usize, columns: Range<usize>) {
        if self.entry(position) != read.entry(position) {
            prefetch_piece(&self.cache, self.entry(position), columns);
        }
    }
}

vectorized! {
    use isa;

    /// `weights` has a padded row for each head, and `spare` is three times as long as the query.
    /// The second history is the next row's.
    fn attend(query: Row<'_>, histories: [KvHistory<'_>; 2], heads: Heads<'_>, weights: &mut [f32], spare: &mut [f32], output: RowMut<'_>) {
        let Heads { head_dim, scale, bias } = heads;
        let [history, next] = histories;
        let width = spare.len() / 3;
        let length = history.ancestors.len() + 1;
        let [own, spare, mixed] = spare.get_disjoint_mut([0..width, width..2 * width, 2 * width..3 * width]).expect("they fit");
        let stride = length.next_multiple_of(LINE);
        query.widen(isa, own);
        weights.fill(f32::NEG_INFINITY);
        for position in 0..length {
            next.prefetch(&history, position, 0..width);
            let key = history.cache.piece(history.entry(position), 0, width).floats(isa, spare);
            for (head, first) in (0..width).step_by(head_dim).enumerate() {
                weights[head * stride + position] = dot(isa, &own[first..][..head_dim], &key[first..][..head_dim]);
            }
        }
        if let Some(bias) = bias {
            for (head, scores) in weights.chunks_exact_mut(stride).enumerate() {
                let scores = scores[..length].iter_mut().enumerate();
                scores.for_each(|(key, score)| *score += bias.table[bias.place(head, length - 1, key)]);
            }
        }
        softmax(isa, weights, stride, scale);
        mixed.fill(0.0);
        for position in 0..length {
            next.prefetch(&history, position, width..2 * width);
            let value = history.cache.piece(history.entry(position), width, width).floats(isa, spare);
            for (head, first) in (0..width).step_by(head_dim).enumerate() {
                let weight = weights[head * stride + position];
                for (mixed, &value) in mixed[first..][..head_dim].iter_mut().zip(&value[first..][..head_dim]) {
                    *mixed = isa.mul_add(weight, value, *mixed);
                }
            }
        }
        output.narrow(isa, mixed);
    }
}
