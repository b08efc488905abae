//! The operands of the instructions that are no nests.

use shardstep_sharding::Expr;

use crate::ir::{
    kernel::{Access, Axis, BufferId},
    size::is_multiple,
};

/// A tensor inside a buffer. All counts are in elements; a stride of 0 repeats.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Strided {
    pub buffer: BufferId,
    pub offset: Expr,
    pub strides: Vec<usize>,
}

impl Strided {
    /// The element at the variables of `axes`, which run along the first dimensions.
    pub fn at(&self, axes: &[Axis]) -> Access {
        let steps = axes.iter().zip(&self.strides).map(|(axis, &stride)| Expr::from(axis.var) * stride);
        Access { buffer: self.buffer, at: steps.sum::<Expr>() + &self.offset }
    }

    /// Whether its rows are contiguous, and start at multiples of `count` elements.
    pub fn has_aligned_rows(&self, count: usize) -> bool {
        self.has_vectorised_rows(0, count)
    }

    /// Whether all its rows of `width` can be read with aligned, vectorised loads of `count` elements.
    pub fn has_vectorised_rows(&self, width: usize, count: usize) -> bool {
        let [outer @ .., 1] = &self.strides[..] else { return false };
        is_multiple(&self.offset, count) && outer.iter().chain([&width]).all(|n| n.is_multiple_of(count))
    }
}
