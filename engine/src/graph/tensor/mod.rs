//! The values of a traced function, and their ops.

/// Fails the enclosing op with a formatted cause unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($cause:tt)*) => {
        if !$condition {
            return Err(crate::Error::new(format!($($cause)*)));
        }
    };
}

mod attention;
mod custom;
mod elementwise;
mod gradient;
mod groups;
mod host;
mod index;
mod local;
mod neural;
mod operand;
mod operators;
mod order;
mod product;
mod random;
mod reduce;
mod selection;
mod view;

use std::fmt;

pub use attention::AttentionOptions;
pub(crate) use custom::Custom;
pub use custom::{Operation, Part};
pub(crate) use gradient::Backward;
pub use groups::Groups;
pub(crate) use host::{Callback, HostShard};
pub(crate) use local::Relabel;
pub use operand::Operand;
pub use reduce::{Keep, ReduceDims};
use shardstep_sharding::Expr;

use super::{
    Dim, Op, Shape, scope,
    trace::{Handle, record, with},
};
use crate::{DType, Result};

/// A value inside a traced function. Its shape is global, however it is split over the ranks.
///
/// A tensor holds no data: it names a result in the graph being traced, and is valid only in that trace.
/// Ops neither fail nor panic. The first mistake, such as shapes that do not fit, becomes the error of the
/// call that traced the function, with the op, the shapes and the line.
///
/// A negative `dim` counts from the end. A tensor has at most 8 dimensions and 2^48 elements.
///
/// # Broadcasting
/// Elementwise ops broadcast as in NumPy. Only a dimension that is always 1 is repeated, and two sizes
/// match only if they are equal in every call.
///
/// # Types
/// - Among operands, floats rank above integers, and integers above bools. The result has the widest type
///   of the highest kind; `f16` with `bf16` gives `f32`.
/// - A plain number, a [`Dim`] or a 0-d float tensor counts only for its kind, and takes the type of a
///   tensor of that kind. On their own, plain numbers are `f32` or `i64`.
/// - Functions that need floats, such as [`exp`](Tensor::exp), make `f32` of integers and bools.
/// - Integers wrap. Their `/` rounds down, and gives 0 for a divisor of 0.
/// - `&`, `|`, `^` and `!` are logical on bools and bitwise on integers.
/// - Half floats are computed in `f32`, and rounded once for each op.
#[derive(Clone, Copy)]
#[must_use = "ops make new tensors, and change none"]
pub struct Tensor(pub(super) Handle);

impl Tensor {
    const FAILED: Tensor = Tensor(Handle::FAILED);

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
        let dims =
            || self.shape().try_into().map_err(|_| crate::Error::new(format!("expected {N} dimensions")));
        record("dims", &[self], dims).unwrap_or([Dim::FAILED; N])
    }

    /// The size of one dimension.
    #[track_caller]
    pub fn dim(self, dim: isize) -> Dim {
        record("dim", &[self], || Dim::new(self.locate(dim)?.1)).unwrap_or(Dim::FAILED)
    }

    fn element(self) -> Result<DType> {
        with(|tracer| Ok(tracer.node(self)?.dtype))
    }

    fn extents(self) -> Result<Vec<Expr>> {
        with(|tracer| Ok(tracer.node(self)?.shape.clone()))
    }

    /// The position of `dim` from the front, and its size.
    fn locate(self, dim: isize) -> Result<(usize, Expr)> {
        let mut shape = self.extents()?;
        let dim = position(dim, shape.len())?;
        Ok((dim, shape.swap_remove(dim)))
    }

    /// This tensor's shape, with `extents` in the place of `dim`.
    fn extents_with(self, dim: usize, extents: impl IntoIterator<Item = Expr>) -> Result<Vec<Expr>> {
        let mut shape = self.extents()?;
        shape.splice(dim..=dim, extents);
        Ok(shape)
    }

    /// A node of this tensor's type, with this tensor as its only input.
    fn derive(self, op: Op, shape: Vec<Expr>) -> Result<Tensor> {
        node(op, &[self], shape, self.element()?)
    }

    /// The same values, lying as `argument` does.
    fn like(self, argument: Tensor) -> Result<Tensor> {
        node(Op::Like, &[self, argument], self.extents()?, self.element()?)
    }

    /// Each element's position along `dim`, in this tensor's shape.
    fn positions(self, dim: usize) -> Result<Tensor> {
        positions(&self.extents()?, dim)
    }
}

/// Prints the type and the shape, such as `f32[batch, 64]`.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(with(|tracer| Ok(tracer.show(*self))).as_deref().unwrap_or("an invalid tensor"))
    }
}

/// A public op that makes one tensor.
#[track_caller]
fn op(name: &'static str, operands: &[Tensor], body: impl FnOnce() -> Result<Tensor>) -> Tensor {
    record(name, operands, || variable(body)).unwrap_or(Tensor::FAILED)
}

/// What `body` gives, as a tensor whose gradient counts no uses but its own.
fn variable(body: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    let first_new = with(|tracer| Ok(tracer.next_node()))?;
    let result = body()?;
    with(|tracer| tracer.hand_out(result, first_new))
}

/// A public op of many primitives, which lie in a scope of its name so that later passes can find them.
#[track_caller]
fn composite(name: &'static str, operands: &[Tensor], body: impl FnOnce() -> Result<Tensor>) -> Tensor {
    op(name, operands, || scope(name, body))
}

fn node(op: Op, inputs: &[Tensor], shape: Vec<Expr>, dtype: DType) -> Result<Tensor> {
    with(|tracer| tracer.add(op, inputs, shape, dtype))
}

/// Requires `value <= limit` of every call.
fn require(what: &'static str, value: impl Into<Expr>, limit: impl Into<Expr>) -> Result {
    with(|tracer| tracer.require(what, value.into(), limit.into()))
}

/// Which of `count` dimensions `dim` is.
fn position(dim: isize, count: usize) -> Result<usize> {
    let position = if dim < 0 { count.checked_add_signed(dim) } else { Some(dim.unsigned_abs()) };
    let missing = || crate::Error::new(format!("there is no dimension {dim} among {count}"));
    position.filter(|&position| position < count).ok_or_else(missing)
}

/// As [`position`], for dimensions that must differ.
fn distinct_positions(dims: &[isize], count: usize) -> Result<Vec<usize>> {
    let mut positions = Vec::new();
    for &dim in dims {
        let position = position(dim, count)?;
        ensure!(!positions.contains(&position), "{dims:?} names dimension {position} twice");
        positions.push(position);
    }
    Ok(positions)
}

/// A tensor of `shape` that holds each element's position along `dim`.
fn positions(shape: &[Expr], dim: usize) -> Result<Tensor> {
    let sources = (0..shape.len()).map(|d| (d == dim).then_some(0)).collect();
    node(Op::Iota, &[], vec![shape[dim].clone()], DType::I64)?.arrange(sources, shape.to_vec())
}

fn is_one(extent: &Expr) -> bool {
    extent.known() == Some(1)
}

fn show_size(size: &Expr) -> String {
    with(|tracer| Ok(tracer.show_size(size))).unwrap_or_default()
}

fn show_shape(shape: &[Expr]) -> String {
    with(|tracer| Ok(tracer.show_shape(shape))).unwrap_or_default()
}
