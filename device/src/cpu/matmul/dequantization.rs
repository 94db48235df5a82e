//! From a tile's integer sums to the floats that they stand for, while they are still in registers.

use std::ops::Range;

use super::vector::Vector;
use crate::cpu::pool::LINE;
use crate::cpu::simd::inlined;

#[derive(Clone, Copy)]
pub struct Dequantization<'a> {
    /// For each row of the input, its scale and the sum of its bytes.
    pub of_rows: &'a [[f32; 2]],
    /// What packing added to each byte of the weight.
    pub weight_offset: i32,
    /// One for each column, padded to whole lines as the compensations are.
    pub weight_scales: &'a [f32],
    /// Offset compensation: what the offset of the input's bytes took from each column's sums.
    pub compensations: &'a [f32],
}

impl Dequantization<'_> {
    /// For a block of the result. Its columns are padded to whole lines.
    #[inline(always)]
    pub fn of_block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let columns = columns.start..columns.start + columns.len().next_multiple_of(LINE);
        Self {
            of_rows: &self.of_rows[rows],
            weight_scales: &self.weight_scales[columns.clone()],
            compensations: &self.compensations[columns],
            ..self
        }
    }

    pub(super) fn size(&self) -> [usize; 2] {
        [self.of_rows.len(), self.weight_scales.len().min(self.compensations.len())]
    }

    /// # Safety
    /// The machine has `V`'s instructions, and the tile at `row` and `column` lies within [`Self::size`].
    #[inline(always)]
    pub(super) unsafe fn apply<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        sums: &mut [[V; VECTORS]; ROWS],
        [row, column]: [usize; 2],
    ) {
        for (r, sums) in sums.iter_mut().enumerate() {
            // SAFETY: by the contract.
            unsafe {
                let [scale, sum_of_bytes] = *self.of_rows.get_unchecked(row + r);
                let excess = self.weight_offset * sum_of_bytes as i32;
                for (v, sum) in sums.iter_mut().enumerate() {
                    let at = column + v * V::LANES;
                    let exact = sum.zip(
                        V::load(self.compensations.as_ptr().add(at)),
                        inlined!(|sum, compensation| (sum.to_bits() as i32).wrapping_sub(excess) as f32 + compensation),
                    );
                    let weight_scales = V::load(self.weight_scales.as_ptr().add(at));
                    *sum = exact.zip(weight_scales, inlined!(|exact, weight_scale| exact * (scale * weight_scale)));
                }
            }
        }
    }
}
