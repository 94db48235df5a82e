//! Turns operands into words, in the order that tiles read them.
//!
//! A right operand is packed as *panels*, `[panel][depth in words][panel width]`, with zeros from its last column to
//! the end of that line. A left operand that comes transposed is packed as *strips*, `[strip][depth in words][tile's rows]`.

use bytemuck::{cast_slice, cast_slice_mut};
use lockstep_graph::{DType, Layout};

use super::{Matmuls, STRIP_STRIDE, TILE_ROWS, TRANSPOSED_ROWS, WIDEST_PANEL, Word};
use crate::cpu::matrix::{Matrix, MatrixMut, Row, Words, runs};
use crate::cpu::pool::{LINE, Scratch, Team};
use crate::cpu::prefetch::prefetch_piece;
use crate::cpu::simd::{Isa, Line, lanes, narrow, padded, transpose, vectorized};

/// The block of a weight that is rounded and packed at a time: its columns, and its depth in elements.
const STAGED_WIDTH: usize = 64;
const STAGED_DEPTH: usize = 128;
/// The rows of a block lie too far apart for the hardware to prefetch the next by itself.
const PREFETCH_DISTANCE: usize = 8;

impl Matmuls {
    pub fn words(self, depth: usize) -> usize {
        depth.div_ceil(self.per_word())
    }

    pub(super) fn per_word(self) -> usize {
        match self.word {
            Word::Float => 1,
            Word::Bf16Pair | Word::I16Pair => 2,
            Word::FourBytes => 4,
        }
    }

    pub fn packed_words(self, width: usize, depth: usize) -> usize {
        width.next_multiple_of(self.panel_width()) * self.words(depth)
    }

    /// The matrix where it lies if its rows are a multiple of `unit` words already. Else its copy in `spare`, with rows
    /// `stride` apart and filled up to that multiple with whatever was there.
    #[inline]
    pub fn as_words<'a>(self, matrix: Matrix<'a>, unit: usize, spare: &'a mut [f32], stride: usize) -> Words<'a> {
        let is_native = self.per_word() * matrix.dtype().bytes() == size_of::<f32>();
        if is_native && let Some(words) = matrix.words(unit) {
            return words;
        }
        self.copied_words(matrix, unit, spare, stride)
    }

    /// The copy that [`Self::as_words`] may make.
    #[inline]
    pub fn copied_words<'a>(self, matrix: Matrix<'_>, unit: usize, spare: &'a mut [f32], stride: usize) -> Words<'a> {
        let depth = self.words(matrix.columns());
        if self.word == Word::Float {
            widen_rows(self.level, matrix, spare, stride);
        } else {
            (0..matrix.rows())
                .for_each(|row| self.integers_or_pairs(matrix.row(row), &mut spare[row * stride..][..depth]));
        }
        Words::new(spare, [matrix.rows(), depth.next_multiple_of(unit)], [stride, 1])
    }

    #[inline]
    fn integers_or_pairs(self, row: Row<'_>, words: &mut [f32]) {
        if self.word == Word::I16Pair {
            return widen_bytes(self.level, cast_slice(row.bytes), cast_slice_mut(words));
        }
        let (whole, padding) = cast_slice_mut::<f32, u8>(words).split_at_mut(row.bytes.len());
        whole.copy_from_slice(row.bytes);
        padding.fill(0);
    }

    /// Packs `[depth, width]` into panels that are `panel_width` wide and lie `stride` apart.
    pub(super) fn pack_down(self, matrix: Matrix<'_>, panels: &mut [f32], panel_width: usize, stride: usize) {
        pack_down(self.level, matrix, self.word == Word::Bf16Pair, panels, panel_width, stride);
    }

    /// Packs `[depth, rows]`, a left operand's transpose, into `strips`. It has at most [`TRANSPOSED_ROWS`].
    pub(super) fn pack_strips(self, matrix: Matrix<'_>, strips: &mut [f32], spare: &mut [f32]) {
        let words = if self.word == Word::Bf16Pair {
            self.pack_down(matrix, spare, TRANSPOSED_ROWS, 0);
            let size = [self.words(matrix.rows()), matrix.columns().next_multiple_of(TILE_ROWS)];
            Words::new(spare, size, [TRANSPOSED_ROWS, 1])
        } else {
            self.as_words(matrix, TILE_ROWS, spare, TRANSPOSED_ROWS)
        };
        copy_strips(self.level, words, strips);
    }

    /// Packs `[width, depth]` into one panel. `spare` has room for its rows as whole lines of words.
    pub fn pack_along(self, matrix: Matrix<'_>, panel: &mut [f32], panel_width: usize, spare: &mut [f32]) {
        let depth = self.words(matrix.columns());
        let words = self.as_words(matrix, LINE, spare, depth.next_multiple_of(LINE));
        transpose(self.level, words, depth, panel, panel_width);
    }

    /// Packs bytes, or an fp32 weight after rounding it to `dtype`.
    pub fn stage(self, team: &mut Team<'_>, weight: Matrix<'_>, dtype: DType, layout: Layout, packed: &mut [f32]) {
        let down = layout == Layout::PackedOverRows;
        let (width, depth) = if down { (weight.columns(), weight.rows()) } else { (weight.rows(), weight.columns()) };
        let tasks = packed.chunks_mut(self.words(depth) * STAGED_WIDTH).zip(runs(width, STAGED_WIDTH));
        team.for_each(tasks, |(panels, columns), scratch| {
            let part = if down { weight.columns_in(columns) } else { weight.rows_in(columns) };
            self.stage_panels(part, dtype, down, panels, scratch);
        });
    }

