//! The epilogue: what happens to fp32 results on their way into a matrix, while they are still in L1.

use std::ops::Range;

use lockstep_graph::dropout::{self, Mask};

use super::matrix::{Matrix, MatrixMut, Row, runs};
use super::pool::LINE;
use super::prefetch::PrefetchQueue;
use super::simd::{Isa, Level, Line, Lines, inlined, vectorized};

/// Rows that are filled before they are stored.
const FEW_ROWS: usize = 4;
/// Lines finished at a time: enough to pay for testing which stages there are.
const FEW_LINES: usize = 4;

/// A dropout with its keys at hand.
#[derive(Clone, Copy)]
pub struct Masks<'a> {
    pub site: dropout::Masks,
    pub keys: &'a [[u32; 2]],
}

impl Masks<'_> {
    #[inline(always)]
    pub fn of_row(&self, row: usize) -> Mask {
        self.site.of_key(self.keys[row])
    }
}

/// The stages, in order. Their rows and columns are those of the whole result.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    pub bias: Option<&'a [f32]>,
    pub relu: bool,
    pub gate: Option<Matrix<'a>>,
    pub ceiling: Option<f32>,
    pub masks: Option<Masks<'a>>,
    pub residual: Option<Matrix<'a>>,
    /// Adds to what the result holds.
    pub accumulates: bool,
}

impl Epilogue<'_> {
    /// Queues the memory that [`Self::store`] will touch.
    #[inline(always)]
    pub fn queue_prefetches(&self, block: &MatrixMut<'_>, rows: Range<usize>, prefetches: &mut PrefetchQueue) {
        let top = block.row_range().start;
        let view = block.view();
        prefetches.push(&view, rows.clone(), 0..view.columns());
        for other in [&self.gate, &self.residual].into_iter().flatten() {
            prefetches.push(other, top + rows.start..top + rows.end, block.column_range());
        }
    }

    /// `rows` count from the top of the block. They lie `stride` apart in `values`, padded to whole lines.
    #[inline]
    pub fn store(&self, level: Level, block: &mut MatrixMut<'_>, rows: Range<usize>, values: &[f32], stride: usize) {
        store(level, self, block, rows, values, stride);
    }

    /// Stores the rows that `fill` makes, a few at a time. It is given a row of the whole result and its room in `spare`,
    /// which is [`Self::spare`] long.
    #[inline(always)]
    pub fn store_rows(
        &self,
        level: Level,
        band: &mut MatrixMut<'_>,
        spare: &mut [f32],
        mut fill: impl FnMut(usize, &mut [f32]),
    ) {
        let all = band.row_range();
        let width = band.view().columns();
        let stride = spare.len() / FEW_ROWS;
        for rows in runs(all.len(), FEW_ROWS) {
            for (row, values) in rows.clone().zip(spare.chunks_mut(stride)) {
                fill(all.start + row, &mut values[..width]);
            }
            self.store(level, band, rows, spare, stride);
        }
    }

    pub fn spare(width: usize) -> usize {
        FEW_ROWS * width.next_multiple_of(LINE)
    }

    /// Takes `N` lines through all stages in registers. They lie at `row` and `columns` of the block, and only a single
    /// line may be longer than its columns. `mask` is the row's.
    #[inline(always)]
    fn finish<const N: usize>(
        &self,
        isa: impl Isa,
        block: &mut MatrixMut<'_>,
        row: usize,
        columns: Range<usize>,
        mask: Option<Mask>,
        sums: &[Line],
    ) {
        let top = block.row_range().start + row;
        let left = block.column_range().start + columns.start;
        let width = columns.len();
        let mut values = Lines::<_, N>::of(sums);
        if let Some(bias) = self.bias {
            values = values.zip(Lines::read(isa, Row::of(&bias[left..][..width])), |x, bias| x + bias);
        }
        if self.relu {
            let ceiling = self.ceiling.unwrap_or(f32::INFINITY);
            values = values.map(|_, x| relu(x, ceiling));
        }
        if let Some(gates) = &self.gate {
            let highest = self.ceiling.map_or(f32::INFINITY, f32::next_down);
            let gated = |x, gate| if (gate > 0.0) & (gate <= highest) { x } else { 0.0 };
            values = values.zip(Lines::read(isa, gates.piece(top, left, width)), gated);
        }
        if let Some(mask) = mask {
            values = values.map(inlined!(|index, x| x * mask.factor((left as u32).wrapping_add(index))));
        }
        if let Some(residual) = &self.residual {
            values = values.zip(Lines::read(isa, residual.piece(top, left, width)), |x, residual| x + residual);
        }
        if self.accumulates {
            values =
                values.zip(Lines::read(isa, block.view().piece(row, columns.start, width)), |x, before| x + before);
        }
        values.write(isa, block.piece_mut(row, columns.start, width));
    }
}

/// Unlike `max` and `min`, this keeps a NaN, which must reach the overflow check.
#[inline(always)]
pub fn relu(x: f32, ceiling: f32) -> f32 {
    let x = if x < 0.0 { 0.0 } else { x };
    if x > ceiling { ceiling } else { x }
}

vectorized! {
    use isa;

    fn store(epilogue: &Epilogue<'_>, block: &mut MatrixMut<'_>, rows: Range<usize>, values: &[f32], stride: usize) {
        let width = block.view().columns();
        for (index, row) in rows.enumerate() {
            let mask = epilogue.masks.map(|masks| masks.of_row(block.row_range().start + row));
            let mut lines = values[index * stride..].as_chunks().0;
            let mut first = 0;
            while first + FEW_LINES * LINE <= width {
                epilogue.finish::<FEW_LINES>(isa, block, row, first..first + FEW_LINES * LINE, mask, lines);
                lines = &lines[FEW_LINES..];
                first += FEW_LINES * LINE;
            }
            while first < width {
                epilogue.finish::<1>(isa, block, row, first..width.min(first + LINE), mask, lines);
                lines = &lines[1..];
                first += LINE;
            }
        }
    }
}
