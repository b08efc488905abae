//! What a set of vector instructions provides.

use half::{bf16, f16};

use crate::backend::cpu::element::Lane;

/// The number of lanes in a vector.
pub(crate) const WIDTH: usize = 16;

/// Vectors of `L`.
pub(crate) trait Arithmetic<L: Lane>: Copy {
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
pub(crate) trait Simd: Arithmetic<f32> {
    /// Calls `body` with these instructions enabled. They reach only the code that is inlined into it.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;
    fn load_bf16(self, values: &[bf16; WIDTH]) -> Self::Vector;
    fn load_f16(self, values: &[f16; WIDTH]) -> Self::Vector;
    /// One lane of [`Arithmetic::mul_add`], with the same rounding.
    fn mul_add_lane(self, a: f32, b: f32, c: f32) -> f32;
    fn sum(self, vector: Self::Vector) -> f32;
}
