//! Copying the nodes of a body into another, so that a backward loop can work out one trip again.

use std::{ops::Range, rc::Rc};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    error::Result,
    ir::{
        dag::NodeId,
        graph::op::Op,
        provenance::{Loop, LoopId, Provenance},
    },
    trace::{
        marks::Copies,
        tracer::{DataSize, Tracer},
    },
};

impl Tracer {
    /// Adds `nodes`, which are the body of the loop `of`, to the body that is being traced. `copies` says what stands
    /// for the nodes that they read, and is given back with the new ones.
    pub(super) fn replay(
        &mut self,
        of: LoopId,
        nodes: Range<NodeId>,
        results: &[NodeId],
        mut copies: Copies,
    ) -> Result<Rc<Copies>> {
        let (own, mut loops) = (self.call_source()?, FxHashMap::from_iter([(Some(of), self.within)]));
        let read = self.graph.nodes[nodes.clone()].iter().flat_map(|node| &node.inputs).chain(results);
        let read: FxHashSet<_> = read.copied().collect();
        // The seed is an input, and is in no loop.
        let nodes: Vec<_> = nodes.filter(|&old| self.graph.nodes[old].source.within.is_some()).collect();
        for &old in &nodes {
            let node = self.graph.nodes[old].clone();
            // A function on the host must not run a second time.
            if let Op::Host(_) = node.op {
                ensure!(
                    !read.contains(&old),
                    "a loop or a branch has no gradient if it uses the result of {}",
                    node.source
                );
                continue;
            }
            let source = Provenance {
                phase: own.phase,
                scope: node.source.recomputed_scope(),
                forward: node.source.forward.or(Some(node.source.call)),
                within: self.copy_loop(node.source.within, &mut loops),
                ..node.source
            };
            let new = self.copy(old, source, &mut copies);
            if let Op::SetSize(symbol) = self.graph.nodes[new].op {
                let value = self.graph.nodes[new].inputs[0];
                self.data_sizes.all.push(DataSize { value, setter: new, symbol, may_leave_range: false });
            }
        }
        Ok(self.copy_rules(&nodes, copies))
    }

    /// What stands for the loop `within`, which is the one that is replayed or lies in that.
    fn copy_loop(
        &mut self,
        within: Option<LoopId>,
        copies: &mut FxHashMap<Option<LoopId>, Option<LoopId>>,
    ) -> Option<LoopId> {
        if let Some(&copy) = copies.get(&within) {
            return copy;
        }
        let old = self.graph.loops[within?].clone();
        let copy = Loop { within: self.copy_loop(old.within, copies), holds_backward: false, ..old };
        self.graph.loops.push(copy);
        *copies.entry(within).or_insert(Some(self.graph.loops.len() - 1))
    }
}
