//! The handles by which a traced function names its values.

use std::marker::PhantomData;

/// A position in one of the tables of one trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Handle {
    pub(super) trace: u64,
    pub(super) index: usize,
    pub(super) on_this_thread: PhantomData<*const ()>,
}

impl Handle {
    /// The result of a mistake. It belongs to no trace, so whatever uses it fails too.
    pub const FAILED: Handle = Handle { trace: 0, index: 0, on_this_thread: PhantomData };
}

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
/// - A plain number, a [`Dim`](crate::Dim) or a 0-d float tensor counts only for its kind, and takes the
///   type of a tensor of that kind. On their own, plain numbers are `f32` or `i64`.
/// - Functions that need floats, such as [`exp`](Tensor::exp), make `f32` of integers and bools.
/// - Integers wrap. Their `/` rounds down, and gives 0 for a divisor of 0.
/// - `&`, `|`, `^` and `!` are logical on bools and bitwise on integers.
/// - Half floats are computed in `f32`, and rounded once for each op.
#[derive(Clone, Copy)]
#[must_use = "ops make new tensors, and change none"]
pub struct Tensor(pub(super) Handle);
