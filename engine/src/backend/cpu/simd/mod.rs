//! The choice of vector instructions at run time.

use std::array;

use half::{bf16, f16};

use super::element::{Element, Lane};

/// The number of lanes in a vector.
pub(super) const WIDTH: usize = 16;

/// Vectors of `L`.
pub(super) trait Arithmetic<L: Lane>: Copy {
    type Vector: Copy;
    /// How many vectors of `f32` fit the registers.
    const REGISTERS: usize;
    /// Whether it pays to ask for memory that is read in order. It does on a Xeon with AVX-512, and not on an EPYC with AVX2.
    const PREFETCHES: bool = false;

    fn load(self, values: &[L; WIDTH]) -> Self::Vector;
    fn store(self, vector: Self::Vector) -> [L; WIDTH];
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `a[0], b[0], a[1], b[1]` and so on.
    fn interleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2];

    #[inline(always)]
    fn splat(self, value: L) -> Self::Vector {
        self.load(&[value; WIDTH])
    }
}

/// A set of vector instructions. A value of the type proves that the processor has them.
pub(super) trait Simd: Arithmetic<f32> {
    /// Calls `body` with these instructions enabled. They reach only the code that is inlined into it.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;
    fn load_bf16(self, values: &[bf16; WIDTH]) -> Self::Vector;
    fn load_f16(self, values: &[f16; WIDTH]) -> Self::Vector;
    /// One lane of [`Arithmetic::mul_add`], with the same rounding.
    fn mul_add_lane(self, a: f32, b: f32, c: f32) -> f32;
    fn sum(self, vector: Self::Vector) -> f32;
}

/// Asks for the memory at `address` in the first cache. Any address will do.
#[inline(always)]
pub(super) fn prefetch(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    x86::prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address);
}

/// The same, in the second cache.
#[inline(always)]
pub(super) fn prefetch_far(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    x86::prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address);
}

/// Evaluates `$body` with `$simd` as the best [`Simd`] that the processor has, and with it enabled.
macro_rules! with_simd {
    ($simd:pat => $body:expr) => {
        'chosen: {
            #[cfg(target_arch = "x86_64")]
            if let Some(simd) = $crate::backend::cpu::simd::x86::Avx512::detect() {
                break 'chosen with_simd!(simd, $simd => $body);
            } else if let Some(simd) = $crate::backend::cpu::simd::x86::Avx2::detect() {
                break 'chosen with_simd!(simd, $simd => $body);
            }
            break 'chosen with_simd!($crate::backend::cpu::simd::Portable, $simd => $body);
        }
    };
    ($chosen:expr, $simd:pat => $body:expr) => {{
        let $simd = $chosen;
        $crate::backend::cpu::simd::Simd::enable($chosen, #[inline(always)] || $body)
    }};
}

pub(super) use with_simd;

/// Plain arrays, which the compiler maps to the instructions that every processor of the target has.
#[derive(Clone, Copy)]
pub(super) struct Portable;

impl<L: Lane> Arithmetic<L> for Portable {
    type Vector = [L; WIDTH];
    const REGISTERS: usize = 8;

    #[inline(always)]
    fn load(self, values: &[L; WIDTH]) -> Self::Vector {
        *values
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> [L; WIDTH] {
        vector
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        array::from_fn(|i| a[i].plus(b[i]))
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, mut c: Self::Vector) -> Self::Vector {
        for i in 0..WIDTH {
            c[i] = a[i].times(b[i]).plus(c[i]);
        }
        c
    }

    #[inline(always)]
    fn interleave(self, a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2] {
        [0, WIDTH / 2].map(|first| array::from_fn(|i| if i % 2 == 0 { a } else { b }[first + i / 2]))
    }
}

impl Simd for Portable {
    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; WIDTH]) -> Self::Vector {
        values.map(Element::widen)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; WIDTH]) -> Self::Vector {
        values.map(Element::widen)
    }

    #[inline(always)]
    fn mul_add_lane(self, a: f32, b: f32, c: f32) -> f32 {
        a * b + c
    }

    #[inline(always)]
    fn sum(self, vector: Self::Vector) -> f32 {
        vector.iter().sum()
    }
}

#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;
