//! Writes the graph in the order of the schedule, with a send and a receive wherever a value changes stage.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::assign::{Homes, LAST};
use crate::{
    dtype::DType,
    ir::{
        dag::NodeId,
        graph::{Graph, Node, op::Op},
        loops::LoopEdge,
        provenance::Provenance,
        results::{Arity, ResultGroups},
    },
};

/// A stage, or `None` for all of them.
type Destination = Option<usize>;

/// A send of the new graph, or an op with its projections. They sort into their order there.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Item {
    moment: usize,
    /// Nothing may use the exits of a loop before the last. So this is the position of that, if it is later than `old`,
    /// and whether the item is such a use.
    after: (NodeId, bool),
    old: NodeId,
    /// The stage that it is sent from, unless it is computed.
    from: Option<usize>,
    target: Destination,
}

/// A graph in the order of the schedule.
pub(super) struct Split {
    pub graph: Graph,
    /// Where each node is.
    pub nodes: Vec<Destination>,
    /// In a loop over the micro-batches, the moment of each stretch between two pauses.
    pub segments: Vec<usize>,
}

/// `inputs` and `outputs` say where those are.
pub(super) fn split(graph: &Graph, homes: &Homes, inputs: &[Destination], outputs: &[Destination]) -> Split {
    let mut items = items(graph, homes, inputs, outputs);
    items.sort_unstable();
    let (mut nodes, mut targets, mut versions) = (Vec::<Node>::new(), Vec::new(), FxHashMap::default());
    let find = |versions: &FxHashMap<(NodeId, Destination), NodeId>, old: NodeId, target: Destination| {
        versions.get(&(old, target)).copied().unwrap_or_else(|| versions[&(old, None)])
    };
    let input =
        |versions: &FxHashMap<_, _>, old: NodeId| find(versions, old, place_of(graph, homes, inputs, old));
    let mut segments = Vec::new();
    for &Item { moment, old, from, target, .. } in &items {
        let source = &graph.nodes[old].source;
        if let within @ Some(_) = graph.micro_batch_loop(source.within)
            && segments.last() != Some(&moment)
        {
            if !segments.is_empty() {
                let (op, source) = (Op::Loop(LoopEdge::Pause), Provenance { within, ..source.clone() });
                nodes.push(Node { op, inputs: Vec::new(), shape: Vec::new(), dtype: DType::Bool, source });
                targets.push(None);
            }
            segments.push(moment);
        }
        for old in if from.is_some() { old..old + 1 } else { graph.nodes.group(old) } {
            let node = &graph.nodes[old];
            let (op, operands) = match from {
                Some(from) => (Op::SendRecv { from, to: target }, vec![find(&versions, old, Some(from))]),
                None => {
                    let (read, named) = node.inputs.split_at(node.operands().len());
                    let read = read.iter().map(|&operand| find(&versions, operand, target));
                    let named = named.iter().map(|&model| input(&versions, model));
                    (node.op.clone(), read.chain(named).collect())
                }
            };
            versions.insert((old, target), nodes.len());
            nodes.push(Node { op, inputs: operands, ..node.clone() });
            targets.push(target);
        }
    }
    let graph =
        graph.with_nodes(nodes, |old| input(&versions, old), |at, old| find(&versions, old, outputs[at]));
    Split { graph, nodes: targets, segments }
}

fn place_of(graph: &Graph, homes: &Homes, inputs: &[Destination], id: NodeId) -> Destination {
    if let Op::Input(input) = graph.nodes[id].op { inputs[input] } else { homes.stage(id) }
}

/// Works back from the outputs, noting the first moment at which each target needs each node.
fn items(graph: &Graph, homes: &Homes, inputs: &[Destination], outputs: &[Destination]) -> Vec<Item> {
    let mut needs = vec![BTreeMap::<Destination, usize>::new(); graph.nodes.len()];
    graph
        .outputs
        .iter()
        .zip(outputs)
        .for_each(|(output, &target)| _ = needs[output.node].insert(target, LAST));
    let (mut items, earliest) = (Vec::new(), earliest_positions(graph));
    for (old, node) in graph.nodes.iter().enumerate().rev() {
        let (wanted, home) = (std::mem::take(&mut needs[old]), homes.nodes[old]);
        let place = place_of(graph, homes, inputs, old);
        let made = match node.op {
            Op::Input(_) | Op::Host(_) => BTreeMap::from([(place, home.moment)]),
            _ if place.is_some() => BTreeMap::from([(place, home.moment)]),
            _ => wanted.clone(),
        };
        for (target, moment) in made {
            if node.op.picks().is_none() {
                let is_use = earliest[old] > old && !matches!(node.op, Op::Loop(LoopEdge::Exit { .. }));
                items.push(Item { moment, after: (earliest[old], is_use), old, from: None, target });
            }
            for &operand in node.operands() {
                let first = needs[operand].entry(target).or_insert(moment);
                *first = moment.min(*first);
            }
        }
        for (target, moment) in wanted.into_iter().filter(|(target, _)| place.is_some() && *target != place) {
            // Within the schedule, a send would hold up both its ends for what is needed only afterwards.
            items.push(Item {
                moment: if moment == LAST { LAST } else { home.sent },
                after: (earliest[old], true),
                old,
                from: place,
                target,
            });
        }
    }
    items
}

/// The position of each node, or of the end of a loop if it is an exit of that or follows from one.
fn earliest_positions(graph: &Graph) -> Vec<NodeId> {
    let (ends, mut positions) = (graph.loop_ends(), Vec::<NodeId>::with_capacity(graph.nodes.len()));
    for (id, node) in graph.nodes.iter().enumerate() {
        let end = graph.loop_of(node).filter(|&of| node.source.within != Some(of)).and_then(|of| ends[of]);
        positions.push(node.inputs.iter().map(|&input| positions[input]).chain(end).fold(id, usize::max));
    }
    positions
}
