//! The GEMM microkernel, the inner loop of every matmul: a tile of sums held in registers.

use std::marker::PhantomData;

use super::dequantization::Dequantization;
use super::destination::Destination;
use super::vector::{self, Vector};
use super::{Matmuls, Word};
use crate::cpu::matrix::Words;
use crate::cpu::pool::LINE;
use crate::cpu::prefetch::{PrefetchQueue, StridedLines, prefetch};
use crate::cpu::simd::Instructions;

/// With 2 vectors across, 6 rows fill 16 registers; with 4, they fill 32.
pub const TILE_ROWS: usize = 6;

/// `sums[m, n] (+)= left[m, depth] * right[depth, n]`, on words in cache.
pub struct Multiply<'a> {
    pub left: Words<'a>,
    pub right: Panels<'a>,
    pub sums: &'a mut [f32],
    pub sums_stride: usize,
    pub accumulate: bool,
    /// For integer sums that are now complete.
    pub dequantization: Option<Dequantization<'a>>,
    /// Where the results go instead of back to `sums`.
    pub destination: Option<Destination<'a>>,
    pub prefetches: &'a mut PrefetchQueue,
}

/// A right operand, whose columns lie in panels. No tile crosses from one panel to the next.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    start: *const f32,
    depth: usize,
    /// Whole lines.
    columns: usize,
    row_stride: usize,
    /// A column's place in its panel is this many of its lowest bits.
    width_bits: u32,
    panel_stride: usize,
    memory: PhantomData<&'a [f32]>,
}

impl<'a> Panels<'a> {
    /// Packed panels, `stride` apart. Their `width` is a power of two.
    #[inline]
    pub(super) fn new(words: &'a [f32], [depth, columns]: [usize; 2], width: usize, stride: usize) -> Self {
        assert!(width.is_power_of_two() && (columns.div_ceil(width) - 1) * stride + depth * width <= words.len());
        Self {
            start: words.as_ptr(),
            depth,
            columns: columns.next_multiple_of(LINE),
            row_stride: width,
            width_bits: width.ilog2(),
            panel_stride: stride,
            memory: PhantomData,
        }
    }

    /// The corner of a row-major matrix, as one panel. Its `columns` are whole lines.
    #[inline]
    pub fn of(matrix: Words<'a>, [depth, columns]: [usize; 2]) -> Self {
        let (start, size, [row_stride, column_stride]) = matrix.parts();
        assert!(depth <= size[0] && columns <= size[1] && columns.is_multiple_of(LINE) && column_stride == 1);
        Self { start, depth, columns, row_stride, width_bits: usize::BITS - 1, panel_stride: 0, memory: PhantomData }
    }

    #[inline(always)]
    fn column(self, column: usize) -> *const f32 {
        let panel = column >> self.width_bits;
        self.start.wrapping_add(panel * self.panel_stride + column - (panel << self.width_bits))
    }
}

impl Matmuls {
    /// The columns of a tile, and so of a panel of packed weights.
    pub(super) fn panel_width(self) -> usize {
        match self.level.instructions() {
            Instructions::EmulatedAvx512Bf16 => 64,
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 | Instructions::Avx512Bf16 => 64,
            _ => 16,
        }
    }

