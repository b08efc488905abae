//! The arithmetic that running a move and pricing it have in common.

use std::ops::{Add, Mul, Sub};

use crate::{Expr, Mesh, Run};

/// A position or a length: an [`Expr`] to run a transfer, or its value to price one.
pub trait Number: Clone + From<i64> + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {
    /// The smaller of two.
    fn least(self, other: Self) -> Self;
    /// The larger of two.
    fn most(self, other: Self) -> Self;
    /// The length of a full chunk, if this is cut among `ranks`.
    fn chunk(self, ranks: usize) -> Self;
    /// The part of this extent at `coord` of `axis`, if that is ragged. Prices take all cuts for even.
    fn ragged(&self, _: &Mesh, _axis: usize, _coord: usize) -> Option<Run<Self>> {
        None
    }
    /// The same value, which is known not to exceed `limit`.
    fn within(self, _limit: &Self) -> Self {
        self
    }
}

impl Number for Expr {
    fn least(self, other: Self) -> Self {
        self.at_most(other)
    }

    fn most(self, other: Self) -> Self {
        self.at_least(other)
    }

    fn chunk(self, ranks: usize) -> Self {
        self.div_ceil(ranks)
    }

    fn ragged(&self, mesh: &Mesh, axis: usize, coord: usize) -> Option<Run> {
        let counts = mesh.counts(self, axis)?;
        Some(Run { start: counts[..coord].iter().sum(), len: counts[coord].clone() })
    }

    fn within(self, limit: &Self) -> Self {
        self.at_most(limit.bound())
    }
}

impl Number for i128 {
    fn least(self, other: Self) -> Self {
        self.min(other)
    }

    fn most(self, other: Self) -> Self {
        self.max(other)
    }

    fn chunk(self, ranks: usize) -> Self {
        // A narrow division is far quicker.
        let wide = || self.unsigned_abs().div_ceil(ranks as u128) as i128;
        u64::try_from(self).map_or_else(|_| wide(), |len| len.div_ceil(ranks as u64).into())
    }
}
