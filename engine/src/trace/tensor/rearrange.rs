//! Ops that stack, part, turn or mask tensors, written in slices and concatenations.

use shardstep_sharding::Expr;

use crate::{
    dtype::DType,
    error::Error,
    ir::graph::op::Op,
    trace::{
        build::{composite, node, op, require, show_size, variable},
        dim::Dim,
        handle::Tensor,
        record::record,
    },
};

impl Tensor {
    /// Joins `parts`, which have one shape, along a new dimension `dim`.
    #[track_caller]
    pub fn stack(parts: impl AsRef<[Tensor]>, dim: isize) -> Tensor {
        let parts = parts.as_ref();
        op("stack", parts, || {
            Ok(Tensor::cat(Vec::from_iter(parts.iter().map(|part| part.unsqueeze(dim))), dim))
        })
    }

    /// The parts of `dim` with these `sizes`, which must add up to its own: `let [q, k, v] = x.split(-1, [d, d, d]);`.
    #[track_caller]
    pub fn split<const N: usize>(self, dim: isize, sizes: [impl Into<Dim>; N]) -> [Tensor; N] {
        let sizes = sizes.map(Into::into);
        let split = || {
            let (total, extent) =
                (sizes.iter().fold(Dim::from(0), |sum, &size| sum + size).expr()?, self.locate(dim)?.1);
            ensure!(total == extent, "the sizes add up to {}, not {}", show_size(&total), show_size(&extent));
            let mut end = Dim::from(0);
            Ok(sizes.map(|size| {
                end = end + size;
                variable(|| Ok(self.narrow(dim, end - size, size))).unwrap_or(Tensor::FAILED)
            }))
        };
        record("split", &[self], split).unwrap_or([Tensor::FAILED; N])
    }

    /// Moves the elements `by` positions towards the end of `dim`, or towards its start if that is negative. Those that
    /// leave at one edge come in at the other.
    #[track_caller]
    pub fn roll(self, dim: isize, by: isize) -> Tensor {
        op("roll", &[self], || {
            let (at, extent) = self.locate(dim)?;
            let moved = Expr::from(by.unsigned_abs().min(i64::MAX as usize)).modulo(extent.at_least(1));
            let cut = if by < 0 { moved } else { &extent - moved };
            let rest = &extent - &cut;
            let part = |start, len| {
                self.derive(Op::Slice { dim: at, start, step: 1 }, self.extents_with(at, [len])?)
            };
            let parts = [part(cut.clone(), rest)?, part(0.into(), cut)?];
            node(Op::Concat { dim: at }, &parts, self.extents()?, self.element()?)
        })
    }

    /// The positions of `dim` in reverse order.
    #[track_caller]
    pub fn flip(self, dim: isize) -> Tensor {
        op("flip", &[self], || self.derive(Op::Flip { dim: self.locate(dim)?.0 }, self.extents()?))
    }

    /// Zeros above a `diagonal` of the last two dimensions. The main one is 0, and those above it count upwards.
    #[track_caller]
    pub fn tril(self, diagonal: isize) -> Tensor {
        op("tril", &[self], || {
            let rows =
                self.extents()?.len().checked_sub(2).ok_or_else(|| Error::new("it needs two dimensions"))?;
            Ok((self.positions(rows + 1)? - self.positions(rows)?).le(diagonal as i64).select(self, false))
        })
    }

    /// For these integers, a new last dimension of `classes` that is 1 at each one's position and 0 elsewhere, as `i64`.
    /// One that is no class fails the call.
    #[track_caller]
    pub fn one_hot(self, classes: impl Into<Dim>) -> Tensor {
        let classes = classes.into();
        composite("one_hot", &[self], || {
            require("the least number of classes", 0, classes.expr()?)?;
            let all = Tensor::arange(classes);
            Ok(all.take(0, self).unsqueeze(-1).eq(all).cast(DType::I64))
        })
    }
}
