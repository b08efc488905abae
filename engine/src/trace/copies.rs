//! Copying nodes, with all that the trace knows of them.

use std::rc::Rc;

use super::{marks::Copies, tracer::Tracer};
use crate::ir::{dag::NodeId, graph::Node, provenance::Provenance};

impl Tracer {
    /// Adds a copy of `old`, which reads what stands for its inputs in `copies`, and joins those.
    pub(super) fn copy(&mut self, old: NodeId, source: Provenance, copies: &mut Copies) -> NodeId {
        let (Node { op, inputs, shape, dtype, .. }, find) =
            (&self.graph.nodes[old], |old: &NodeId| copies.get(old).copied().unwrap_or(*old));
        let inputs = inputs.iter().map(find).collect();
        let new = self.push(Node { op: op.clone(), inputs, shape: shape.clone(), dtype: *dtype, source });
        if self.originals[old] != old {
            self.originals[new] = self.originals[find(&self.originals[old])];
        }
        copies.insert(old, new);
        new
    }

    /// Gives the copies of `nodes` their rules for gradients.
    pub(super) fn copy_rules(&mut self, nodes: &[NodeId], copies: Copies) -> Rc<Copies> {
        let copies = Rc::new(copies);
        for (old, &new) in nodes.iter().filter_map(|old| Some((old, copies.get(old)?))) {
            if let Some(mut rule) = self.marks.get(old).cloned() {
                rule.copies.push(copies.clone());
                self.marks.insert(new, rule);
            }
            self.op_rules.extend(self.op_rules.get(old).map(|rule| (new, rule.clone())));
        }
        copies
    }
}
