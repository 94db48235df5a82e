//! Matmuls (GEMM) with fp32 sums, or 32-bit integer sums of bytes.
//!
//! A task computes one block of the result. It cuts the depth (K) into K blocks, whose part of the right operand stays
//! in L2, and takes a strip of a few rows at a time across it. Each strip goes through the epilogue as soon as its sums
//! are complete, and the memory that comes next is prefetched meanwhile.
//! 16-bit operands are widened on the way, except for bf16 on a level that multiplies it in pairs.

mod blocking;
mod dequantization;
mod destination;
mod pack;
mod tile;
mod vector;

use std::ops::Range;

use lockstep_graph::DType;

pub use dequantization::Dequantization;
pub use tile::{Multiply, Panels};

use super::epilogue::Epilogue;
use super::matrix::{Matrix, MatrixMut, Words, runs};
use super::pool::{LINE, Team};
use super::prefetch::PrefetchQueue;
use super::simd::Level;
use blocking::{
    BLOCK_ROWS, K_BLOCK, MOST_BLOCK_COLUMNS, TRANSPOSED_BLOCK_ROWS, TRANSPOSED_K_BLOCK, WIDEST_PANEL, block_columns,
    blocks, transposed_block_columns,
};
use destination::Destination;
use tile::TILE_ROWS;

/// See [`Matmuls::add_lower_gram`].
pub const GRAM_BAND: usize = WIDEST_PANEL;

/// The rows of a transposed left operand that are packed at a time: whole tiles and whole lines.
const TRANSPOSED_ROWS: usize = 48;
/// Strips a multiple of 2 KiB apart would compete for a few cache sets.
const STRIP_STRIDE: usize = TILE_ROWS * TRANSPOSED_K_BLOCK + LINE;
const STRIPS_FLOATS: usize = TRANSPOSED_ROWS / TILE_ROWS * STRIP_STRIDE;

/// The floats that a thread needs for any matmul: for partial sums or a packed right operand, and for the left one.
pub const MATMUL_SCRATCH: usize = BLOCK_ROWS * (MOST_BLOCK_COLUMNS + LINE) + 2 * STRIPS_FLOATS;

/// The matmuls of one operand type on one level.
#[derive(Clone, Copy)]
pub struct Matmuls {
    level: Level,
    word: Word,
}

/// What 32 bits of an operand hold: one element, or several of consecutive depth.
#[derive(Clone, Copy, PartialEq)]
enum Word {
    Float,
    Bf16Pair,
    /// Widened from bytes, since without a dot product of bytes their sums would saturate.
    I16Pair,
    FourBytes,
}

impl Matmuls {
    pub fn new(level: Level, dtype: DType) -> Self {
        let word = match dtype {
            DType::BF16 if level.multiplies_bf16() => Word::Bf16Pair,
            DType::I8 if level.multiplies_bytes() => Word::FourBytes,
            DType::I8 => Word::I16Pair,
            _ => Word::Float,
        };
        Self { level, word }
    }

    /// What packing adds to each byte of a weight. VNNI wants one operand unsigned, and NEON does not.
    pub fn weight_offset(self) -> i32 {
        if self.word == Word::FourBytes && self.panel_width() > LINE { 128 } else { 0 }
    }

    /// `output = left * packed`, through `epilogue`.
    pub fn with_packed(
        self,
        team: &mut Team<'_>,
        left: Matrix<'_>,
        packed: &[f32],
        output: MatrixMut<'_>,
        epilogue: &Epilogue<'_>,
    ) {
        self.dequantized(team, left, packed, None, output, epilogue);
    }

    /// As [`Self::with_packed`]. Integer operands need a `dequantization`.
    pub fn dequantized(
        self,
        team: &mut Team<'_>,
        left: Matrix<'_>,
        packed: &[f32],
        dequantization: Option<Dequantization<'_>>,
        output: MatrixMut<'_>,
        epilogue: &Epilogue<'_>,
    ) {
        let depth = left.columns();
        let panel_width = self.panel_width();
        let panel_stride = self.words(depth) * panel_width;
        let width = block_columns(self.words(depth).min(K_BLOCK));
        team.for_each(blocks(output, team.threads(), TILE_ROWS, [BLOCK_ROWS, width]), |block, mut scratch| {
            let rows = block.row_range();
            let columns = block.column_range();
            let panels = &packed[columns.start / panel_width * panel_stride..];
            let spare = scratch.take(TILE_ROWS * (K_BLOCK + LINE));
            let sums = scratch.take(rows.len() * sums_stride(&columns));
            let mut gemm = BlockGemm { dequantization, ..BlockGemm::new(self, block, epilogue, sums) };
            for k_block in runs(depth, K_BLOCK * self.per_word()) {
                let size = [self.words(k_block.len()), columns.len()];
                let right =
                    Panels::new(&panels[self.words(k_block.start) * panel_width..], size, panel_width, panel_stride);
                let left = left.block(rows.clone(), k_block.clone());
                let ends = [k_block.start == 0, k_block.end == depth];
                for strip in runs(rows.len(), TILE_ROWS) {
                    let words = self.as_words(left.rows_in(strip.clone()), 1, spare, K_BLOCK + LINE);
                    gemm.prefetches.push(&left, strip.end..strip.end + TILE_ROWS, 0..k_block.len());
                    gemm.strip(strip, words, right, ends);
                }
            }
        });
    }

