//! What each traced op does on one rank's shards.

use shardstep_sharding::{Expr, Layout};

use super::Builder;
use crate::{
    compile::{
        local::{LocalOp, Window, position},
        plan::reshape::aligned_dims,
    },
    graph::{Node, NodeId, Op},
};

/// An operand, in the layout that its op needs.
pub(super) struct Shard<'a> {
    pub local: NodeId,
    /// The global shape.
    pub shape: &'a [Expr],
    pub layout: &'a Layout,
}

impl Builder<'_> {
    /// This rank's part of `node`, which is to lie in `layout`.
    pub fn op(&mut self, node: &Node, layout: &Layout, operands: &[Shard]) -> NodeId {
        let shape = layout.local_shape(&node.shape, self.mesh);
        let op = match node.op.clone() {
            Op::Place { .. } => return operands[0].local,
            Op::Input(input) => LocalOp::Input(input),
            Op::Const(value) => LocalOp::Const(value),
            Op::Size(size) => LocalOp::Index(size),
            Op::Iota => LocalOp::Index(&layout.offsets(&node.shape, self.mesh)[0] + &position(&shape)[0]),
            Op::Map(op) => LocalOp::Map(op),
            Op::Arrange(sources) => {
                LocalOp::View(arranged(&sources, operands[0].shape.len(), position(&shape)))
            }
            Op::Reshape => LocalOp::View(reshaped(operands[0].shape, &node.shape, &position(&shape))),
            Op::Slice { dim, start, step } => {
                let mut index = position(&shape);
                index[dim] = start + &index[dim] * step;
                LocalOp::View(index)
            }
            Op::Concat { dim } => LocalOp::Concat { dim },
            Op::Update { dim, start } => LocalOp::Update { dim, start },
            Op::Reduce { op, dims } => LocalOp::Reduce { op, dims },
            Op::Contract(labels) => LocalOp::Contract(labels),
            Op::Take { dim } => LocalOp::Take { dim, window: self.window(&operands[0], dim) },
            Op::ScatterAdd { dim } => LocalOp::ScatterAdd { dim, window: self.window(&operands[0], dim) },
            Op::Cumsum { dim } => LocalOp::Cumsum { dim },
            Op::Attention(options) => LocalOp::Attention(options),
        };
        let inputs: Vec<_> = operands.iter().map(|operand| operand.local).collect();
        self.push(op, &inputs, shape, node.dtype)
    }

    fn window(&self, table: &Shard, dim: usize) -> Window {
        Window {
            start: table.layout.offsets(table.shape, self.mesh).swap_remove(dim),
            len: self.nodes[table.local].shape[dim].clone(),
            total: table.shape[dim].clone(),
        }
    }
}

fn arranged(sources: &[Option<usize>], input_dims: usize, position: Vec<Expr>) -> Vec<Expr> {
    let mut index = vec![Expr::default(); input_dims];
    for (source, at) in sources.iter().zip(position) {
        if let Some(dim) = *source {
            index[dim] = at;
        }
    }
    index
}

/// The index that a reshape reads, worked out for each run of dimensions from one aligned pair to the
/// next. Only the first dimension of a run can be split, and its size does not matter, so the global
/// shapes serve for shards too.
fn reshaped(from: &[Expr], to: &[Expr], position: &[Expr]) -> Vec<Expr> {
    let mut index = vec![Expr::default(); from.len()];
    let mut ends = (from.len(), to.len());
    for (first_from, first_to) in aligned_dims(from, to).into_iter().rev() {
        let mut flat = (first_to..ends.1).fold(Expr::default(), |flat, dim| flat * &to[dim] + &position[dim]);
        for dim in (first_from + 1..ends.0).rev() {
            index[dim] = flat.modulo(&from[dim]);
            flat = flat.div_floor(&from[dim]);
        }
        index[first_from] = flat;
        ends = (first_from, first_to);
    }
    index
}
