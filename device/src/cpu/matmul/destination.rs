//! A simple epilogue, which a tile applies while its sums are still in registers.

use std::marker::PhantomData;
use std::ops::Range;

use lockstep_graph::DType;

use super::vector::Vector;
use crate::cpu::epilogue::{Epilogue, relu};
use crate::cpu::matrix::{Matrix, MatrixMut};
use crate::cpu::pool::LINE;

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
