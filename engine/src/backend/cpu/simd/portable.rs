//! The vectors of a processor that has none of the sets of instructions beside this file.

use std::array;

use half::{bf16, f16};

use super::vector::{Arithmetic, Simd, WIDTH};
use crate::backend::cpu::element::{CpuElement, Lane};

/// Plain arrays, which the compiler maps to the instructions that every processor of the target has.
#[derive(Clone, Copy)]
pub(crate) struct Portable;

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
        values.map(CpuElement::widen)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; WIDTH]) -> Self::Vector {
        values.map(CpuElement::widen)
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
