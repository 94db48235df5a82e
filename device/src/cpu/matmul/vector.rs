//! The few instructions that a matmul's inner loop needs, for each level.

use std::array::from_fn;

use bytemuck::{Pod, cast, cast_slice};

/// A register of 32-bit *words*. An operand's is a [`Word`](super::Word); a sum's is an fp32, or the bits of an i32.
///
/// # Safety
/// The methods need the implementation's instructions, and pointers to `LANES` words (`splat`: to one).
pub trait Vector: Copy {
    const LANES: usize;
    const IS_INTEGER: bool;

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: every implementation is plain floats.
        unsafe { std::mem::zeroed() }
    }

    #[inline(always)]
    unsafe fn load(words: *const f32) -> Self {
        // SAFETY: by the trait's contract.
        unsafe { words.cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, words: *mut f32) {
        // SAFETY: by the trait's contract.
        unsafe { words.cast::<Self>().write_unaligned(self) }
    }

    /// Lane by lane, which the compiler turns into whole vectors.
    #[inline(always)]
    fn zip(mut self, other: Self, both: impl Fn(f32, f32) -> f32) -> Self {
        for lane in 0..Self::LANES {
            // SAFETY: every implementation is plain floats.
            unsafe {
                let own = (&raw mut self).cast::<f32>().add(lane);
                *own = both(*own, *(&raw const other).cast::<f32>().add(lane));
            }
        }
        self
    }

    unsafe fn splat(word: f32) -> Self;

    /// `self + a * b`
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
}

