//! Ops that read, join or replace parts of a tensor along one dimension.

use shardstep_sharding::Expr;

use super::operand::common_type;
use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::graph::op::Op,
    trace::{
        build::{node, op, require, show_shape},
        dim::Dim,
        handle::Tensor,
    },
};

impl Tensor {
    /// The `len` positions of `dim` that begin at `start`. They must lie within the tensor.
    #[track_caller]
    pub fn narrow(self, dim: isize, start: impl Into<Dim>, len: impl Into<Dim>) -> Tensor {
        let (start, len) = (start.into(), len.into());
        op("narrow", &[self], || Ok(self.slice(dim, start, start + len, 1)))
    }

    /// Every `step`-th position of `dim` from `start` to below `end`. Both must lie within the tensor.
    #[track_caller]
    pub fn slice(self, dim: isize, start: impl Into<Dim>, end: impl Into<Dim>, step: usize) -> Tensor {
        let (start, end) = (start.into(), end.into());
        op("slice", &[self], || {
            let ((dim, extent), start, end) = (self.locate(dim)?, start.expr()?, end.expr()?);
            ensure!(
                (1..=i32::MAX as usize).contains(&step),
                "the step, {step}, is not from 1 to {}",
                i32::MAX
            );
            require("the least start of a slice", 0, &start)?;
            require("the start of a slice", &start, &end)?;
            require("the end of a slice", &end, &extent)?;
            if start.known() == Some(0) && end == extent && step == 1 {
                return Ok(self);
            }
            let shape = self.extents_with(dim, [(end - &start).div_ceil(step)])?;
            self.derive(Op::Slice { dim, start, step }, shape)
        })
    }

    /// This tensor with zeros added before and after it along `dim`.
    #[track_caller]
    pub fn pad(self, dim: isize, before: impl Into<Dim>, after: impl Into<Dim>) -> Tensor {
        let (before, after) = (before.into(), after.into());
        op("pad", &[self], || {
            let (dim, extent) = self.locate(dim)?;
            let padded = (Dim::new(extent)? + before + after).expr()?;
            require("the least padding", 0, before.expr()?.at_most(after.expr()?))?;
            self.derive(Op::Pad { dim, before: before.expr()? }, self.extents_with(dim, [padded])?)
        })
    }

    /// Moves the elements `by` positions towards the end of `dim`, or towards its start if that is negative.
    /// Zeros come in from the edge.
    #[track_caller]
    pub fn shift(self, dim: isize, by: isize) -> Tensor {
        op("shift", &[self], || {
            let (dim, extent) = self.locate(dim)?;
            let bound = extent.bound() as i64;
            self.derive(Op::Pad { dim, before: (by as i64).clamp(-bound, bound).into() }, self.extents()?)
        })
    }

    /// Joins `parts` along `dim`. Their other dimensions must be equal.
    #[track_caller]
    pub fn cat(parts: impl AsRef<[Tensor]>, dim: isize) -> Tensor {
        let parts = parts.as_ref();
        op("cat", parts, || {
            let first = *parts.first().ok_or_else(|| Error::new("there is nothing to join"))?;
            let (dim, dtype) = (first.locate(dim)?.0, common_type(parts)?);
            let total = parts.iter().map(|&part| first.extent_of_part(part, dim)).sum::<Result<Expr>>()?;
            match &parts.iter().map(|part| part.cast(dtype)).collect::<Vec<_>>()[..] {
                [only] => Ok(*only),
                parts => node(Op::Concat { dim }, parts, first.extents_with(dim, [total])?, dtype),
            }
        })
    }

    /// This tensor with `values`, which have its type, in the place of the positions of `dim` that begin
    /// at `start`. When the result replaces a `&mut` argument, only those positions are written.
    #[track_caller]
    pub fn update(self, dim: isize, start: impl Into<Dim>, values: Tensor) -> Tensor {
        let start = start.into();
        op("update", &[self, values], || {
            let ((dim, extent), start, dtype) = (self.locate(dim)?, start.expr()?, self.element()?);
            ensure!(values.element()? == dtype, "the values must be {dtype} too");
            require("the least start of an update", 0, &start)?;
            require("the end of an update", &start + self.extent_of_part(values, dim)?, extent)?;
            node(Op::Update { dim, start }, &[self, values], self.extents()?, dtype)
        })
    }

    /// The positions of `dim` that the integers in `index` name; the dimensions of `index` replace `dim`.
    /// An embedding is `table.take(0, ids)`. An index that is negative or too large fails the call.
    #[track_caller]
    pub fn take(self, dim: isize, index: Tensor) -> Tensor {
        op("take", &[self, index], || {
            let dim = self.locate(dim)?.0;
            let shape = self.extents_with(dim, index.extents()?)?;
            node(Op::Take { dim }, &[self, index.indices()?], shape, self.element()?)
        })
    }

    /// This tensor with position `j` of `values` added at position `index[j]` of `dim`, for a 1-d `index`.
    /// Repeated indices add up. An index that is negative or too large fails the call.
    #[track_caller]
    pub fn index_add(self, dim: isize, index: Tensor, values: Tensor) -> Tensor {
        op("index_add", &[self, index, values], || {
            let dim = self.locate(dim)?.0;
            let count = [self.extent_of_part(values, dim)?];
            ensure!(index.extents()? == count, "the index must have the shape {}", show_shape(&count));
            self.added_at(dim, index, values)
        })
    }

    /// These integers as `i64`.
    pub(super) fn indices(self) -> Result<Tensor> {
        let dtype = self.element()?;
        ensure!(matches!(dtype, DType::I32 | DType::I64), "indices must be integers, not {dtype}");
        Ok(self.cast(DType::I64))
    }

    /// The size along `dim` of `part`, which must have this tensor's other sizes.
    pub(super) fn extent_of_part(self, part: Tensor, dim: usize) -> Result<Expr> {
        let shape = part.extents()?;
        match shape.get(dim) {
            Some(extent) if shape == self.extents_with(dim, [extent.clone()])? => Ok(extent.clone()),
            _ => Err(Error::new(format!("the shapes may differ only in dimension {dim}"))),
        }
    }
}
