//! The Rust types of elements in memory, and the three types that arithmetic is done in.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::dtype::DType;

/// A type that the CPU computes in: `f32`, `f64`, or `i64` for all integers and bools.
pub(super) trait Lane: Pod + Default + PartialOrd + Send + Sync {
    /// The type that long sums are kept in.
    type Total: Lane + From<Self>;

    fn from_total(total: Self::Total) -> Self;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    /// NaN if either is.
    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        if (self > other) | self.ne(&self) { self } else { other }
    }

    /// NaN if either is.
    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        if (self < other) | self.ne(&self) { self } else { other }
    }
}

macro_rules! lane {
    ($type:ty, $total:ty, $plus:path, $times:path) => {
        impl Lane for $type {
            type Total = $total;

            #[inline(always)]
            fn from_total(total: $total) -> Self {
                total as $type
            }

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    };
}

lane!(f32, f64, std::ops::Add::add, std::ops::Mul::mul);
lane!(f64, f64, std::ops::Add::add, std::ops::Mul::mul);
lane!(i64, i64, i64::wrapping_add, i64::wrapping_mul);

/// How a [`DType`] is stored. A bool is a `u8`.
pub(super) trait CpuElement: Pod + Send + Sync {
    const DTYPE: DType;
    type Lane: Lane;

    fn widen(self) -> Self::Lane;
    /// Floats round to nearest even, and integers wrap.
    fn narrow(lane: Self::Lane) -> Self;
}

macro_rules! element {
    ($type:ty, $dtype:ident, $lane:ty, $widen:expr, $narrow:expr) => {
        impl CpuElement for $type {
            const DTYPE: DType = DType::$dtype;
            type Lane = $lane;

            #[inline(always)]
            fn widen(self) -> $lane {
                $widen(self)
            }

            #[inline(always)]
            fn narrow(lane: $lane) -> Self {
                $narrow(lane)
            }
        }
    };
}

element!(u8, Bool, i64, |byte| i64::from(byte != 0), |lane| u8::from(lane != 0));
element!(i32, I32, i64, i64::from, |lane| lane as i32);
element!(i64, I64, i64, i64::from, i64::from);
element!(f16, F16, f32, widen_f16, f16::from_f32);
element!(bf16, BF16, f32, |half: bf16| f32::from_bits(u32::from(half.to_bits()) << 16), narrow_bf16);
element!(f32, F32, f32, f32::from, f32::from);
element!(f64, F64, f64, f64::from, f64::from);

/// Unlike the conversions of the `half` crate, this and the next have no branch, so their loops vectorise.
#[inline(always)]
fn widen_f16(half: f16) -> f32 {
    let bits = u32::from(half.to_bits());
    let magnitude = bits & 0x7fff;
    let finite = (magnitude << 13).wrapping_add((127 - 15) << 23);
    let subnormal = (magnitude as f32 / (1 << 24) as f32).to_bits();
    let wide = if magnitude < 0x400 { subnormal } else { finite };
    let special = if magnitude >= 0x7c00 { 0x7f80_0000 } else { 0 };
    f32::from_bits((bits & 0x8000) << 16 | wide | special)
}

#[inline(always)]
fn narrow_bf16(value: f32) -> bf16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff).wrapping_add(bits >> 16 & 1);
    bf16::from_bits((if value.is_nan() { bits | 0x40_0000 } else { rounded } >> 16) as u16)
}
