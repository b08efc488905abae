//! Removing the nodes that nothing depends on.

use super::dag::{Dag, NodeId};

/// The ops of a graph.
pub(crate) trait Effect {
    /// Whether it runs even if nothing uses its result.
    fn has_effect(&self) -> bool;
}

impl<O: Effect> Dag<O> {
    /// For each node, whether an output or an effect depends on it.
    pub(crate) fn needed(&self) -> Vec<bool> {
        self.needed_by(&self.output_nodes())
    }

    pub(crate) fn output_nodes(&self) -> Vec<NodeId> {
        self.outputs.iter().map(|output| output.node).collect()
    }

    /// For each node, whether one of `results` or an effect depends on it.
    pub(crate) fn needed_by(&self, results: &[NodeId]) -> Vec<bool> {
        let mut needed: Vec<_> = self.nodes.iter().map(|node| node.op.has_effect()).collect();
        results.iter().for_each(|&result| needed[result] = true);
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if needed[id] {
                node.inputs.iter().for_each(|&input| needed[input] = true);
            }
        }
        needed
    }

    /// Keeps only the inputs, and the nodes that are needed.
    pub fn prune(&mut self) {
        let mut needed = self.needed();
        self.inputs.iter().for_each(|&(node, _)| needed[node] = true);
        self.keep(&needed);
    }

    /// Keeps the marked nodes, which must include their own inputs and the graph's inputs and outputs.
    pub(crate) fn keep(&mut self, marked: &[bool]) {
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
