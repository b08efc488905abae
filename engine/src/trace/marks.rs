//! Nodes that matter only to gradients, and are gone when the trace ends.
//!
//! A *mark* passes its first input on. A *twin* repeats an earlier node: each tensor that the user holds is a variable
//! of its own to `grad`, so common subexpressions are merged only after all gradients have been taken.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::handle::Tensor;
use crate::{
    error::Result,
    ir::{
        dag::NodeId,
        graph::{Graph, op::Op, scalar::MapOp},
    },
};

/// The op of a mark. No other node casts a tensor to its own type.
pub(super) const MARK: Op = Op::Map(MapOp::Cast);

/// From the gradient of a mark, gives that of each of its inputs after the first, at least where the list is true.
pub(super) type Pullback = Rc<dyn Fn(Tensor, &[bool]) -> Result<Vec<Option<Tensor>>>>;

/// Computes an op's results from its operands, by other ops.
pub(super) type Decomposition = Rc<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>>>;

/// From an op's operands, its results and the gradients of those that have one, gives the gradient of each operand.
pub(super) type OpRule = Rc<dyn Fn(&[Tensor], &[Tensor], &[Option<Tensor>]) -> Result<Vec<Option<Tensor>>>>;

/// The marks of a trace that have a rule of their own. The others pass their gradient to their only input.
pub(super) type Marks = FxHashMap<NodeId, OwnRule>;

/// What stands for each node of a loop's body in a copy of that.
pub(super) type Copies = FxHashMap<NodeId, NodeId>;

#[derive(Clone)]
pub(super) struct OwnRule {
    pub pullback: Pullback,
    /// The pullback holds the tensors of the body that it was written in. These lead from those to the mark's own.
    pub copies: Vec<Rc<Copies>>,
}

impl Graph {
    /// Makes whatever reads a mark read its first input instead, and whatever reads a twin its entry in `originals`.
    pub(super) fn bypass(&mut self, originals: &[NodeId]) {
        let mut meant: Vec<NodeId> = Vec::with_capacity(self.nodes.len());
        for (id, &original) in originals.iter().enumerate() {
            self.nodes[id].inputs.iter_mut().for_each(|input| *input = meant[*input]);
            let node = &self.nodes[id];
            meant.push(match node.op == MARK && self.nodes[node.inputs[0]].dtype == node.dtype {
                true => node.inputs[0],
                false => meant.get(original).copied().unwrap_or(id),
            });
        }
        self.outputs.iter_mut().for_each(|output| output.node = meant[output.node]);
    }
}
