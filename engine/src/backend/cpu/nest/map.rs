//! Elementwise ops and reductions on registers.

use std::cmp::Ordering;

use super::register::Register;
use crate::{
    backend::cpu::{
        element::{CpuElement, Lane},
        math::{self, binary, unary, update},
        simd::with_simd,
    },
    dtype::{DType, with_dtype},
    error::{Error, Result},
    ir::graph::{op::ReduceOp, scalar::MapOp},
};

/// Fills `out` with `op` of `operands`, of which the last has the type `from`. Of two operands, one may be
/// [single](Register::single) and shorter than `out`.
pub(crate) fn apply(op: MapOp, from: DType, to: DType, operands: &[&Register], out: &mut Register) -> Result {
    let done = match (op, operands, from.widened()) {
        (MapOp::Cast, [a], _) => cast(from, to, a, out),
        (MapOp::Bitcast, [a], _) => bitcast(from, to, a, out),
        (MapOp::Unpack(code), ..) => {
            two(operands, out, move |word: i64, at| code.value(word as u32, at as usize))
        }
        (_, _, DType::F32) => any::<f32>(op, operands, out).or_else(|| f32::float(op, operands, out)),
        (_, _, DType::F64) => any::<f64>(op, operands, out).or_else(|| f64::float(op, operands, out)),
        _ => any::<i64>(op, operands, out).or_else(|| integer(op, from, operands, out)),
    };
    done.ok_or_else(|| Error::internal(format!("no {op:?} of {} operands of {from}", operands.len())))?;
    if !matches!(op, MapOp::Eq | MapOp::Lt | MapOp::Le | MapOp::Select | MapOp::Max | MapOp::Min) {
        round(to, out);
    }
    Ok(())
}

/// Rounds or wraps the lanes to `dtype`.
pub(super) fn round(dtype: DType, register: &mut Register) {
    fn round_as<E: CpuElement>(register: &mut Register) {
        if size_of::<E>() < size_of::<E::Lane>() {
            update(register.lanes_mut(), |lane| E::narrow(lane).widen());
        }
    }
    with_dtype!(dtype, plain E => round_as::<E>(register));
}

#[inline(always)]
fn one<A: Lane, T: Lane>(
    operands: &[&Register],
    out: &mut Register,
    f: impl Fn(A) -> T + Copy,
) -> Option<()> {
    let [a] = operands else { return None };
    unary(out.lanes_mut(), a.lanes(), f);
    Some(())
}

#[inline(always)]
fn two<A: Lane, T: Lane>(
    operands: &[&Register],
    out: &mut Register,
    f: impl Fn(A, A) -> T + Copy,
) -> Option<()> {
    let [a, b] = operands else { return None };
    match (a.single(), b.single()) {
        (Some(a), None) => unary(
            out.lanes_mut(),
            b.lanes(),
            #[inline(always)]
            move |b| f(a, b),
        ),
        (None, Some(b)) => unary(
            out.lanes_mut(),
            a.lanes(),
            #[inline(always)]
            move |a| f(a, b),
        ),
        _ => binary(out.lanes_mut(), a.lanes(), b.lanes(), f),
    }
    Some(())
}

/// The ops that all types share.
fn any<L: Lane>(op: MapOp, operands: &[&Register], out: &mut Register) -> Option<()> {
    match op {
        MapOp::Add => two(operands, out, L::plus),
        MapOp::Mul => two(operands, out, L::times),
        MapOp::Max => two(operands, out, L::larger),
        MapOp::Min => two(operands, out, L::smaller),
        MapOp::Eq => two(operands, out, |a: L, b| i64::from(a == b)),
        MapOp::Lt => two(operands, out, |a: L, b| i64::from(a < b)),
        MapOp::Le => two(operands, out, |a: L, b| i64::from(a <= b)),
        MapOp::Select => {
            let [condition, a, b] = operands else { return None };
            let (out, condition) = (out.lanes_mut::<L>(), condition.lanes::<i64>());
            let (a, b) = (a.lanes::<L>(), b.lanes::<L>());
            with_simd!(_ => for ((out, &condition), (&a, &b)) in out.iter_mut().zip(condition).zip(a.iter().zip(b)) {
                *out = if condition != 0 { a } else { b };
            });
            Some(())
        }
        _ => None,
    }
}

trait Float {
    fn float(op: MapOp, operands: &[&Register], out: &mut Register) -> Option<()>;
}

macro_rules! float {
    ($type:ty, $exp:path, $tanh:path, $erf:path) => {
        impl Float for $type {
            fn float(op: MapOp, operands: &[&Register], out: &mut Register) -> Option<()> {
                match op {
                    MapOp::Neg => one(operands, out, |a: Self| -a),
                    MapOp::Abs => one(operands, out, Self::abs),
                    MapOp::Exp => one(
                        operands,
                        out,
                        #[inline(always)]
                        |a| $exp(a),
                    ),
                    MapOp::Log => one(operands, out, Self::ln),
                    MapOp::Sqrt => one(operands, out, Self::sqrt),
                    MapOp::Sin => one(operands, out, Self::sin),
                    MapOp::Cos => one(operands, out, Self::cos),
                    MapOp::Tanh => one(
                        operands,
                        out,
                        #[inline(always)]
                        |a| $tanh(a),
                    ),
                    MapOp::Erf => one(operands, out, $erf),
                    MapOp::Floor => one(operands, out, Self::floor),
                    MapOp::Pow => two(operands, out, Self::powf),
                    MapOp::Sub => two(operands, out, |a: Self, b| a - b),
                    MapOp::Div => two(operands, out, |a: Self, b| a / b),
                    _ => None,
                }
            }
        }
    };
}

