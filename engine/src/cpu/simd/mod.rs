//! The choice of vector instructions at run time.

use std::array;

use half::{bf16, f16};

use super::element::Element;

/// The number of `f32`s in a [`Simd::Vector`].
pub(super) const WIDTH: usize = 16;

/// A set of vector instructions. A value of the type proves that the processor has them.
pub(super) trait Simd: Copy {
    type Vector: Copy;

    /// Calls `body` with these instructions enabled. They reach only the code that is inlined into it.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;
    fn load(self, values: &[f32; WIDTH]) -> Self::Vector;
    fn load_bf16(self, values: &[bf16; WIDTH]) -> Self::Vector;
    fn load_f16(self, values: &[f16; WIDTH]) -> Self::Vector;
    fn store(self, vector: Self::Vector) -> [f32; WIDTH];
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// One lane of [`Simd::mul_add`], with the same rounding.
    fn mul_add_lane(self, a: f32, b: f32, c: f32) -> f32;
    fn sum(self, vector: Self::Vector) -> f32;

    /// Asks for the memory at `address` ahead of its use. Any address will do.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {
        #[cfg(target_arch = "x86_64")]
        x86::prefetch(_address);
    }
}

/// Evaluates `$body` with `$simd` as the best [`Simd`] that the processor has, and with it enabled.
macro_rules! with_simd {
    ($simd:pat => $body:expr) => {
        'chosen: {
            #[cfg(target_arch = "x86_64")]
            if let Some(simd) = $crate::cpu::simd::x86::Avx512::detect() {
                break 'chosen with_simd!(simd, $simd => $body);
            } else if let Some(simd) = $crate::cpu::simd::x86::Avx2::detect() {
                break 'chosen with_simd!(simd, $simd => $body);
            }
            break 'chosen with_simd!($crate::cpu::simd::Portable, $simd => $body);
        }
    };
    ($chosen:expr, $simd:pat => $body:expr) => {{
        let $simd = $chosen;
        $crate::cpu::simd::Simd::enable($chosen, #[inline(always)] || $body)
    }};
}

pub(super) use with_simd;

/// Plain arrays, which the compiler maps to the instructions that every processor of the target has.
#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Simd for Portable {
    type Vector = [f32; WIDTH];

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn load(self, values: &[f32; WIDTH]) -> Self::Vector {
        *values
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
    fn store(self, vector: Self::Vector) -> [f32; WIDTH] {
        vector
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        array::from_fn(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        array::from_fn(|i| a[i] * b[i] + c[i])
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
pub(super) mod x86;