    /// Each sum is taken in order of depth, so a row's result does not depend on the rows around it.
    pub fn multiply(self, m: Multiply<'_>) {
        let (_, [rows, depth], _) = m.left.parts();
        assert!(depth == m.right.depth && (rows - 1) * m.sums_stride + m.right.columns <= m.sums.len());
        assert!(m.destination.as_ref().is_none_or(|to| to.size == [rows, m.right.columns]));
        assert!(m.dequantization.is_none_or(|of| of.size() == [rows, m.right.columns]));
        // SAFETY: the extents were checked above, and a `Level` exists only for instructions that this machine has.
        unsafe {
            match (self.word, self.level.instructions()) {
                (Word::Float, Instructions::Portable) => tiles::<vector::Portable, 2>(m),
                (Word::Float, Instructions::EmulatedAvx512Bf16) => tiles::<vector::Emulated, 4>(m),
                (Word::Bf16Pair, Instructions::EmulatedAvx512Bf16) => tiles::<vector::EmulatedPairs, 4>(m),
                (Word::FourBytes, Instructions::EmulatedAvx512Bf16) => tiles::<vector::EmulatedBytes, 1>(m),
                #[cfg(target_arch = "aarch64")]
                (Word::Float, Instructions::Neon) => tiles::<vector::arm::Neon, 4>(m),
                #[cfg(target_arch = "aarch64")]
                (Word::FourBytes, Instructions::Neon) => neon_bytes(m),
                #[cfg(target_arch = "x86_64")]
                (Word::Float, Instructions::Avx2) => avx2(m),
                #[cfg(target_arch = "x86_64")]
                (Word::Float, Instructions::Avx512 | Instructions::Avx512Bf16) => avx512(m),
                #[cfg(target_arch = "x86_64")]
                (Word::Bf16Pair, Instructions::Avx512Bf16) => avx512_pairs(m),
                #[cfg(target_arch = "x86_64")]
                (Word::I16Pair, Instructions::Avx2) => avx2_integers(m),
                #[cfg(target_arch = "x86_64")]
                (Word::I16Pair, Instructions::Avx512) => avx512_integers(m),
                #[cfg(target_arch = "x86_64")]
                (Word::FourBytes, Instructions::Avx512 | Instructions::Avx512Bf16) => avx512_bytes(m),
                (Word::I16Pair, _) => tiles::<vector::PortableIntegers, 2>(m),
                (Word::Bf16Pair | Word::FourBytes, _) => unreachable!("this level has no such words"),
            }
        }
    }
}

macro_rules! tiles_with {
    ($name:ident, $architecture:literal, $features:literal, $vector:ty, $vectors:literal) => {
        #[cfg(target_arch = $architecture)]
        #[target_feature(enable = $features)]
        unsafe fn $name(m: Multiply<'_>) {
            // SAFETY: the caller checked the extents.
            unsafe { tiles::<$vector, $vectors>(m) }
        }
    };
}

tiles_with!(avx2, "x86_64", "avx2,fma", vector::x86::Avx2, 2);
tiles_with!(avx2_integers, "x86_64", "avx2", vector::x86::Avx2Integers, 2);
tiles_with!(avx512, "x86_64", "avx512f", vector::x86::Avx512, 4);
tiles_with!(avx512_integers, "x86_64", "avx512f,avx512bw", vector::x86::Avx512Integers, 4);
tiles_with!(avx512_pairs, "x86_64", "avx512f,avx512bf16", vector::x86::Avx512Pairs, 4);
tiles_with!(avx512_bytes, "x86_64", "avx512f,avx512vnni", vector::x86::Avx512Bytes, 4);
tiles_with!(neon_bytes, "aarch64", "neon,dotprod", vector::arm::NeonBytes, 4);

/// Covers the sums with tiles `VECTORS` wide, and what is left with narrower ones.
///
/// # Safety
/// Here and below: the machine has `V`'s instructions, and `m`'s slices hold its extents.
#[inline(always)]
unsafe fn tiles<V: Vector, const VECTORS: usize>(mut m: Multiply<'_>) {
    let columns = m.right.columns;
    let mut column = 0;
    while column < columns {
        let fits = column + VECTORS * V::LANES <= columns;
        // SAFETY: the columns are a multiple of `LINE`, and so of the lanes.
        unsafe { if fits { tile_column::<V, VECTORS>(&mut m, column) } else { tile_column::<V, 1>(&mut m, column) } }
        column += if fits { VECTORS * V::LANES } else { V::LANES };
    }
}

