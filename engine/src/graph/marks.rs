//! Nodes that matter only to gradients. Each passes its first input on, and is gone when the trace ends.

use std::{collections::HashMap, rc::Rc};

use super::{Graph, MapOp, NodeId, Op, Tensor};

/// The op of a mark. No other node casts a tensor to its own type.
pub(super) const MARK: Op = Op::Map(MapOp::Cast);

/// From the gradient of a mark, gives that of each of its inputs after the first.
pub(super) type Pullback = Rc<dyn Fn(Tensor) -> Vec<Tensor>>;

/// The marks of a trace.
pub(super) type Marks = HashMap<NodeId, Pullback>;

impl Graph {
    /// Makes whatever reads a mark read its first input instead.
    pub(super) fn bypass(&mut self, marks: &Marks) {
        let mut meant: Vec<NodeId> = Vec::with_capacity(self.nodes.len());
        for (id, node) in self.nodes.iter_mut().enumerate() {
            node.inputs.iter_mut().for_each(|input| *input = meant[*input]);
            meant.push(if marks.contains_key(&id) { node.inputs[0] } else { id });
        }
        self.outputs.iter_mut().for_each(|output| output.node = meant[output.node]);
    }
}
