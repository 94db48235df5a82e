//! Matmuls small enough to need no blocking, as attention has them.

use lockstep_graph::DType;

use super::matmul::{Matmuls, Multiply, Panels};
use super::matrix::{Matrix, MatrixMut, Words};
use super::pool::{LINE, Scratch};
use super::prefetch::PrefetchQueue;
use super::simd::{Level, vectorized};

/// More rows than this, a model's width apart, would not stay in the few sets of L1 that they share.
const ROWS_READ_IN_PLACE: usize = 16;

/// Prepares operands in scratch memory, and multiplies them.
pub struct SmallMatmuls {
    level: Level,
    pub prefetches: PrefetchQueue,
}

/// `[depth, columns]`, with rows of whole lines, for the matmuls of its own type.
#[derive(Clone, Copy)]
pub struct Right<'a> {
    matmuls: Matmuls,
    words: Words<'a>,
}

/// A small fp32 matrix in scratch memory, its rows padded to a whole [`LINE`].
pub struct SmallMatrix<'a> {
    pub values: &'a mut [f32],
    rows: usize,
    columns: usize,
    pub stride: usize,
}

impl<'a> SmallMatrix<'a> {
    #[inline]
    pub fn new(scratch: &mut Scratch<'a>, rows: usize, columns: usize) -> Self {
        let stride = columns.next_multiple_of(LINE);
        Self { values: scratch.take(rows * stride), rows, columns, stride }
    }

    #[inline]
    pub fn words(&self) -> Words<'_> {
        Words::new(self.values, [self.rows, self.columns], [self.stride, 1])
    }
}

impl SmallMatmuls {
    pub fn new(level: Level) -> Self {
        Self { level, prefetches: PrefetchQueue::new() }
    }

    /// `matrix` as the right operand of fp32 words.
    #[inline]
    pub fn right<'a, 's: 'a>(&self, matrix: Matrix<'a>, scratch: &mut Scratch<'s>) -> Right<'a> {
        let matmuls = Matmuls::new(self.level, DType::F32);
        let stride = matrix.columns().next_multiple_of(LINE);
        let spare = scratch.take(matrix.rows() * stride);
        let words = if matrix.rows() <= ROWS_READ_IN_PLACE {
            matmuls.as_words(matrix, LINE, spare, stride)
        } else {
            matmuls.copied_words(matrix, LINE, spare, stride)
        };
        Right { matmuls, words }
    }

    /// `matrix^T` as the right operand of a [`Self::left`]. For a moment it takes twice its room.
    #[inline]
    pub fn transposed<'a>(&self, matrix: Matrix<'_>, scratch: &mut Scratch<'a>) -> Right<'a> {
        let matmuls = Matmuls::new(self.level, matrix.dtype());
        let depth = matmuls.words(matrix.columns());
        let width = matrix.rows().next_multiple_of(LINE);
        let panel = scratch.take(depth * width);
        matmuls.pack_along(matrix, panel, width, scratch.again().take(matrix.rows() * depth.next_multiple_of(LINE)));
        Right { matmuls, words: Words::new(panel, [depth, width], [width, 1]) }
    }

    #[inline]
    pub fn left<'a, 's: 'a>(&self, matrix: Matrix<'a>, scratch: &mut Scratch<'s>) -> Words<'a> {
        let stride = matrix.columns().next_multiple_of(LINE);
        Matmuls::new(self.level, matrix.dtype()).as_words(matrix, 1, scratch.take(matrix.rows() * stride), stride)
    }

    /// `result = left * right`, with as much of `right` as that takes.
    #[inline]
    pub fn multiply(&mut self, result: &mut SmallMatrix<'_>, left: Words<'_>, right: Right<'_>) {
        self.multiply_add(result, left, right, false);
    }

    /// As [`Self::multiply`], into as many rows as `left` has, and on top of what they hold if `accumulate`.
    #[inline]
    pub fn multiply_add(&mut self, result: &mut SmallMatrix<'_>, left: Words<'_>, right: Right<'_>, accumulate: bool) {
        let (_, [_, depth], _) = left.parts();
        right.matmuls.multiply(Multiply {
            dequantization: None,
            destination: None,
            left,
            right: Panels::of(right.words, [depth, result.stride]),
            sums: result.values,
            sums_stride: result.stride,
            accumulate,
            prefetches: &mut self.prefetches,
        });
    }

    pub fn store(&self, result: &SmallMatrix<'_>, matrix: MatrixMut<'_>) {
        store(self.level, result, matrix);
    }
}

vectorized! {
    use isa;

    fn store(result: &SmallMatrix<'_>, matrix: MatrixMut<'_>) {
        let mut matrix = matrix;
        for (row, values) in result.values.chunks_exact(result.stride).enumerate() {
            matrix.row_mut(row).narrow(isa, &values[..result.columns]);
        }
    }
}
