//! Removing the nodes that nothing depends on.

use super::{Graph, Op};

impl Graph {
    /// For each node, whether an output, a size or an op on the host depends on it.
    pub(super) fn needed(&self) -> Vec<bool> {
        let mut needed: Vec<_> =
            self.nodes.iter().map(|node| matches!(node.op, Op::Host(_) | Op::SetSize(_))).collect();
        self.outputs.iter().for_each(|output| needed[output.node] = true);
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if needed[id] {
                node.inputs.iter().for_each(|&input| needed[input] = true);
            }
        }
        needed
    }

    /// Keeps the marked nodes, which must include their own inputs and the graph's inputs and outputs.
    pub(super) fn keep(&mut self, marked: &[bool]) {
        let mut renamed = Vec::with_capacity(marked.len());
        for (mut node, &keep) in std::mem::take(&mut self.nodes).into_iter().zip(marked) {
            renamed.push(self.nodes.len());
            if keep {
                node.inputs.iter_mut().for_each(|input| *input = renamed[*input]);
                self.nodes.push(node);
            }
        }
        self.inputs.iter_mut().for_each(|(node, _)| *node = renamed[*node]);
        self.outputs.iter_mut().for_each(|output| output.node = renamed[output.node]);
    }
}