float!(f32, math::exp, math::tanh, libm::erff);
float!(f64, f64::exp, f64::tanh, libm::erf);

fn integer(op: MapOp, dtype: DType, operands: &[&Register], out: &mut Register) -> Option<()> {
    let (count, bits) = if dtype == DType::I64 { (63, u64::MAX) } else { (31, u32::MAX.into()) };
    match op {
        MapOp::Neg => one(operands, out, i64::wrapping_neg),
        MapOp::Abs => one(operands, out, i64::wrapping_abs),
        MapOp::Sub => two(operands, out, i64::wrapping_sub),
        MapOp::Div => divide_small(operands, out).or_else(|| two(operands, out, divide)),
        MapOp::And => two(operands, out, |a: i64, b| a & b),
        MapOp::Or => two(operands, out, |a: i64, b| a | b),
        MapOp::Xor => two(operands, out, |a: i64, b| a ^ b),
        MapOp::Shl => two(operands, out, move |a: i64, b| a.wrapping_shl(b as u32 & count)),
        MapOp::Shr => {
            two(operands, out, move |a: i64, b| (a as u64 & bits).wrapping_shr(b as u32 & count) as i64)
        }
        _ => None,
    }
}

fn divide(a: i64, b: i64) -> i64 {
    if b == 0 { 0 } else { a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0)) }
}

/// Divides by multiplying, which vectorises, where the operands are like those of most index expressions.
fn divide_small(operands: &[&Register], out: &mut Register) -> Option<()> {
    let [a, b] = operands else { return None };
    let divisor = u32::try_from(b.lanes::<i64>()[0]).ok().filter(|&divisor| divisor > 0 && b.uniform)?;
    if a.uniform || a.lanes::<i64>().iter().fold(0, |all, lane| all | lane) >> 31 != 0 {
        return None;
    }
    let shift = 31 + u64::from(divisor).next_power_of_two().ilog2();
    let factor = (1u64 << shift) / u64::from(divisor) + 1;
    one(&[a], out, move |a: i64| factor.wrapping_mul(a as u64).wrapping_shr(shift) as i64)
}

/// Converts between lane types, so that [`round`] then gives the nearest value of `to`.
fn cast(from: DType, to: DType, a: &Register, out: &mut Register) -> Option<()> {
    let a = &[a];
    match (from.widened(), to) {
        (DType::F32, DType::Bool) => one(a, out, |a: f32| i64::from(a != 0.0)),
        (DType::F32, DType::I32) => one(a, out, |a: f32| i64::from(a as i32)),
        (DType::F32, DType::I64) => one(a, out, |a: f32| a as i64),
        (DType::F32, DType::F64) => one(a, out, |a: f32| f64::from(a)),
        (DType::F32, _) => one(a, out, |a: f32| a),
        (DType::F64, DType::Bool) => one(a, out, |a: f64| i64::from(a != 0.0)),
        (DType::F64, DType::I32) => one(a, out, |a: f64| i64::from(a as i32)),
        (DType::F64, DType::I64) => one(a, out, |a: f64| a as i64),
        (DType::F64, DType::F32) => one(a, out, |a: f64| a as f32),
        (DType::F64, DType::F64) | (_, DType::Bool | DType::I32 | DType::I64) => one(a, out, |a: i64| a),
        (DType::F64, _) => {
            one(a, out, |a: f64| to_odd(a as f32, a.abs().partial_cmp(&(a as f32).abs().into())))
        }
        (_, DType::F32) => one(a, out, |a: i64| a as f32),
        (_, DType::F64) => one(a, out, |a: i64| a as f64),
        _ => one(a, out, |a: i64| to_odd(a as f32, a.unsigned_abs().partial_cmp(&((a as f32).abs() as u64)))),
    }
}

/// Of the two floats around an inexact value, the one whose last bit is set. Rounding that again to a half
/// float is the same as rounding once. `exact` compares the value's magnitude with that of `nearest`.
fn to_odd(nearest: f32, exact: Option<Ordering>) -> f32 {
    match exact {
        Some(Ordering::Less) => f32::from_bits((nearest.to_bits() - 1) | 1),
        Some(Ordering::Greater) => f32::from_bits(nearest.to_bits() | 1),
        _ => nearest,
    }
}

fn bitcast(from: DType, to: DType, a: &Register, out: &mut Register) -> Option<()> {
    match (from, to) {
        (DType::F32, DType::I32) => one(&[a], out, |a: f32| i64::from(a.to_bits())),
        (DType::I32, DType::F32) => one(&[a], out, |a: i64| f32::from_bits(a as u32)),
        (DType::F64, DType::I64) | (DType::I64, DType::F64) => one(&[a], out, |a: i64| a),
        _ => None,
    }
}

/// Combines each row of `columns` lanes of `values` into its lane of `totals`.
pub(super) fn fold<L: Lane>(op: ReduceOp, values: &[L], columns: usize, totals: &mut [L::Total]) {
    macro_rules! fold_with {
        ($combine:path) => {
            with_simd!(_ => if columns == 1 {
                for (total, &value) in totals.iter_mut().zip(values) {
                    *total = $combine(*total, value.into());
                }
            } else {
                for (total, row) in totals.iter_mut().zip(values.chunks_exact(columns)) {
                    *total = $combine(*total, math::fold(row, $combine).into());
                }
            })
        };
    }
    match op {
        ReduceOp::Sum => fold_with!(Lane::plus),
        ReduceOp::Max => fold_with!(Lane::larger),
        ReduceOp::Min => fold_with!(Lane::smaller),
    }
}
