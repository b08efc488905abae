//! Loops, which are the only control flow. A branch is a loop that runs at most once.
//!
//! A loop's body lies in the graph among all other nodes, and the `within` of its source says which loop a node is in. So the
//! passes and the planner see each op of the body once, and need no case for it. A body reads earlier nodes freely.
//! Values leave it only by being *carried*: each trip starts with what the one before it gave. The `outline` pass
//! finally makes each body a graph of its own, as XLA's `while` has one.

use shardstep_sharding::Expr;

use super::{
    dag::{Dag, DagNode},
    provenance::LoopId,
};

/// The ops that tie a body to its loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LoopEdge {
    /// In the body, a carried value at the start of a trip. The input is its value before the first.
    Enter,
    /// After the loop, a carried value's last state. The inputs are its value at the end of a trip, and its `Enter`.
    /// Nothing reads an `Exit` until all of that loop have come.
    Exit {
        /// Whether this is the 0-d `Bool` that must be true at the start of each trip.
        is_condition: bool,
    },
    /// In the body of a pipeline's loop, a point at which a stage may turn to another micro-batch. It has no value.
    Pause,
}

/// The ops of a graph.
pub(crate) trait Looping {
    fn edge(&self) -> Option<LoopEdge>;
}

impl<O: Looping> Dag<O> {
    /// The loop `within`, and then those around it.
    pub fn loops_around(&self, within: Option<LoopId>) -> impl Iterator<Item = LoopId> {
        std::iter::successors(within, |&inner| self.loops[inner].within)
    }

    /// The innermost loop that `node` is part of, as a node of its body or as an exit.
    pub fn loop_of(&self, node: &DagNode<O>) -> Option<LoopId> {
        match node.op.edge() {
            Some(LoopEdge::Exit { .. }) => self.nodes[node.inputs[1]].source.within,
            _ => node.source.within,
        }
    }

    /// The innermost loop around `within` whose trips are micro-batches.
    pub fn micro_batch_loop(&self, within: Option<LoopId>) -> Option<LoopId> {
        self.loops_around(within).find(|&id| self.loops[id].holds_backward)
    }

    /// The outermost loop that `node` is part of and that lies within one pass. A pipeline takes that as one op.
    pub fn loop_in_pass(&self, node: &DagNode<O>) -> Option<LoopId> {
        self.loops_around(self.loop_of(node)).take_while(|&id| !self.loops[id].holds_backward).last()
    }

    /// For each loop, the position of its last node, if any is left.
    pub fn loop_ends(&self) -> Vec<Option<usize>> {
        let mut ends = vec![None; self.loops.len()];
        for (id, node) in self.nodes.iter().enumerate() {
            self.loops_around(self.loop_of(node)).for_each(|of| ends[of] = Some(id));
        }
        ends
    }

    /// The lengths of the loop `within` and of those around it. Their product is how often its body runs at most.
    pub fn lengths_around(&self, within: Option<LoopId>) -> Vec<Expr> {
        self.loops_around(within).map(|id| self.loops[id].length.clone()).collect()
    }

    pub fn is_counter(&self, symbol: usize) -> bool {
        self.loops.iter().any(|of| of.counter == symbol)
    }
}