    /// Packs an fp32 weight `[width, depth]` where it lies: some rows' panels take just the place of those rows.
    pub fn stage_in_place(self, team: &mut Team<'_>, width: usize, depth: usize, weight: &mut [f32]) {
        let tasks = weight.chunks_mut(depth * STAGED_WIDTH).zip(runs(width, STAGED_WIDTH));
        team.for_each(tasks, |(panels, rows), mut scratch| {
            let copy = scratch.take(rows.len() * depth);
            copy.copy_from_slice(&panels[..copy.len()]);
            self.stage_panels(Matrix::new(copy, DType::F32, rows.len(), depth), DType::F32, false, panels, scratch);
        });
    }

    /// The floats that a thread needs for [`Self::stage_in_place`].
    pub fn in_place_scratch(depth: usize) -> usize {
        STAGED_WIDTH * (depth + 2 * STAGED_DEPTH)
    }

    /// Reads one row of an fp32 weight that was packed over its columns.
    pub fn unpack_row(self, packed: &[f32], row: usize, values: &mut [f32]) {
        let width = self.panel_width();
        let first = row / width * width * values.len() + row % width;
        values.iter_mut().zip(packed[first..].iter().step_by(width)).for_each(|(value, &packed)| *value = packed);
    }

    /// Packs a part of a weight that is at most [`STAGED_WIDTH`] wide. Its depth runs `down` its rows, or along them.
    fn stage_panels(self, part: Matrix<'_>, dtype: DType, down: bool, panels: &mut [f32], mut scratch: Scratch<'_>) {
        let depth = if down { part.rows() } else { part.columns() };
        let stride = self.words(depth) * self.panel_width();
        let [buffer, spare] = [(); 2].map(|()| scratch.take(STAGED_WIDTH * STAGED_DEPTH));
        for depths in runs(depth, STAGED_DEPTH) {
            let panels = &mut panels[self.words(depths.start) * self.panel_width()..];
            let block = if down { part.rows_in(depths) } else { part.columns_in(depths) };
            let mut rounded = MatrixMut::new(buffer, dtype, block.rows(), block.columns());
            for row in 0..block.rows() {
                prefetch_piece(&block, row + PREFETCH_DISTANCE, 0..block.columns());
                let given = block.row(row).bytes;
                let target = rounded.row_mut(row);
                if dtype == DType::I8 {
                    let offset = self.weight_offset() as u8;
                    target.bytes.iter_mut().zip(given).for_each(|(byte, given)| *byte = given.wrapping_add(offset));
                } else {
                    narrow(self.level, cast_slice(given), target);
                }
            }
            if down {
                self.pack_down(rounded.view(), panels, self.panel_width(), stride);
            } else {
                for (rows, panel) in runs(block.rows(), self.panel_width()).zip(panels.chunks_mut(stride)) {
                    self.pack_along(rounded.view().rows_in(rows), panel, self.panel_width(), spare);
                }
            }
        }
    }
}

vectorized! {
    use isa;

    fn widen_bytes(bytes: &[i8], halves: &mut [i16]) {
        halves.iter_mut().zip(bytes).for_each(|(half, &byte)| *half = byte.into());
    }

    fn copy_strips(words: Words<'_>, strips: &mut [f32]) {
        let (_, [depth, _], _) = words.parts();
        let strips = strips.as_chunks_mut::<STRIP_STRIDE>().0;
        for step in 0..depth {
            for (strip, piece) in strips.iter_mut().zip(words.row(step).as_chunks::<TILE_ROWS>().0) {
                strip.as_chunks_mut().0[step] = *piece;
            }
        }
    }

    fn widen_rows(matrix: Matrix<'_>, words: &mut [f32], stride: usize) {
        for row in 0..matrix.rows() {
            let lines = words[row * stride..][..matrix.columns().next_multiple_of(LINE)].as_chunks_mut().0;
            matrix.row(row).merge_into(isa, lines, |_, own| lanes(|lane| own[lane]));
        }
    }

    /// A missing last row of a pair counts as zeros.
    fn pack_down(matrix: Matrix<'_>, paired: bool, panels: &mut [f32], panel_width: usize, stride: usize) {
        for (word, row) in (0..matrix.rows()).step_by(1 + usize::from(paired)).enumerate() {
            let mut first = 0;
            let mut start = word * panel_width;
            while first < matrix.columns() {
                let width = panel_width.min(matrix.columns() - first);
                prefetch_piece(&matrix, row + PREFETCH_DISTANCE, first..first + width);
                if paired {
                    prefetch_piece(&matrix, row + PREFETCH_DISTANCE + 1, first..first + width);
                }
                let low = matrix.piece(row, first, width);
                let lines = panels[start..][..width.next_multiple_of(LINE)].as_chunks_mut().0;
                if paired {
                    let high = (row + 1 < matrix.rows()).then(|| cast_slice(matrix.piece(row + 1, first, width).bytes));
                    join_rows(isa, cast_slice(low.bytes), high.unwrap_or(&[0; WIDEST_PANEL][..width]), lines);
                } else {
                    low.merge_into(isa, lines, |_, own| lanes(|lane| own[lane]));
                }
                first += panel_width;
                start += stride;
            }
        }
    }
}

#[inline(always)]
fn join_rows(isa: impl Isa, low: &[u16], high: &[u16], lines: &mut [Line]) {
    let (low, low_rest) = low.as_chunks();
    let (high, high_rest) = high.as_chunks();
    for ((line, &low), &high) in lines.iter_mut().zip(low).zip(high) {
        *line = isa.join(low, high);
    }
    if !low_rest.is_empty() {
        lines[low.len()] = isa.join(padded(low_rest), padded(high_rest));
    }
}
