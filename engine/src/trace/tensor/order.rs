//! Finding the greatest and least elements by reductions, which need no gathered input.

use super::{elementwise::map, operand::Operand, reduce::Keep};
use crate::{
    dtype::DType,
    error::Result,
    ir::graph::scalar::MapOp,
    trace::{
        build::{composite, require, variable},
        handle::Tensor,
        record::{record, scope},
    },
};

/// Each of the top elements costs a pass over the input, so more are found by sorting.
const MOST_PASSES: usize = 16;
const LOW_HALF: i64 = u32::MAX as i64;

impl Tensor {
    /// The `i64` position of the greatest element along `dim`, which must not be empty.
    /// The first of equal elements wins, and NaN beats any number.
    #[track_caller]
    pub fn argmax(self, dim: isize) -> Tensor {
        composite("argmax", &[self], || Ok(self.leaders(dim, 1, Order::Falling)?[0].squeeze(dim)))
    }

    /// The `i64` position of the least element along `dim`, which must not be empty.
    /// The first of equal elements wins, and NaN beats any number.
    #[track_caller]
    pub fn argmin(self, dim: isize) -> Tensor {
        composite("argmin", &[self], || Ok(self.leaders(dim, 1, Order::Rising)?[0].squeeze(dim)))
    }

    /// The `k` greatest elements along `dim` and their `i64` positions, in the order in which
    /// [`argmax`](Tensor::argmax) would pick them.
    #[track_caller]
    pub fn topk(self, k: usize, dim: isize) -> (Tensor, Tensor) {
        let top = || {
            require("the number of elements to pick", k, self.locate(dim)?.1)?;
            if !(1..=MOST_PASSES).contains(&k) {
                let (values, sources) = self.sorted(dim, true)?;
                return Ok((variable(|| Ok(values.narrow(dim, 0, k)))?, sources.narrow(dim, 0, k)));
            }
            let (chosen, at) = (Tensor::cat(self.leaders(dim, k, Order::Falling)?, dim), self.locate(dim)?.0);
            let (all, along) = (self.unsqueeze(at as isize), at as isize + 1);
            let is_chosen = all.positions(at + 1)?.eq(chosen.unsqueeze(along));
            Ok((variable(|| Ok(is_chosen.select(all, lowest(self.element()?)).max(along)))?, chosen))
        };
        record("topk", &[self], || scope("topk", top)).unwrap_or((Tensor::FAILED, Tensor::FAILED))
    }

    /// The positions of the first `count` elements in `order`, each with size 1 along `dim`.
    fn leaders(self, dim: isize, count: usize, order: Order) -> Result<Vec<Tensor>> {
        let (at, extent) = self.locate(dim)?;
        require("the number of elements to pick", count, &extent)?;
        let (keys, positions) = (self.keys(order)?, self.positions(at)?);
        if self.element()?.bytes() <= 4 && extent.range().1 <= LOW_HALF {
            let packed = keys.shift_bits(MapOp::Shl, 32)? | (LOW_HALF - positions);
            Ok(leaders_of_packed(packed, dim, count))
        } else {
            Ok(leaders_of_wide(keys, positions, dim, count))
        }
    }

    /// `i64` keys that are greater for elements that come earlier in `order`, and equal for equal ones.
    /// They are within the range of `i32` for types of at most 32 bits.
    pub(super) fn keys(self, order: Order) -> Result<Tensor> {
        let dtype = self.element()?.widened();
        let (greatest, infinity) = match dtype {
            DType::F32 => (i32::MAX.into(), f32::INFINITY.to_bits().into()),
            DType::F64 => (i64::MAX, f64::INFINITY.to_bits() as i64),
            _ if order == Order::Falling => return Ok(self.cast(DType::I64)),
            _ => return Ok(!self.cast(DType::I64)),
        };
        // A float is a sign and a magnitude, so both zeros get the key 0.
        let bits = self.bits()?;
        let magnitude = bits & greatest;
        let late = if order == Order::Falling { bits.lt(0) } else { bits.ge(0) };
        Ok(magnitude.gt(infinity).select(greatest, late.select(-magnitude, magnitude)).cast(DType::I64))
    }

    /// The bits of these floats, of half floats once they are widened.
    pub(super) fn bits(self) -> Result<Tensor> {
        let dtype = self.element()?.widened();
        map(MapOp::Bitcast, &[self.cast(dtype)], if dtype == DType::F64 { DType::I64 } else { DType::I32 })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Order {
    Rising,
    Falling,
}

/// One reduction for each leader, over numbers that hold a key above an inverted position.
fn leaders_of_packed(packed: Tensor, dim: isize, count: usize) -> Vec<Tensor> {
    let mut left = packed;
    let next = |_| {
        let best = left.max(Keep(dim));
        left = packed.lt(best).select(packed, i64::MIN);
        LOW_HALF - (best & LOW_HALF)
    };
    (0..count).map(next).collect()
}

/// Two reductions for each leader: one for its key, and one for the first position that has it.
fn leaders_of_wide(keys: Tensor, positions: Tensor, dim: isize, count: usize) -> Vec<Tensor> {
    let (mut keys_left, mut positions_left) = (keys, positions);
    let next = |_| {
        let best = keys_left.max(Keep(dim));
        let leader = keys.eq(best).select(positions_left, i64::MAX).min(Keep(dim));
        let later = keys.lt(best) | (keys.eq(best) & positions.gt(leader));
        (keys_left, positions_left) = (later.select(keys, i64::MIN), later.select(positions, i64::MAX));
        leader
    };
    (0..count).map(next).collect()
}

fn lowest(dtype: DType) -> Operand {
    match dtype {
        DType::Bool => false.into(),
        DType::I32 => i32::MIN.into(),
        DType::I64 => i64::MIN.into(),
        _ => f64::NEG_INFINITY.into(),
    }
}
