//! Sums, means, variances and extremes along dimensions.

use std::ops::RangeFull;

use shardstep_sharding::Expr;

use super::operand::floating;
use crate::{
    dtype::DType,
    error::Result,
    ir::graph::op::{Op, ReduceOp},
    trace::{
        build::{composite, distinct_positions, op},
        dim::Dim,
        handle::Tensor,
    },
};

/// The dimensions that a reduction removes. Pass one dimension, an array, slice or `Vec` of them, `..` for
/// all, or any of these in [`Keep`].
#[derive(Clone, Debug)]
pub struct ReduceDims {
    /// `None` stands for all.
    dims: Option<Vec<isize>>,
    keep: bool,
}

/// Keeps the reduced dimensions, with size 1: `x - x.mean(Keep(-1))`.
#[derive(Clone, Copy, Debug)]
pub struct Keep<T>(pub T);

impl<T: Into<ReduceDims>> From<Keep<T>> for ReduceDims {
    fn from(Keep(dims): Keep<T>) -> Self {
        ReduceDims { keep: true, ..dims.into() }
    }
}

impl From<RangeFull> for ReduceDims {
    fn from(_: RangeFull) -> Self {
        ReduceDims { dims: None, keep: false }
    }
}

impl From<Vec<isize>> for ReduceDims {
    fn from(dims: Vec<isize>) -> Self {
        ReduceDims { dims: Some(dims), keep: false }
    }
}

impl From<&[isize]> for ReduceDims {
    fn from(dims: &[isize]) -> Self {
        dims.to_vec().into()
    }
}

impl<const N: usize> From<[isize; N]> for ReduceDims {
    fn from(dims: [isize; N]) -> Self {
        dims.to_vec().into()
    }
}

impl From<isize> for ReduceDims {
    fn from(dim: isize) -> Self {
        vec![dim].into()
    }
}

impl ReduceDims {
    /// The sorted positions among `count` dimensions.
    fn positions(&self, count: usize) -> Result<Vec<usize>> {
        let Some(dims) = &self.dims else { return Ok((0..count).collect()) };
        let mut positions = distinct_positions(dims, count)?;
        positions.sort_unstable();
        Ok(positions)
    }

    /// How many elements of a tensor of `shape` go into each result.
    fn count(&self, shape: &[Expr]) -> Result<Dim> {
        Dim::new(self.positions(shape.len())?.iter().map(|&dim| &shape[dim]).product())
    }
}

impl Tensor {
    /// The sum, which is 0 over nothing. Bools are counted, as `i64`.
    #[track_caller]
    pub fn sum(self, dims: impl Into<ReduceDims>) -> Tensor {
        let dims = dims.into();
        op("sum", &[self], || self.reduce(ReduceOp::Sum, &dims))
    }

    /// The mean, as a float, which is NaN over nothing.
    #[track_caller]
    pub fn mean(self, dims: impl Into<ReduceDims>) -> Tensor {
        let dims = dims.into();
        composite("mean", &[self], || {
            let (count, dtype) = (dims.count(&self.extents()?)?, floating(self.element()?));
            Ok((self.cast(dtype.widened()).sum(dims) / count).cast(dtype))
        })
    }

    /// The variance, as a float. The sum of squares is divided by the count less `correction`, which is 1 by default in
    /// PyTorch, and 0 in NumPy.
    #[track_caller]
    pub fn var(self, dims: impl Into<ReduceDims>, correction: usize) -> Tensor {
        let dims = dims.into();
        composite("var", &[self], || {
            let (count, dtype) = (dims.count(&self.extents()?)?, floating(self.element()?));
            let x = self.cast(dtype.widened());
            let squares = (x - x.mean(Keep(dims.clone()))).square().sum(dims);
            Ok((squares / (count.max(correction) - correction)).cast(dtype))
        })
    }

    /// The logarithm of the sum of the exponentials, without their overflow. Over nothing, it is minus infinity.
    #[track_caller]
    pub fn logsumexp(self, dims: impl Into<ReduceDims>) -> Tensor {
        let dims = dims.into();
        composite("logsumexp", &[self], || {
            let dtype = floating(self.element()?);
            let x = self.cast(dtype.widened());
            let top = x.stop_gradient().max(Keep(dims.clone()));
            let top = top.abs().lt(f64::INFINITY).select(top, 0);
            let total = (x - top).exp().sum(dims).log();
            Ok((total + top.regroup(total.extents()?)?).cast(dtype))
        })
    }

    /// The greatest element; NaN if there is one. Over nothing, it is minus infinity or the least integer.
    /// For bools, it says whether any is true.
    #[track_caller]
    pub fn max(self, dims: impl Into<ReduceDims>) -> Tensor {
        let dims = dims.into();
        op("max", &[self], || self.reduce(ReduceOp::Max, &dims))
    }

    /// The least element; NaN if there is one. Over nothing, it is infinity or the greatest integer.
    /// For bools, it says whether all are true.
    #[track_caller]
    pub fn min(self, dims: impl Into<ReduceDims>) -> Tensor {
        let dims = dims.into();
        op("min", &[self], || self.reduce(ReduceOp::Min, &dims))
    }

    /// The running sums along `dim`, each including its own element. Bools are counted, as `i64`.
    #[track_caller]
    pub fn cumsum(self, dim: isize) -> Tensor {
        op("cumsum", &[self], || {
            let (dim, dtype) = (self.locate(dim)?.0, counting(self.element()?));
            Ok(self.cast(dtype.widened()).derive(Op::Cumsum { dim }, self.extents()?)?.cast(dtype))
        })
    }

    fn reduce(self, op: ReduceOp, over: &ReduceDims) -> Result<Tensor> {
        let (shape, dtype) = (self.extents()?, self.element()?);
        let dims = over.positions(shape.len())?;
        let mut result = self.cast(counting(dtype).widened());
        if !dims.is_empty() {
            let rest = (0..shape.len()).filter(|d| !dims.contains(d)).map(|d| shape[d].clone()).collect();
            result = result.derive(Op::Reduce { op, dims: dims.clone() }, rest)?;
        }
        let result = match dtype {
            DType::Bool if op != ReduceOp::Sum => result.gt(0),
            _ => result.cast(counting(dtype)),
        };
        if over.keep { result.with_units(&dims) } else { Ok(result) }
    }
}

fn counting(dtype: DType) -> DType {
    if dtype == DType::Bool { DType::I64 } else { dtype }
}
