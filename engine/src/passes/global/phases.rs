//! Keeps the passes of a function with gradients from sharing what they make of an argument.
//!
//! The planner moves a value once for all its users. A weight that the forward pass gathers would so stay whole
//! until the backward pass has read it. Here each pass gets its own views and casts of the weight, just before it
//! uses them, and so pays for a gather of its own.

use std::collections::HashMap;

use crate::ir::{
    dag::{NodeId, Output},
    graph::{Graph, Node, op::Op},
    provenance::{Phase, Provenance},
};

/// Separates the passes' uses of each input, however that lies, so that a plan may still place it.
pub(super) fn separate(graph: &Graph) -> Graph {
    let (old, is_form) = (&graph.nodes, graph.forms_of(|_| true));
    let (new, moved, copies, first_phase) = Default::default();
    let mut rewriter = Separator { old, is_form, new, moved, copies, first_phase };
    (0..old.len()).for_each(|id| rewriter.visit(id));
    let output = |output: &Output| {
        let moved = rewriter.moved.get(&output.node).copied();
        moved.unwrap_or_else(|| rewriter.operand(output.node, &old[output.node].source))
    };
    let outputs: Vec<_> = graph.outputs.iter().map(output).collect();
    graph.with_nodes(rewriter.new, |input| rewriter.moved[&input], |at, _| outputs[at])
}

struct Separator<'a> {
    old: &'a [Node],
    is_form: Vec<bool>,
    new: Vec<Node>,
    /// The nodes that all passes share.
    moved: HashMap<NodeId, NodeId>,
    /// The forms of inputs, by pass.
    pub(crate) copies: HashMap<(NodeId, Phase), NodeId>,
    /// The pass that reads each input directly.
    first_phase: HashMap<NodeId, Phase>,
}

impl Separator<'_> {
    fn visit(&mut self, id: NodeId) {
        let node = &self.old[id];
        if self.is_form[id] && !matches!(node.op, Op::Input(_)) {
            return;
        }
        let inputs = match node.op {
            Op::Like => vec![self.operand(node.inputs[0], &node.source), self.moved[&node.inputs[1]]],
            _ => node.inputs.iter().map(|&input| self.operand(input, &node.source)).collect(),
        };
        self.moved.insert(id, self.new.len());
        self.new.push(Node { inputs, ..node.clone() });
    }

    /// The node that stands for `id` in the pass of `user`.
    fn operand(&mut self, id: NodeId, user: &Provenance) -> NodeId {
        if !self.is_form[id] {
            return self.moved[&id];
        }
        if let Some(&copy) = self.copies.get(&(id, user.phase)) {
            return copy;
        }
        let node = &self.old[id];
        let (op, inputs) = match node.op {
            Op::Input(_) if *self.first_phase.entry(id).or_insert(user.phase) == user.phase => {
                return self.moved[&id];
            }
            Op::Input(_) => (Op::Like, vec![self.moved[&id]; 2]),
            _ => (node.op.clone(), vec![self.operand(node.inputs[0], user)]),
        };
        self.copies.insert((id, user.phase), self.new.len());
        self.new.push(Node {
            op,
            inputs,
            shape: node.shape.clone(),
            dtype: node.dtype,
            source: user.clone(),
        });
        self.new.len() - 1
    }
}