    /// `total += left^T * right`, where `total` is fp32.
    pub fn add_transposed(self, team: &mut Team<'_>, left: Matrix<'_>, right: Matrix<'_>, total: MatrixMut<'_>) {
        let blocks = blocks(total, team.threads(), LINE, [TRANSPOSED_BLOCK_ROWS, transposed_block_columns()]);
        self.add_transposed_to(team, left, right, blocks);
    }

    /// `total += matrix^T * matrix`. That is symmetric, so each band of [`GRAM_BAND`] rows ends at the diagonal.
    pub fn add_lower_gram(self, team: &mut Team<'_>, matrix: Matrix<'_>, total: MatrixMut<'_>) {
        let bands = total.bands(GRAM_BAND).map(MatrixMut::up_to_diagonal);
        let blocks = Vec::from_iter(bands.flat_map(|band| band.blocks(GRAM_BAND, transposed_block_columns())));
        // The widest go first, so that the threads end together.
        self.add_transposed_to(team, matrix, matrix, blocks.into_iter().rev());
    }

    fn add_transposed_to<'a>(
        self,
        team: &mut Team<'_>,
        left: Matrix<'_>,
        right: Matrix<'_>,
        blocks: impl Iterator<Item = MatrixMut<'a>> + Send,
    ) {
        let panel_width = self.panel_width();
        let panel_stride = TRANSPOSED_K_BLOCK * panel_width + LINE;
        let epilogue = &Epilogue { accumulates: true, ..Epilogue::default() };
        team.for_each(blocks, |block, mut scratch| {
            let left = left.columns_in(block.row_range());
            let right = right.columns_in(block.column_range());
            let sums = scratch.take(TILE_ROWS * sums_stride(&block.column_range()));
            let mut gemm = BlockGemm::new(self, block, epilogue, sums);
            let [strips, spare] = [(); 2].map(|()| scratch.take(STRIPS_FLOATS));
            let panels = scratch.take(right.columns().div_ceil(panel_width) * panel_stride);
            // Each K block is added to the total by itself.
            for k_block in runs(left.rows(), TRANSPOSED_K_BLOCK * self.per_word()) {
                self.pack_down(right.rows_in(k_block.clone()), panels, panel_width, panel_stride);
                let right =
                    Panels::new(panels, [self.words(k_block.len()), right.columns()], panel_width, panel_stride);
                let left = left.rows_in(k_block);
                let share = left.rows().div_ceil(TRANSPOSED_ROWS / TILE_ROWS);
                for rows in runs(left.columns(), TRANSPOSED_ROWS) {
                    self.pack_strips(left.columns_in(rows.clone()), strips, spare);
                    let next_rows = rows.end..left.columns().min(rows.end + TRANSPOSED_ROWS);
                    for (index, strip) in runs(rows.len(), TILE_ROWS).enumerate() {
                        gemm.prefetches.push(&left, index * share..(index + 1) * share, next_rows.clone());
                        let in_block = rows.start + strip.start..rows.start + strip.end;
                        let size = [strip.len(), self.words(left.rows())];
                        let words = Words::new(&strips[index * STRIP_STRIDE..], size, [1, TILE_ROWS]);
                        gemm.strip(in_block, words, right, [true; 2]);
                    }
                }
            }
        });
    }
}

/// The floats from one row of a block's sums to the next.
fn sums_stride(columns: &Range<usize>) -> usize {
    columns.len().next_multiple_of(LINE) + LINE
}

/// The GEMM of one block of the result.
struct BlockGemm<'a> {
    matmuls: Matmuls,
    block: MatrixMut<'a>,
    dequantization: Option<Dequantization<'a>>,
    epilogue: &'a Epilogue<'a>,
    /// The partial sums, kept from one K block to the next.
    sums: &'a mut [f32],
    /// What the next strip prefetches as it goes.
    prefetches: PrefetchQueue,
}

impl<'a> BlockGemm<'a> {
    #[inline(always)]
    fn new(matmuls: Matmuls, block: MatrixMut<'a>, epilogue: &'a Epilogue<'a>, sums: &'a mut [f32]) -> Self {
        Self { matmuls, block, dequantization: None, epilogue, sums, prefetches: PrefetchQueue::new() }
    }

    /// Takes `rows` across the block for one K block, which may be the first and the last.
    #[inline(always)]
    fn strip(&mut self, rows: Range<usize>, left: Words<'_>, right: Panels<'_>, [is_first, is_last]: [bool; 2]) {
        let Self { matmuls, block, dequantization, epilogue, prefetches, .. } = self;
        let top = block.row_range().start;
        let columns = block.column_range();
        let dequantization =
            dequantization.filter(|_| is_last).map(|all| all.of_block(top + rows.start..top + rows.end, columns));
        let stores_itself = is_last && Destination::new(block, rows.clone(), epilogue).is_some();
        if is_last {
            // Tiles that store for themselves need their memory from the start, so the strip before them fetches it.
            let ahead = if stores_itself { TILE_ROWS } else { 0 };
            epilogue.queue_prefetches(block, rows.start + ahead..rows.end + ahead, prefetches);
        }
        let sums_stride = sums_stride(&block.column_range());
        // With nothing to keep, the same few lines serve every strip.
        let sums = &mut self.sums[if is_first && is_last { 0 } else { rows.start * sums_stride }..];
        let destination = if stores_itself { Destination::new(block, rows.clone(), epilogue) } else { None };
        let accumulate = !is_first;
        matmuls.multiply(Multiply {
            left,
            right,
            sums,
            sums_stride,
            accumulate,
            dequantization,
            destination,
            prefetches,
        });
        prefetches.clear();
        if is_last && !stores_itself {
            epilogue.store(matmuls.level, block, rows, sums, sums_stride);
        }
    }
}
