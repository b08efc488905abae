//! Joins the small all-reduces of a backward pass, such as those of the gradients of biases and norms.
//!
//! A small all-reduce is held back, with the light work that follows it, until anything else needs its result.
//! Only what all ranks' graphs have in common decides that, so they make the same buckets.

use crate::ir::{
    dag::NodeId,
    local::{
        Exchange, LocalGraph, LocalNode, LocalOp, Pattern, Pieces, Spot, flat_index, position, storage,
        volume,
    },
};

/// Up to here, a collective's latency costs more than its bytes.
const SMALL_BYTES: usize = 1 << 20;
const MOST_HELD_BYTES: usize = 16 << 20;
/// Each member starts at a multiple of this many elements, so that kernels can load it in packs.
const ALIGNMENT: usize = 8;

pub(crate) fn bucket(mut graph: LocalGraph) -> LocalGraph {
    if !graph.nodes.iter().any(is_small_all_reduce) {
        return graph;
    }
    let count = graph.nodes.len();
    let old = std::mem::take(&mut graph.nodes);
    let mut queue =
        Queue { new: Vec::with_capacity(count), moved: vec![None; count], held: Vec::new(), bytes: 0 };
    for (id, node) in old.into_iter().enumerate() {
        let waits = node.inputs.iter().any(|&input| queue.moved[input].is_none());
        let is_light = matches!(node.op, LocalOp::View(_) | LocalOp::Map(_) | LocalOp::Reduce { .. });
        if waits && is_light && node.source.is_backward() {
            queue.held.push((id, node));
            continue;
        }
        if waits || queue.bytes > MOST_HELD_BYTES {
            queue.release();
        }
        if is_small_all_reduce(&node) {
            queue.bytes += bytes(&node);
            queue.held.push((id, node));
        } else {
            queue.emit(id, node);
        }
    }
    queue.release();
    let outputs = graph.outputs.iter_mut().map(|output| &mut output.node);
    outputs
        .chain(graph.inputs.iter_mut().map(|input| &mut input.0))
        .for_each(|node| *node = queue.find(*node));
    LocalGraph { nodes: queue.new, ..graph }
}

fn bytes(node: &LocalNode) -> usize {
    volume(&node.shape).saturating_mul(node.dtype.bytes())
}

fn is_small_all_reduce(node: &LocalNode) -> bool {
    matches!(node.op, LocalOp::Exchange(Exchange { pattern: Pattern::AllReduce(_), .. }))
        && node.source.is_backward()
        && bytes(node) <= SMALL_BYTES
}

struct Queue {
    new: Vec<LocalNode>,
    /// The new position of each old node, unless it is held.
    moved: Vec<Option<NodeId>>,
    /// No all-reduce among these depends on another.
    held: Vec<(NodeId, LocalNode)>,
    bytes: usize,
}

impl Queue {
    fn find(&self, old: NodeId) -> NodeId {
        self.moved[old].expect("a node follows its inputs")
    }

    fn push(&mut self, node: LocalNode) -> NodeId {
        self.new.push(node);
        self.new.len() - 1
    }

    fn emit(&mut self, id: NodeId, mut node: LocalNode) {
        node.inputs.iter_mut().for_each(|input| *input = self.find(*input));
        self.moved[id] = Some(self.push(node));
    }

    fn release(&mut self) {
        let held = std::mem::take(&mut self.held).into_iter();
        let (mut exchanges, light): (Vec<_>, Vec<_>) = held.partition(|(_, node)| is_small_all_reduce(node));
        let kind = |node: &LocalNode| match &node.op {
            LocalOp::Exchange(exchange) => Some((exchange.pattern, exchange.axes.clone(), node.dtype)),
            _ => None,
        };
        while let Some(first) = exchanges.first().map(|(_, node)| kind(node)) {
            let members = exchanges.extract_if(.., |(_, node)| kind(node) == first).collect();
            self.join(members);
        }
        light.into_iter().for_each(|(id, node)| self.emit(id, node));
        self.bytes = 0;
    }

    /// Runs all-reduces of one kind as one.
    fn join(&mut self, members: Vec<(NodeId, LocalNode)>) {
        let [(_, first @ LocalNode { op: LocalOp::Exchange(exchange), .. }), _, ..] = &members[..] else {
            return members.into_iter().for_each(|(id, node)| self.emit(id, node));
        };
        let mut len = 0usize;
        let place = |(_, member): &(NodeId, LocalNode)| {
            let (strides, own) = storage(&member.shape);
            let offset = len;
            len += own.next_multiple_of(ALIGNMENT);
            Spot { offset: offset.into(), strides }
        };
        let spots: Vec<_> = members.iter().map(place).collect();
        let parts = members.iter().map(|(_, member)| self.find(member.inputs[0])).collect();
        let flat = |op, inputs| LocalNode { op, inputs, shape: vec![len.into()], ..first.clone() };
        let packed = self.push(flat(LocalOp::Assemble(spots.clone()), parts));
        let exchange =
            Exchange { pieces: Pieces::Pitched { pitch: len, count: len.into() }, ..exchange.clone() };
        let reduced = self.push(flat(LocalOp::Exchange(exchange), vec![packed]));
        for ((id, member), Spot { offset, strides }) in members.iter().zip(spots) {
            let at = flat_index(&position(&member.shape), &strides) + offset;
            let view = LocalNode { op: LocalOp::View(vec![at]), inputs: vec![reduced], ..member.clone() };
            self.moved[*id] = Some(self.push(view));
        }
    }
}
