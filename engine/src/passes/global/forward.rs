//! A forward pass as a line of work, and the places where it is best cut in two.

use std::{cmp::Reverse, ops::Range};

use rustc_hash::FxHashMap;
use shardstep_sharding::{Cost, Expr, trips};

use crate::{
    cost::work::{uses_tensor_cores, work_of},
    ir::{
        dag::NodeId,
        graph::{Graph, Node, op::Op},
        local::volume,
    },
    passes::module::Module,
};

/// What a node is to a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// It depends on no weight, so any rank can make it.
    Free,
    /// This input, or a view of it, or elementwise work on nothing else.
    Weight(usize),
    Forward,
    Backward,
    /// What follows from several passes, or from a backward pass: sums of gradients, and an optimizer's work.
    Update,
}

/// The kind of each node. A weight is an array of floats that is passed by reference, or that lies on a sub-mesh.
pub(crate) fn kinds(module: &Module) -> Vec<Kind> {
    let graph = &module.graph;
    let last_backward =
        graph.nodes.iter().filter(|node| node.source.is_backward()).map(|n| n.source.phase).max();
    let mut kinds: Vec<Kind> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let operands = || node.operands().iter().map(|&id| (&graph.nodes[id], kinds[id]));
        let is_light = matches!(
            node.op,
            Op::Map(_) | Op::Arrange(_) | Op::Reshape | Op::Slice { .. } | Op::Place { .. } | Op::Like
        );
        let mut varying =
            operands().filter(|(other, _)| !matches!(other.op, Op::Const(_))).map(|(_, kind)| kind);
        let only = varying.next().filter(|&first| varying.all(|other| other == first));
        let is_earlier = |(other, kind): (&Node, Kind)| match kind {
            Kind::Forward => other.source.phase != node.source.phase,
            _ => matches!(kind, Kind::Backward | Kind::Update),
        };
        kinds.push(match (&node.op, only) {
            (&Op::Input(input), _) if is_weight(module, input, node) => Kind::Weight(input),
            (_, Some(weight @ Kind::Weight(_))) if is_light => weight,
            _ if operands().all(|(_, kind)| kind == Kind::Free) => Kind::Free,
            _ if node.source.is_backward() => Kind::Backward,
            _ if last_backward.is_some_and(|last| node.source.phase > last) => Kind::Update,
            _ if operands().any(is_earlier) => Kind::Update,
            _ => Kind::Forward,
        });
    }
    kinds
}

fn is_weight(module: &Module, input: usize, node: &Node) -> bool {
    module.parameters[input].layout.is_confined()
        || (module.parameters[input].is_lent && node.dtype.is_float() && !node.shape.is_empty())
}

/// The call that `node` is part of. No cut lies within a loop, so that counts as one call.
fn outer_call(graph: &Graph, node: &Node) -> usize {
    graph.loop_in_pass(node).map_or(node.source.call, |of| graph.loops[of].call)
}

/// An op that reads a weight.
#[derive(Clone, Copy)]
pub(crate) struct WeightUse {
    /// The position of the op's first node.
    pub at: usize,
    pub weight: usize,
    /// Whether no earlier op of the pass reads that weight.
    pub is_first: bool,
}

/// The forward nodes of one pass. A *position* counts those, and a cut at one lies before its node.
pub(crate) struct Line<'a> {
    graph: &'a Graph,
    pub nodes: Vec<NodeId>,
    pub uses: Vec<WeightUse>,
    /// For each position and the end, the bytes that are made before it and read from there on.
    crossing: Vec<Cost>,
    /// For each position and the end, the cost of all before it.
    spent: Vec<Cost>,
}

