//! Loops that the compiler vectorises, and the `f32` functions that are common enough to need that.

use super::{element::Lane, simd::with_simd};

/// `out[i] = f(a[i])`.
#[inline(always)]
#[expect(
    clippy::redundant_locals,
    reason = "what a copy has captured cannot be in `out`, and so stays in registers"
)]
pub(super) fn unary<A: Copy, T>(out: &mut [T], a: &[A], f: impl Fn(A) -> T + Copy) {
    with_simd!(_ => {
        let f = f;
        for (out, &a) in out.iter_mut().zip(a) {
            *out = f(a);
        }
    });
}

/// `out[i] = f(out[i])`.
#[inline(always)]
#[expect(clippy::redundant_locals, reason = "as in `unary`")]
pub(super) fn update<T: Copy>(out: &mut [T], f: impl Fn(T) -> T + Copy) {
    with_simd!(_ => {
        let f = f;
        for out in out.iter_mut() {
            *out = f(*out);
        }
    });
}

/// `out[i] = f(a[i], b[i])`.
#[inline(always)]
pub(super) fn binary<A: Copy, T>(out: &mut [T], a: &[A], b: &[A], f: impl Fn(A, A) -> T) {
    with_simd!(_ => for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *out = f(a, b);
    });
}

/// `out[i] = a[i]`, in a few instructions where there are `N`.
#[inline(always)]
pub(super) fn copy<T: Copy, const N: usize>(out: &mut [T], a: &[T]) {
    match (<&mut [T; N]>::try_from(&mut *out), <&[T; N]>::try_from(a)) {
        (Ok(out), Ok(a)) => *out = *a,
        _ => out.copy_from_slice(a),
    }
}

/// Combines `values`, of which there is at least one, lane by lane and then in pairs.
#[inline(always)]
pub(super) fn fold<L: Lane>(values: &[L], combine: impl Fn(L, L) -> L) -> L {
    let (chunks, rest) = values.as_chunks::<16>();
    let Some((&(mut lanes), chunks)) = chunks.split_first() else {
        return rest.iter().copied().reduce(combine).unwrap_or_default();
    };
    for chunk in chunks {
        for i in 0..16 {
            lanes[i] = combine(lanes[i], chunk[i]);
        }
    }
    // Seeing the pairs, the compiler would narrow the vectors of the loop above to suit them.
    let mut lanes = std::hint::black_box(lanes);
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            lanes[i] = combine(lanes[i], lanes[i | half]);
        }
    }
    rest.iter().copied().fold(lanes[0], combine)
}

/// `(n, p)` such that `exp(x) = 2^n * (1 + p)`.
#[inline(always)]
fn split_exp(x: f32) -> (i32, f32) {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // The logarithm of 2 in two parts, of which the first has exact small multiples.
    const HIGH: f32 = 355.0 / 512.0;
    const LOW: f32 = (std::f64::consts::LN_2 - HIGH as f64) as f32;
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let n = shifted - ROUNDER;
    let r = x - n * HIGH - n * LOW;
    let tail = 1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0));
    let series = 0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * tail));
    (shifted.to_bits().wrapping_sub(ROUNDER.to_bits()).cast_signed(), r + r * r * series)
}

#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits(n.wrapping_add(127).cast_unsigned() << 23)
}

/// Within two units in the last place.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    let (n, p) = split_exp(x.clamp(-105.0, 89.0));
    // Two factors reach subnormal numbers and infinity, which one cannot.
    (1.0 + p) * power_of_two(n >> 1) * power_of_two(n.wrapping_sub(n >> 1))
}

/// Within four units in the last place.
#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    let (n, p) = split_exp((2.0 * x.abs()).clamp(0.0, 20.0));
    let exp_minus_one = power_of_two(n) * p + (power_of_two(n) - 1.0);
    (exp_minus_one / (exp_minus_one + 2.0)).copysign(x)
}