macro_rules! vector {
    ($(#[$meta:meta])* $name:ident($register:ty), is_integer: $is_integer:literal, splat: $splat:expr, add_product: $add_product:expr) => {
        $(#[$meta])*
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct $name($register);

        #[allow(unused_unsafe, reason = "the portable levels need none")]
        impl Vector for $name {
            const LANES: usize = size_of::<Self>() / size_of::<f32>();
            const IS_INTEGER: bool = $is_integer;

            #[inline(always)]
            unsafe fn splat(word: f32) -> Self {
                // SAFETY: by the trait's contract.
                Self(unsafe { $splat(word) })
            }

            #[inline(always)]
            unsafe fn add_product(self, a: Self, b: Self) -> Self {
                // SAFETY: by the trait's contract.
                Self(unsafe { $add_product(a.0, b.0, self.0) })
            }
        }
    };
}

vector!(Portable([f32; 4]), is_integer: false, splat: repeat, add_product: multiply_add);
vector!(Emulated([f32; 16]), is_integer: false, splat: repeat, add_product: multiply_add);
vector!(EmulatedPairs([f32; 16]), is_integer: false, splat: repeat, add_product: multiply_add_pairs);
vector!(PortableIntegers([f32; 4]), is_integer: true, splat: repeat, add_product: multiply_add_integers::<4, i16, i16, 2>);
vector!(EmulatedBytes([f32; 16]), is_integer: true, splat: repeat, add_product: multiply_add_integers::<16, i8, u8, 4>);

#[inline(always)]
fn repeat<const N: usize>(word: f32) -> [f32; N] {
    [word; N]
}

#[inline(always)]
fn multiply_add<const N: usize>(a: [f32; N], b: [f32; N], sum: [f32; N]) -> [f32; N] {
    from_fn(|lane| sum[lane] + a[lane] * b[lane])
}

/// As `VDPBF16PS` is documented: the high halves' product is added first.
#[inline(always)]
fn multiply_add_pairs(a: [f32; 16], b: [f32; 16], sum: [f32; 16]) -> [f32; 16] {
    let high = |word: f32| f32::from_bits(word.to_bits() & 0xffff_0000);
    let low = |word: f32| f32::from_bits(word.to_bits() << 16);
    from_fn(|lane| sum[lane] + high(a[lane]) * high(b[lane]) + low(a[lane]) * low(b[lane]))
}

/// A dot product in each lane, for words of `DEPTH` integers.
#[inline(always)]
fn multiply_add_integers<const N: usize, A, B, const DEPTH: usize>(a: [f32; N], b: [f32; N], sum: [f32; N]) -> [f32; N]
where
    A: Pod + Into<i32>,
    B: Pod + Into<i32>,
{
    from_fn(|lane| {
        let (a, b): (&[A], &[B]) = (cast_slice(&a[lane..=lane]), cast_slice(&b[lane..=lane]));
        cast((0..DEPTH).fold(cast::<f32, i32>(sum[lane]), |sum, i| sum.wrapping_add(a[i].into() * b[i].into())))
    })
}

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::{
        __m256, __m512, __m512bh, _mm256_add_epi32, _mm256_fmadd_ps, _mm256_madd_epi16, _mm256_set1_ps,
        _mm512_add_epi32, _mm512_dpbf16_ps, _mm512_dpbusd_epi32, _mm512_fmadd_ps, _mm512_madd_epi16, _mm512_set1_ps,
    };
    use std::mem::transmute;

    use bytemuck::cast;

    use super::Vector;

    vector!(Avx2(__m256), is_integer: false, splat: _mm256_set1_ps, add_product: _mm256_fmadd_ps);
    vector!(Avx512(__m512), is_integer: false, splat: _mm512_set1_ps, add_product: _mm512_fmadd_ps);
    vector!(Avx512Pairs(__m512), is_integer: false, splat: _mm512_set1_ps, add_product: dot_pairs);
    vector!(Avx2Integers(__m256), is_integer: true, splat: _mm256_set1_ps, add_product: dot_integers);
    vector!(Avx512Integers(__m512), is_integer: true, splat: _mm512_set1_ps, add_product: dot_integers_512);
    vector!(Avx512Bytes(__m512), is_integer: true, splat: _mm512_set1_ps, add_product: dot_bytes);

    #[inline(always)]
    unsafe fn dot_integers(a: __m256, b: __m256, sum: __m256) -> __m256 {
        // SAFETY: the caller has AVX2.
        cast(unsafe { _mm256_add_epi32(cast(sum), _mm256_madd_epi16(cast(a), cast(b))) })
    }

    #[inline(always)]
    unsafe fn dot_integers_512(a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: the caller has AVX-512 BW.
        cast(unsafe { _mm512_add_epi32(cast(sum), _mm512_madd_epi16(cast(a), cast(b))) })
    }

    /// `b` is unsigned.
    #[inline(always)]
    unsafe fn dot_bytes(a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: the caller has VNNI.
        cast(unsafe { _mm512_dpbusd_epi32(cast(sum), cast(b), cast(a)) })
    }

    #[inline(always)]
    unsafe fn dot_pairs(a: __m512, b: __m512, sum: __m512) -> __m512 {
        // SAFETY: both types are 64 plain bytes, and the caller has the instruction.
        unsafe { _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b)) }
    }
}

#[cfg(target_arch = "aarch64")]
pub mod arm {
    use std::arch::aarch64::{float32x4_t, vdupq_n_f32, vfmaq_f32};

    use super::Vector;

    vector!(Neon(float32x4_t), is_integer: false, splat: vdupq_n_f32, add_product: fused_multiply_add);
    vector!(NeonBytes(float32x4_t), is_integer: true, splat: vdupq_n_f32, add_product: dot_bytes);

    /// The intrinsic is not stable yet.
    #[inline]
    #[target_feature(enable = "neon,dotprod")]
    unsafe fn dot_bytes(a: float32x4_t, b: float32x4_t, mut sum: float32x4_t) -> float32x4_t {
        // SAFETY: the caller has the instruction, which touches only these registers.
        unsafe {
            std::arch::asm!(
                "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                inout(vreg) sum, in(vreg) a, in(vreg) b,
                options(pure, nomem, nostack),
            );
        }
        sum
    }

    #[inline(always)]
    unsafe fn fused_multiply_add(a: float32x4_t, b: float32x4_t, sum: float32x4_t) -> float32x4_t {
        // SAFETY: the caller has NEON.
        unsafe { vfmaq_f32(sum, a, b) }
    }
}
