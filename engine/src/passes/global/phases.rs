//! Keeps the passes of a function with gradients from sharing what they make of an argument.
//!
//! The planner moves a value once for all its users. A weight that the forward pass gathers would so stay whole
//! until the backward pass has read it. Here each pass gets its own views and casts of the weight, just before it
//! uses them, and so pays for a gather of its own. In a loop over micro-batches, it does so in each trip.

use rustc_hash::FxHashMap;

use crate::ir::{
    dag::{GraphOutput, NodeId},
    graph::{Graph, Node, op::Op},
    loops::LoopEdge,
    provenance::{LoopId, Phase, Provenance},
};

/// Separates the passes' uses of each input, however that lies, so that a plan may still place it.
pub(super) fn separate(graph: &Graph) -> Graph {
    let (old, is_form) = (&graph.nodes, graph.forms_of(|_| true));
    let (new, moved, copies, first_phase) = Default::default();
    let mut rewriter = Separator { graph, is_form, new, moved, copies, first_phase };
    (0..old.len()).for_each(|id| rewriter.visit(id));
    let output = |output: &GraphOutput| {
        let moved = rewriter.moved.get(&output.node).copied();
        moved.unwrap_or_else(|| rewriter.operand(output.node, &old[output.node].source))
    };
    let outputs: Vec<_> = graph.outputs.iter().map(output).collect();
    graph.with_nodes(rewriter.new, |input| rewriter.moved[&input], |at, _| outputs[at])
}

struct Separator<'a> {
    graph: &'a Graph,
    is_form: Vec<bool>,
    new: Vec<Node>,
    /// The nodes that all passes share.
    moved: FxHashMap<NodeId, NodeId>,
    /// The forms of inputs, by pass.
    copies: FxHashMap<(NodeId, Phase, Option<LoopId>), NodeId>,
    /// The pass that reads each input directly.
    first_phase: FxHashMap<NodeId, Phase>,
}

impl Separator<'_> {
    fn visit(&mut self, id: NodeId) {
        let node = &self.graph.nodes[id];
        if self.is_form[id] && !matches!(node.op, Op::Input(_)) {
            return;
        }
        let inputs = match node.op {
            // A next value is made in the body and a first one before it, unlike the nodes that take them.
            Op::Loop(LoopEdge::Exit { .. }) => {
                let source = Provenance { within: self.graph.loop_of(node), ..node.source.clone() };
                vec![self.operand(node.inputs[0], &source), self.moved[&node.inputs[1]]]
            }
            Op::Loop(LoopEdge::Enter) => {
                let within = node.source.within.and_then(|of| self.graph.loops[of].within);
                vec![self.operand(node.inputs[0], &Provenance { within, ..node.source.clone() })]
            }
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
        let node = &self.graph.nodes[id];
        // Both loops lie around the user, so the later one is the inner.
        let within = self.graph.micro_batch_loop(user.within).max(node.source.within);
        if let Some(&copy) = self.copies.get(&(id, user.phase, within)) {
            return copy;
        }
        let (op, inputs) = match node.op {
            Op::Input(_)
                if within.is_none() && *self.first_phase.entry(id).or_insert(user.phase) == user.phase =>
            {
                return self.moved[&id];
            }
            Op::Input(_) => (Op::Like, vec![self.moved[&id]; 2]),
            _ => (node.op.clone(), vec![self.operand(node.inputs[0], user)]),
        };
        self.copies.insert((id, user.phase, within), self.new.len());
        self.new.push(Node {
            op,
            inputs,
            shape: node.shape.clone(),
            dtype: node.dtype,
            source: Provenance { within, ..user.clone() },
        });
        self.new.len() - 1
    }
}
