//! Removing the nodes that nothing depends on.

use super::{
    dag::{Dag, NodeId},
    loops::{LoopEdge, Looping},
};

/// The ops of a graph.
pub(crate) trait Effect: Looping {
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
        loop {
            for (id, node) in self.nodes.iter().enumerate().rev() {
                if needed[id] {
                    node.inputs.iter().for_each(|&input| needed[input] = true);
                }
            }
            if self.loops.is_empty() || !self.add_exits(&mut needed) {
                return needed;
            }
        }
    }

    /// Marks the exits that later trips need: those of values that a body reads, and the conditions of the loops that
    /// run. Tells whether there were new ones.
    fn add_exits(&self, needed: &mut [bool]) -> bool {
        let (mut runs, mut is_changed) = (vec![false; self.loops.len()], false);
        for (node, _) in self.nodes.iter().zip(&*needed).filter(|(_, needed)| **needed) {
            self.loops_around(node.source.within).for_each(|id| runs[id] = true);
        }
        for (id, node) in self.nodes.iter().enumerate() {
            let Some(LoopEdge::Exit { is_condition }) = node.op.edge() else { continue };
            let decides = is_condition && self.loop_of(node).is_some_and(|of| runs[of]);
            if !needed[id] && (needed[node.inputs[1]] || decides) {
                (needed[id], is_changed) = (true, true);
            }
        }
        is_changed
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
