//! Has a backward pass compute regions of its forward pass again, from what went into them.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Range,
};

use crate::ir::{
    dag::NodeId,
    graph::{Graph, Node, op::Op},
    provenance::{Phase, Provenance},
    prune::Effect,
    results::ResultGroups,
};

/// Each of `regions` is a range of calls. A call that is in several belongs to the first.
pub(super) fn recompute(graph: &Graph, regions: &[Range<usize>]) -> Graph {
    let is_dropped = dropped(graph, regions);
    let mut copies: HashMap<(NodeId, Phase), NodeId> = HashMap::new();
    graph.rewritten(|new, id| {
        let user = &graph.nodes[id];
        if !user.source.is_backward() {
            return new.copy(user);
        }
        let phase = user.source.phase;
        let (mut missing, mut open) = (BTreeSet::new(), user.inputs.clone());
        while let Some(input) = open.pop() {
            if is_dropped[input] && !copies.contains_key(&(input, phase)) && missing.insert(input) {
                open.extend(graph.nodes[input].inputs.iter().copied().chain(graph.nodes.group(input)));
            }
        }
        let mut add = |old: NodeId, source: Provenance| {
            let find = |&input: &NodeId| copies.get(&(input, phase)).copied().unwrap_or(new.moved[input]);
            let inputs = graph.nodes[old].inputs.iter().map(find).collect();
            let copy = new.push(Node { inputs, source, ..graph.nodes[old].clone() });
            copies.insert((old, phase), copy);
            copy
        };
        for old in missing {
            let first = &graph.nodes[old].source;
            let scope = first.recomputed_scope();
            add(old, Provenance { phase, forward: Some(first.call), scope, ..first.clone() });
        }
        add(id, user.source.clone())
    })
}

/// For each node, whether it lies in a region, and nothing but that and backward passes read it. The
/// results of one op are all dropped, or all saved.
fn dropped(graph: &Graph, regions: &[Range<usize>]) -> Vec<bool> {
    let mut by_call = HashMap::new();
    for (region, calls) in regions.iter().enumerate().rev() {
        by_call.extend(calls.clone().map(|call| (call, region)));
    }
    let region = |node: &Node| by_call.get(&node.source.call).filter(|_| !node.source.is_backward());
    let may_repeat = |op: &Op| !op.has_effect() && !matches!(op, Op::Input(_) | Op::Selection | Op::Loop(_));
    let mut is_dropped: Vec<_> =
        graph.nodes.iter().map(|node| region(node).is_some() && may_repeat(&node.op)).collect();
    for user in graph.nodes.iter().filter(|user| !user.source.is_backward()) {
        user.inputs
            .iter()
            .for_each(|&input| is_dropped[input] &= region(&graph.nodes[input]) == region(user));
    }
    (0..graph.nodes.len()).map(|id| graph.nodes.group(id).all(|member| is_dropped[member])).collect()
}
