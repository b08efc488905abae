//! Has each stage join its own terms first, where a sum or a concatenation takes many from several stages.
//!
//! The gradient of a tied embedding then travels once in a step, and so does a stage's part of the gradients' norm.

use std::collections::BTreeMap;

use shardstep_sharding::Expr;

use super::assign::Homes;
use crate::ir::{
    dag::NodeId,
    graph::{Graph, Node, op::Op, rewrite::Rewrite, scalar::MapOp},
    loops::LoopEdge,
    provenance::{Phase, Provenance},
};

pub(super) fn by_stage(graph: &Graph, homes: &Homes) -> Graph {
    let sums = Sums::new(graph, homes);
    graph.rewritten(|new, id| {
        let node = &graph.nodes[id];
        let regrouped = match node.op {
            Op::Loop(LoopEdge::Exit { .. }) => sums.carried(new, node),
            Op::Concat { dim } => concatenation(new, node, dim, homes),
            _ => sums.regrouped(new, id),
        };
        regrouped.unwrap_or_else(|| new.copy(node))
    })
}

fn concatenation(new: &mut Rewrite, node: &Node, dim: usize, homes: &Homes) -> Option<NodeId> {
    let runs: Vec<_> = node.inputs.chunk_by(|&a, &b| homes.stage(a) == homes.stage(b)).collect();
    // In a forward or backward pass, the runs would be joined on the op's own stage anyway.
    if runs.len() == 1 || node.source.phase == Phase::FIRST || node.source.is_backward() {
        return None;
    }
    let join = |run: &[NodeId]| {
        let mut shape = node.shape.clone();
        shape[dim] = run.iter().map(|&part| &new.nodes[new.moved[part]].shape[dim]).sum::<Expr>();
        new.copy(&Node { inputs: run.into(), shape, ..node.clone() })
    };
    let inputs = runs.into_iter().map(join).collect();
    Some(new.push(Node { inputs, ..node.clone() }))
}

/// The trees of additions in a graph. Their terms may be widened, or made to lie like an argument, on the way.
struct Sums<'a> {
    graph: &'a Graph,
    homes: &'a Homes<'a>,
    /// Whether a node is such a tree, with terms from several stages.
    is_mixed: Vec<bool>,
    /// Whether its only use is as a part of a larger tree.
    is_inner: Vec<bool>,
    /// One for each use as a term, and two for any other.
    uses: Vec<usize>,
}

impl<'a> Sums<'a> {
    fn new(graph: &'a Graph, homes: &'a Homes) -> Self {
        let adds = |node: &Node| match node.op {
            Op::Map(MapOp::Cast) => node.dtype == graph.nodes[node.inputs[0]].dtype.widened(),
            Op::Map(MapOp::Add) | Op::Like => node.source.phase > Phase::FIRST,
            _ => false,
        };
        let mut uses = vec![0; graph.nodes.len()];
        graph.outputs.iter().for_each(|output| uses[output.node] += 2);
        for node in &graph.nodes {
            node.operands().iter().for_each(|&operand| uses[operand] += if adds(node) { 1 } else { 2 });
        }
        let is_inner: Vec<_> = uses.iter().map(|&uses| uses == 1).collect();
        let mut is_mixed: Vec<bool> = Vec::with_capacity(graph.nodes.len());
        for (id, node) in graph.nodes.iter().enumerate() {
            let mixes = |&term: &NodeId| {
                (is_mixed[term] && is_inner[term])
                    || homes.stage(term).is_some_and(|stage| Some(stage) != homes.stage(id))
            };
            is_mixed.push(adds(node) && node.operands().iter().any(mixes));
        }
        Sums { graph, homes, is_mixed, is_inner, uses }
    }

    /// The terms of the tree `root` by their stages, and the argument that any are made to lie like.
    fn terms(&self, root: NodeId) -> (BTreeMap<Option<usize>, Vec<NodeId>>, Option<NodeId>) {
        let (mut open, mut by_stage, mut model) = (vec![root], BTreeMap::<_, Vec<_>>::new(), None);
        while let Some(id) = open.pop() {
            let node = &self.graph.nodes[id];
            if self.is_mixed[id] && (self.is_inner[id] || id == root) {
                open.extend(node.operands());
                model = model.or((node.op == Op::Like).then(|| node.inputs[1]));
            } else {
                by_stage.entry(self.homes.stage(id)).or_default().push(id);
            }
        }
        by_stage.values_mut().for_each(|terms| terms.sort_unstable());
        (by_stage, model)
    }

    /// Adds `terms` of the tree `root` to `start`, a new node, if there is one.
    fn total(
        &self,
        new: &mut Rewrite,
        (root, model): (&Node, Option<NodeId>),
        start: Option<NodeId>,
        terms: &[NodeId],
    ) -> Option<NodeId> {
        terms.iter().fold(start, |total, &term| {
            let (old, mut value, model) =
                (&self.graph.nodes[term], new.moved[term], model.map(|old| new.moved[old]));
            let source = Provenance { within: root.source.within, ..old.source.clone() };
            let mut add = |op, inputs| new.push(Node { op, inputs, source: source.clone(), ..root.clone() });
            if old.dtype != root.dtype {
                value = add(Op::Map(MapOp::Cast), vec![value]);
            }
            value = model.map_or(value, |model| add(Op::Like, vec![value, model]));
            Some(total.map_or(value, |total| add(Op::Map(MapOp::Add), vec![total, value])))
        })
    }

    fn regrouped(&self, new: &mut Rewrite, root: NodeId) -> Option<NodeId> {
        if !self.is_mixed[root] || self.is_inner[root] {
            return None;
        }
        let ((by_stage, model), root) = (self.terms(root), &self.graph.nodes[root]);
        if by_stage.values().all(|terms| terms.len() == 1) {
            return None;
        }
        let totals =
            by_stage.values().filter_map(|terms| self.total(new, (root, model), None, terms)).collect();
        sum(new, root, totals)
    }

    /// Where a loop over micro-batches only adds to what it carries, each stage carries a sum of its own.
    fn carried(&self, new: &mut Rewrite, exit: &Node) -> Option<NodeId> {
        let (next, enter) = (exit.inputs[0], exit.inputs[1]);
        let (mut by_stage, model) = self.is_mixed[next].then(|| self.terms(next))?;
        let is_private = self.uses[enter] == 3 && self.uses[next] == 2;
        if !is_private || by_stage.remove(&None) != Some(vec![enter]) {
            return None;
        }
        let (root, old_enter) = (&self.graph.nodes[next], &self.graph.nodes[enter]);
        let (mut start, mut exits) = (new.moved[enter], Vec::new());
        for terms in by_stage.values() {
            if !exits.is_empty() {
                let source = new.nodes[new.moved[old_enter.inputs[0]]].source.clone();
                let zeros =
                    new.push(Node { op: Op::zeros(exit.dtype), inputs: Vec::new(), source, ..exit.clone() });
                start = new.push(Node { inputs: vec![zeros], ..old_enter.clone() });
            }
            let total = self.total(new, (root, model), Some(start), terms)?;
            exits.push(new.push(Node { inputs: vec![total, start], ..exit.clone() }));
        }
        sum(new, exit, exits)
    }
}

/// The sum of the new nodes `terms`, with the shape and the source of `like`.
fn sum(new: &mut Rewrite, like: &Node, terms: Vec<NodeId>) -> Option<NodeId> {
    let add = |a, b| new.push(Node { op: Op::Map(MapOp::Add), inputs: vec![a, b], ..like.clone() });
    terms.into_iter().reduce(add)
}