impl<'a> Line<'a> {
    /// One for each forward pass.
    pub fn all(module: &'a Module, kinds: &[Kind]) -> Vec<Line<'a>> {
        let nodes = &module.graph.nodes;
        let mut forward: Vec<_> = (0..nodes.len()).filter(|&id| kinds[id] == Kind::Forward).collect();
        forward.sort_by_key(|&id| nodes[id].source.phase);
        let passes = forward.chunk_by(|&a, &b| nodes[a].source.phase == nodes[b].source.phase);
        let trains = module.graph.has_backward();
        passes.map(|pass| Line::new(module, kinds, pass, trains)).collect()
    }

    /// Unless the step `trains`, an op runs where its weight is, and so adds nothing to a later part of the line.
    fn new(module: &'a Module, kinds: &[Kind], nodes: &[NodeId], trains: bool) -> Self {
        let (graph, costs) = (&*module.graph, &module.target.costs);
        let bytes =
            |id: NodeId| volume(&graph.nodes[id].shape) as Cost * graph.nodes[id].dtype.bytes() as Cost;
        let (mut uses, mut spent) = (Vec::<WeightUse>::new(), vec![0]);
        let (mut is_used, mut last_read, mut call_start) =
            (vec![false; graph.inputs.len()], FxHashMap::default(), 0);
        for (at, &id) in nodes.iter().enumerate() {
            let node = &graph.nodes[id];
            if outer_call(graph, node) != outer_call(graph, &graph.nodes[nodes[call_start]]) {
                call_start = at;
            }
            let mut cost =
                work_of(graph, node).bound() as Cost * costs.arithmetic(uses_tensor_cores(graph, node));
            for &operand in node.operands() {
                last_read.insert(operand, at);
                let Kind::Weight(weight) = kinds[operand] else { continue };
                let is_first = !std::mem::replace(&mut is_used[weight], true);
                uses.push(WeightUse { at: call_start, weight, is_first });
                if is_first {
                    cost += bytes(graph.inputs[weight].0) * costs.streamed_byte;
                } else if !trains {
                    cost = 0;
                }
            }
            let loops = graph.loops_around(node.source.within).map(|of| &graph.loops[of]);
            let lengths = loops.take_while(|of| !of.holds_backward).map(|of| Expr::from(of.length.bound()));
            spent.push(spent[at] + cost * trips(&lengths.collect::<Vec<_>>(), &[]));
        }
        let (mut crossing, mut dying) = (vec![0], vec![0; nodes.len()]);
        for (at, id) in nodes.iter().enumerate() {
            dying[last_read.get(id).copied().unwrap_or(at)] += bytes(*id);
            crossing.push(crossing[at] + bytes(*id) - dying[at]);
        }
        Line { graph, nodes: nodes.into(), uses, crossing, spent }
    }

    pub fn call(&self, at: usize) -> usize {
        outer_call(self.graph, &self.graph.nodes[self.nodes[at]])
    }

    pub fn crossing(&self, at: usize) -> Cost {
        self.crossing[at]
    }

    pub fn cost(&self, positions: Range<usize>) -> Cost {
        self.spent[positions.end] - self.spent[positions.start]
    }

    /// Where to cut between the ops that start at `last` and at `next`: at one of `marks`, or else where least crosses.
    pub fn cut_between(&self, last: usize, next: usize, marks: &[usize]) -> usize {
        let between_ops = (last + 1..=next).filter(|&at| self.call(at) != self.call(at - 1));
        between_ops.min_by_key(|&at| (!marks.contains(&at), self.crossing[at], Reverse(at))).unwrap_or(next)
    }

    /// The best cut before each op that is the first to use a weight, but for the first such op.
    pub fn cuts(&self) -> Vec<usize> {
        let ops: Vec<_> = self.uses.chunk_by(|a, b| a.at == b.at).collect();
        let pairs = ops.windows(2).filter(|pair| pair[1].iter().any(|next| next.is_first));
        pairs.map(|pair| self.cut_between(pair[0][0].at, pair[1][0].at, &[])).collect()
    }

    /// Those of [`Line::cuts`] that no neighbour beats in bytes crossing, such as the ends of a model's blocks.
    pub fn narrow_cuts(&self) -> Vec<usize> {
        let cuts = self.cuts();
        let is_narrow = |&at: &usize| {
            let around = &cuts[at.saturating_sub(1)..cuts.len().min(at + 2)];
            around.iter().all(|&other| self.crossing[cuts[at]] <= self.crossing[other])
        };
        (0..cuts.len()).filter(is_narrow).map(|at| cuts[at]).collect()
    }

    /// The calls from the start to the first narrow cut, and from each to the next. Every `length` of those make one.
    pub fn blocks(&self, length: usize) -> Vec<Range<usize>> {
        let starts = [0].into_iter().chain(self.narrow_cuts()).step_by(length);
        let starts: Vec<_> = starts.map(|at| self.call(at)).collect();
        starts.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }
}