#[inline(always)]
unsafe fn tile_column<V: Vector, const VECTORS: usize>(m: &mut Multiply<'_>, column: usize) {
    let (_, [all, _], [row_stride, depth_stride]) = m.left.parts();
    let right_stride = m.right.row_stride;
    let strides = [row_stride, depth_stride, right_stride];
    let width = VECTORS * V::LANES;
    let mut row = 0;
    while row < all {
        // A tile of one or two rows waits on its own sums, so the last two share their rows.
        let rows = match all - row {
            7 | 8 => 4,
            left => left.min(TILE_ROWS),
        };
        // SAFETY: the tile lies within the sums.
        unsafe {
            match rows {
                1 => tile::<V, 1, VECTORS, false>(m, [row, column], strides),
                2 => tile::<V, 2, VECTORS, false>(m, [row, column], strides),
                3 => tile::<V, 3, VECTORS, false>(m, [row, column], strides),
                4 => tile::<V, 4, VECTORS, false>(m, [row, column], strides),
                5 => tile::<V, 5, VECTORS, false>(m, [row, column], strides),
                // With constant strides, the common cases spend next to no instructions on addresses.
                _ if VECTORS > 1 && right_stride == width && depth_stride == 1 => {
                    tile::<V, TILE_ROWS, VECTORS, true>(m, [row, column], [row_stride, 1, width]);
                }
                _ if VECTORS > 1 && !V::IS_INTEGER && strides == [1, TILE_ROWS, width] => {
                    tile::<V, TILE_ROWS, VECTORS, true>(m, [row, column], [1, TILE_ROWS, width]);
                }
                _ => tile::<V, TILE_ROWS, VECTORS, false>(m, [row, column], strides),
            }
        }
        row += rows;
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "closures and iterators would not get the caller's instructions")]
unsafe fn tile<V: Vector, const ROWS: usize, const VECTORS: usize, const HAS_CONSTANT_STRIDES: bool>(
    m: &mut Multiply<'_>,
    [row, column]: [usize; 2],
    [row_stride, depth_stride, right_stride]: [usize; 3],
) {
    let (left, [_, depth], _) = m.left.parts();
    // SAFETY: every access is to a row, a column and a depth within `m`'s extents.
    unsafe {
        // Three rows are within reach of one pointer and a scaled index.
        let mut upper = left.add(row * row_stride);
        let mut lower = upper.wrapping_add(3 * row_stride);
        let mut right = m.right.column(column);
        let corner = m.sums.as_mut_ptr().add(row * m.sums_stride + column);

        let mut sums = [[V::zero(); VECTORS]; ROWS];
        if m.accumulate {
            for r in 0..ROWS {
                for v in 0..VECTORS {
                    sums[r][v] = V::load(corner.add(r * m.sums_stride + v * V::LANES));
                }
            }
        }
        macro_rules! steps {
            ($count:literal) => {
                for step in 0..$count {
                    let mut across = [V::zero(); VECTORS];
                    for v in 0..VECTORS {
                        across[v] = V::load(right.add(step * right_stride + v * V::LANES));
                    }
                    for r in 0..ROWS {
                        let rows = if r < 3 { upper } else { lower };
                        let word = V::splat(*rows.add(r % 3 * row_stride + step * depth_stride));
                        for v in 0..VECTORS {
                            sums[r][v] = sums[r][v].add_product(word, across[v]);
                        }
                    }
                }
                upper = opaque(upper.wrapping_add($count * depth_stride));
                lower = opaque(lower.wrapping_add($count * depth_stride));
                right = right.wrapping_add($count * right_stride);
            };
        }
        // With strides in registers, the addresses of two steps at once make the compiler spill sums.
        macro_rules! two_steps {
            () => {
                if HAS_CONSTANT_STRIDES {
                    steps!(2);
                } else {
                    steps!(1);
                    steps!(1);
                }
            };
        }
        // A prefetch at every step would crowd out the operands' own loads.
        let mut wanted = m.prefetches.lines().min(depth / 2);
        let rest = depth - 2 * wanted;
        while wanted > 0 {
            let StridedLines { first: mut line, stride, lines } = m.prefetches.take(wanted);
            for _ in 0..lines {
                prefetch(line);
                line = line.wrapping_add(stride);
                two_steps!();
            }
            wanted -= lines;
        }
        for _ in 0..rest % 2 {
            steps!(1);
        }
        for _ in 0..rest / 2 {
            two_steps!();
        }
        if V::IS_INTEGER
            && let Some(dequantization) = &m.dequantization
        {
            dequantization.apply(&mut sums, [row, column]);
        }
        if let Some(destination) = &m.destination {
            return destination.store(sums, [row, column]);
        }
        for r in 0..ROWS {
            for v in 0..VECTORS {
                sums[r][v].store(corner.add(r * m.sums_stride + v * V::LANES));
            }
        }
    }
}

/// Hides where a pointer came from. The compiler would otherwise derive each row's address from the last row's, in every
/// turn of the loop.
#[inline(always)]
fn opaque(pointer: *const f32) -> *const f32 {
    #[cfg(target_arch = "x86_64")]
    let pointer = pointer.map_addr(|mut address| {
        // SAFETY: it is empty.
        unsafe { std::arch::asm!("/* {0} */", inout(reg) address, options(pure, nomem, nostack, preserves_flags)) };
        address
    });
    pointer
}
