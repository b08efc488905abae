//! The values of a traced function, and their ops.

pub(crate) mod attention;
mod convolution;
pub(crate) mod custom;
pub(crate) mod einsum;
mod elementwise;
mod gather;
pub(crate) mod groups;
mod host;
mod index;
mod local;
pub(crate) mod matmul;
mod neural;
pub(crate) mod operand;
mod operators;
mod order;
mod random;
mod rearrange;
pub(crate) mod reduce;
mod selection;
mod sort;
mod view;
pub(crate) mod windows;

use std::fmt;

use shardstep_sharding::Expr;

use self::operand::Operand;
use super::{
    build::{node, op, position, positions},
    dim::{Dim, Shape},
    handle::{Handle, Tensor},
    record::{record, with},
};
use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::graph::op::Op,
};

impl Tensor {
    pub(super) const FAILED: Tensor = Tensor(Handle::FAILED);

    /// What a layer of your own, called `name`, returns for arguments that it cannot take. As with a mistake in any op, the
    /// step's call then fails with `cause` and the caller's line.
    #[track_caller]
    pub fn mistake(name: &'static str, cause: impl fmt::Display) -> Tensor {
        op(name, &[], || Err(Error::new(cause)))
    }

    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(shape: impl Into<Shape>, dtype: DType) -> Tensor {
        let shape = shape.into();
        op("zeros", &[], || Ok(Tensor::full(shape, false, dtype)))
    }

    /// Zeros of this tensor's shape and type. If it is an argument, they also lie as it does.
    #[track_caller]
    pub fn zeros_like(self) -> Tensor {
        op("zeros_like", &[self], || {
            let zeros = Tensor::zeros(self.shape(), self.element()?);
            let is_argument = matches!(with(|tracer| tracer.origin(self))?.0, Op::Input(_));
            if is_argument { zeros.like(self) } else { Ok(zeros) }
        })
    }

    /// A tensor of ones.
    #[track_caller]
    pub fn ones(shape: impl Into<Shape>, dtype: DType) -> Tensor {
        let shape = shape.into();
        op("ones", &[], || Ok(Tensor::full(shape, true, dtype)))
    }

    /// A tensor with `value` at every position.
    #[track_caller]
    pub fn full(shape: impl Into<Shape>, value: impl Into<Operand>, dtype: DType) -> Tensor {
        let (shape, value) = (shape.into(), value.into());
        op("full", &[], || value.to_tensor(dtype)?.expand(&shape.exprs()?))
    }

    /// The `i64` numbers from 0 to below `len`.
    #[track_caller]
    pub fn arange(len: impl Into<Dim>) -> Tensor {
        let len = len.into();
        op("arange", &[], || node(Op::Iota, &[], vec![len.expr()?], DType::I64))
    }

    /// The type of the elements.
    #[track_caller]
    pub fn dtype(self) -> DType {
        record("dtype", &[self], || self.element()).unwrap_or(DType::F32)
    }

    /// The size of each dimension.
    #[track_caller]
    pub fn shape(self) -> Vec<Dim> {
        record("shape", &[self], || self.extents()?.into_iter().map(Dim::new).collect()).unwrap_or_default()
    }

    /// The sizes of a tensor that must have `N` dimensions: `let [batch, len, width] = x.dims();`.
    #[track_caller]
    pub fn dims<const N: usize>(self) -> [Dim; N] {
        let dims = || {
            self.shape().try_into().map_err(|_| crate::error::Error::new(format!("expected {N} dimensions")))
        };
        record("dims", &[self], dims).unwrap_or([Dim::FAILED; N])
    }

    /// The size of one dimension.
    #[track_caller]
    pub fn dim(self, dim: isize) -> Dim {
        record("dim", &[self], || Dim::new(self.locate(dim)?.1)).unwrap_or(Dim::FAILED)
    }

    pub(super) fn element(self) -> Result<DType> {
        with(|tracer| Ok(tracer.node(self)?.dtype))
    }

    pub(super) fn extents(self) -> Result<Vec<Expr>> {
        with(|tracer| Ok(tracer.node(self)?.shape.clone()))
    }

    /// The position of `dim` from the front, and its size.
    fn locate(self, dim: isize) -> Result<(usize, Expr)> {
        let mut shape = self.extents()?;
        let dim = position(dim, shape.len())?;
        Ok((dim, shape.swap_remove(dim)))
    }

    /// This tensor's shape, with `extents` in the place of `dim`.
    pub(super) fn extents_with(
        self,
        dim: usize,
        extents: impl IntoIterator<Item = Expr>,
    ) -> Result<Vec<Expr>> {
        let mut shape = self.extents()?;
        shape.splice(dim..=dim, extents);
        Ok(shape)
    }

    /// A node of this tensor's type, with this tensor as its only input.
    pub(super) fn derive(self, op: Op, shape: Vec<Expr>) -> Result<Tensor> {
        node(op, &[self], shape, self.element()?)
    }

    /// The same values, lying as `argument` does.
    pub(super) fn like(self, argument: Tensor) -> Result<Tensor> {
        node(Op::Like, &[self, argument], self.extents()?, self.element()?)
    }

    /// Each element's position along `dim`, in this tensor's shape.
    pub(crate) fn positions(self, dim: usize) -> Result<Tensor> {
        positions(&self.extents()?, dim)
    }
}

/// Prints the type and the shape, such as `f32[batch, 64]`.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(with(|tracer| Ok(tracer.show(*self))).as_deref().unwrap_or("an invalid tensor"))
    }
}
