//! What a tile does with its complete sums while they are still in registers.

use std::marker::PhantomData;
use std::ops::Range;

use lockstep_graph::DType;

use super::vector::Vector;
use crate::cpu::epilogue::{Epilogue, relu};
use crate::cpu::matrix::{Matrix, MatrixMut};
use crate::cpu::pool::LINE;
use crate::cpu::simd::inlined;

/// Turns integer sums into the floats that they stand for.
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

/// The first element of an fp32 matrix, and its stride.
type Floats = (*const f32, usize);

/// An fp32 result that tiles store for themselves, which spares a simple epilogue its pass over memory.
pub struct Destination<'a> {
    result: Floats,
    /// With a stride of 0.
    bias: Option<Floats>,
    /// Of a ReLU, if there is one.
    ceiling: Option<f32>,
    /// The residual, or what the result holds already.
    addend: Option<Floats>,
    pub(super) size: [usize; 2],
    memory: PhantomData<&'a mut [f32]>,
}

impl<'a> Destination<'a> {
    /// For `rows` of a block. `None` unless the epilogue is simple, and all is fp32 in whole lines.
    #[inline(always)]
    pub fn new(block: &'a mut MatrixMut<'_>, rows: Range<usize>, epilogue: &'a Epilogue<'_>) -> Option<Self> {
        let Epilogue { gate: None, masks: None, bias, relu, ceiling, residual, accumulates } = *epilogue else {
            return None;
        };
        let floats = |matrix: Matrix<'_>| {
            let (start, _, [stride, _]) = matrix.words(LINE).filter(|_| matrix.dtype() == DType::F32)?.parts();
            Some((start, stride))
        };
        let top = block.row_range().start;
        let columns = block.column_range();
        let result = floats(block.view().rows_in(rows.clone()))?;
        let addend = match (residual, accumulates) {
            (None, _) => accumulates.then_some(result),
            (Some(residual), false) => Some(floats(residual.block(top + rows.start..top + rows.end, columns.clone()))?),
            (Some(_), true) => return None,
        };
        Some(Self {
            result,
            size: [rows.len(), columns.len()],
            bias: bias.map(|bias| (bias[columns].as_ptr(), 0)),
            ceiling: relu.then(|| ceiling.unwrap_or(f32::INFINITY)),
            addend,
            memory: PhantomData,
        })
    }

    /// # Safety
    /// The machine has `V`'s instructions, and the tile at `row` and `column` lies within the size.
    #[inline(always)]
    pub(super) unsafe fn store<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        mut sums: [[V; VECTORS]; ROWS],
        [row, column]: [usize; 2],
    ) {
        // SAFETY: by the contract.
        unsafe {
            let at =
                |(start, stride): Floats, r: usize, v: usize| start.add((row + r) * stride + column + v * V::LANES);
            macro_rules! each {
                (|$sum:ident, $r:pat_param, $v:pat_param| $work:expr) => {
                    for ($r, sums) in sums.iter_mut().enumerate() {
                        for ($v, $sum) in sums.iter_mut().enumerate() {
                            $work;
                        }
                    }
                };
            }
            if let Some(bias) = self.bias {
                each!(|sum, r, v| *sum = sum.zip(V::load(at(bias, r, v)), |x, bias| x + bias));
            }
            if let Some(ceiling) = self.ceiling {
                each!(|sum, _, _| *sum = sum.zip(V::splat(ceiling), relu));
            }
            if let Some(addend) = self.addend {
                each!(|sum, r, v| *sum = sum.zip(V::load(at(addend, r, v)), |x, addend| x + addend));
            }
            each!(|sum, r, v| sum.store(at(self.result, r, v).cast_mut()));
        }
    }
}
