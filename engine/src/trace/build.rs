//! What the public ops are written with: adding nodes, and checking dimensions.

use shardstep_sharding::Expr;

use super::{
    handle::Tensor,
    record::{record, scope, with},
};
use crate::{dtype::DType, error::Result, ir::graph::op::Op};

/// A public op that makes one tensor.
#[track_caller]
pub(crate) fn op(name: &'static str, operands: &[Tensor], body: impl FnOnce() -> Result<Tensor>) -> Tensor {
    record(name, operands, || variable(body)).unwrap_or(Tensor::FAILED)
}

/// What `body` gives, as a tensor whose gradient counts no uses but its own.
pub(super) fn variable(body: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
    let first_new = with(|tracer| Ok(tracer.next_node()))?;
    let result = body()?;
    with(|tracer| tracer.hand_out(result, first_new))
}

/// A public op of many primitives, which lie in a scope of its name so that later passes can find them.
#[track_caller]
pub(super) fn composite(
    name: &'static str,
    operands: &[Tensor],
    body: impl FnOnce() -> Result<Tensor>,
) -> Tensor {
    op(name, operands, || scope(name, body))
}

pub(super) fn node(op: Op, inputs: &[Tensor], shape: Vec<Expr>, dtype: DType) -> Result<Tensor> {
    with(|tracer| tracer.add(op, inputs, shape, dtype))
}

/// Requires `value <= limit` of every call.
pub(super) fn require(what: &'static str, value: impl Into<Expr>, limit: impl Into<Expr>) -> Result {
    with(|tracer| tracer.require(what, value.into(), limit.into()))
}

/// Which of `count` dimensions `dim` is.
pub(super) fn position(dim: isize, count: usize) -> Result<usize> {
    let position = if dim < 0 { count.checked_add_signed(dim) } else { Some(dim.unsigned_abs()) };
    let missing = || crate::error::Error::new(format!("there is no dimension {dim} among {count}"));
    position.filter(|&position| position < count).ok_or_else(missing)
}

/// As [`position`], for dimensions that must differ.
pub(super) fn distinct_positions(dims: &[isize], count: usize) -> Result<Vec<usize>> {
    let mut positions = Vec::new();
    for &dim in dims {
        let position = position(dim, count)?;
        ensure!(!positions.contains(&position), "{dims:?} names dimension {position} twice");
        positions.push(position);
    }
    Ok(positions)
}

/// A tensor of `shape` that holds each element's position along `dim`.
pub(super) fn positions(shape: &[Expr], dim: usize) -> Result<Tensor> {
    let sources = (0..shape.len()).map(|d| (d == dim).then_some(0)).collect();
    node(Op::Iota, &[], vec![shape[dim].clone()], DType::I64)?.arrange(sources, shape.to_vec())
}

pub(super) fn is_one(extent: &Expr) -> bool {
    extent.known() == Some(1)
}

pub(super) fn show_size(size: &Expr) -> String {
    with(|tracer| Ok(tracer.show_size(size))).unwrap_or_default()
}

pub(super) fn show_shape(shape: &[Expr]) -> String {
    with(|tracer| Ok(tracer.show_shape(shape))).unwrap_or_default()
}
