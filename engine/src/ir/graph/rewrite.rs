//! Making one graph from another, node by node.

use shardstep_sharding::Expr;

use super::{Graph, Node, op::Op};
use crate::ir::dag::{GraphOutput, NodeId};

/// The nodes of the new graph so far.
#[derive(Default)]
pub(crate) struct Rewrite {
    pub nodes: Vec<Node>,
    /// What stands for each old node that has been visited.
    pub moved: Vec<NodeId>,
}

impl Rewrite {
    pub fn push(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// Adds the old `node`, on what stands for its inputs.
    pub fn copy(&mut self, node: &Node) -> NodeId {
        let inputs = node.inputs.iter().map(|&input| self.moved[input]).collect();
        self.push(Node { inputs, ..node.clone() })
    }

    /// Adds an op on the new node `input`, with its type and its source.
    pub fn derive(&mut self, input: NodeId, op: Op, shape: Vec<Expr>) -> NodeId {
        let Node { dtype, source, .. } = &self.nodes[input];
        self.push(Node { op, inputs: vec![input], shape, dtype: *dtype, source: source.clone() })
    }
}

impl Graph {
    /// The graph in which each node is replaced by what `visit` gives for it, less what that leaves unused.
    pub fn rewritten(&self, mut visit: impl FnMut(&mut Rewrite, NodeId) -> NodeId) -> Graph {
        let mut new = Rewrite::default();
        for id in 0..self.nodes.len() {
            let moved = visit(&mut new, id);
            new.moved.push(moved);
        }
        let mut graph = self.with_nodes(new.nodes, |node| new.moved[node], |_, node| new.moved[node]);
        graph.prune();
        graph
    }

    /// This graph with other `nodes`. Among those, `input` finds an old input, and `output` the node of the output at a position.
    pub fn with_nodes(
        &self,
        nodes: Vec<Node>,
        input: impl Fn(NodeId) -> NodeId,
        output: impl Fn(usize, NodeId) -> NodeId,
    ) -> Graph {
        let outputs = self.outputs.iter().enumerate();
        Graph {
            nodes,
            inputs: self.inputs.iter().map(|(node, path)| (input(*node), path.clone())).collect(),
            outputs: outputs.map(|(at, old)| GraphOutput { node: output(at, old.node), ..*old }).collect(),
            symbols: self.symbols.clone(),
            guards: self.guards.clone(),
            scopes: self.scopes.clone(),
            loops: self.loops.clone(),
        }
    }
}
