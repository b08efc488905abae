//! Pins ops to the splits that reach them from the user's placements without any communication.

use shardstep_sharding::{Factor, Layout, Mesh, Origin, Pin, Placement, Rule, Value};

use crate::{
    error::{Error, Result},
    ir::{
        dag::NodeId,
        graph::{Graph, Node, op::Op},
        local::volume,
        loops::LoopEdge,
        provenance::Phase,
    },
    passes::{
        inherited::{split_results, splits},
        module::Module,
    },
};

/// Pins every op to the splits that reach it from a `keep_sharded`. There is one of `values` for each node.
///
/// A lookup's indices and the rows that are added to a table bind only what follows, as it may be far cheaper to bring them
/// to the table than the table to them. Gives the splits of each node's result.
pub(super) fn pin_lasting_splits(module: &Module, values: &mut [Value]) -> Result<Vec<Layout>> {
    let (graph, mesh) = (&*module.graph, &module.mesh);
    let kept = module
        .options
        .kept_axes
        .iter()
        .map(|name| mesh.axis(name).map_err(Error::new))
        .collect::<Result<Vec<_>>>()?;
    let mut lasting = vec![Layout::default(); graph.nodes.len()];
    for (id, (node, value)) in graph.nodes.iter().zip(values).enumerate() {
        match node.op {
            Op::Loop(LoopEdge::Exit { .. }) => lasting[id] = lasting[node.inputs[0]].clone(),
            Op::Input(input) => {
                lasting[id] = module.parameters[input].layout.only(|axis| kept.contains(&axis))
            }
            Op::Like => lasting[id] = lasting[node.inputs[1]].clone(),
            _ => {}
        }
        let Origin::Computed(rules) = &mut value.origin else { continue };
        let (rule, operands) = (&mut rules[0], Vec::from_iter(node.inputs.iter().map(|&id| &lasting[id])));
        let mut splits = splits(rule, &operands);
        match &node.op {
            Op::Place { axis, lasts, .. } => {
                let is_own = |other: usize| mesh.names()[other] == *axis;
                let lasted = |other: usize| operands[0].placement(other) != Placement::Replicate;
                splits.retain(|&(other, _)| if is_own(other) { *lasts } else { lasted(other) });
            }
            // The pins of an input are its own, and do not last.
            Op::Input(_) => continue,
            _ => {}
        }
        let of_table = matches!(node.op, Op::Take { .. } | Op::Scatter { .. }).then(|| operands[0].clone());
        split_results(graph, id, rule, &splits, &mut lasting);
        splits.retain(|&(axis, _)| {
            of_table.as_ref().is_none_or(|table| table.placement(axis) != Placement::Replicate)
        });
        splits.retain(|&(axis, _)| rule.pins.iter().all(|pin| pin.axis != axis));
        rule.pins.splice(..0, splits.into_iter().map(|(axis, factor)| Pin { axis, factor: Some(factor) }));
    }
    Ok(lasting)
}

/// Pins elementwise ops that follow a backward pass, such as an optimizer's, to where all their operands must lie.
/// They are half of a training step's nodes, and leave nothing to choose. Those that read `sums` of gradients complete them.
pub(super) fn pin_updates(graph: &Graph, mesh: &Mesh, sums: &[bool], values: &mut [Value]) {
    let is_anywhere = |id: &NodeId| match &graph.nodes[*id].op {
        Op::Arrange(sources) => sources.iter().all(Option::is_none),
        op => matches!(op, Op::Const(_) | Op::Loop(LoopEdge::Enter)),
    };
    let mut settled: Vec<Option<Layout>> = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.nodes.iter().enumerate() {
        // What a loop carries then lies as the work that updates it.
        let (pinned, operands) = match node.op {
            Op::Loop(LoopEdge::Exit { .. }) => (node.inputs[1], &node.inputs[..1]),
            _ => (id, &node.inputs[..]),
        };
        settled.push(match (&mut values[pinned].origin, &node.op) {
            (Origin::Fixed { result, .. }, _) if sums[id] => Some(result.completed()),
            (Origin::Fixed { result, .. }, _) => Some(result.clone()),
            (Origin::Computed(rules), Op::Map(_) | Op::Loop(LoopEdge::Exit { .. }))
                if node.source.phase > Phase::FIRST && !node.source.is_backward() =>
            {
                let layouts = operands.iter().filter(|id| !is_anywhere(id)).map(|&id| settled[id].as_ref());
                let common = layouts.reduce(|a, b| a.filter(|_| a == b)).flatten();
                let pins = common.and_then(|layout| elementwise_pins(layout, mesh));
                pins.and_then(|pins| {
                    rules[0].pins = pins;
                    common.cloned()
                })
            }
            _ => None,
        });
    }
}

/// The pins that make an elementwise op work in `layout`, if that only splits.
fn elementwise_pins(layout: &Layout, mesh: &Mesh) -> Option<Vec<Pin>> {
    let splits = layout.placements().iter().map(|&(placement, axis)| match placement {
        Placement::Shard(dim) => Some(Pin { axis, factor: Some(dim) }),
        _ => None,
    });
    let others = (0..mesh.sizes().len()).filter(|&axis| layout.placement(axis) == Placement::Replicate);
    splits.chain(others.map(|axis| Some(Pin { axis, factor: None }))).collect()
}

/// Pins the ops that work along a split to it. By cost alone, a small tensor would be gathered once instead of
/// exchanging statistics or edges several times. But whoever splits a tensor expects it to stay split.
pub(super) fn pin_splits(graph: &Graph, values: &mut [Value]) {
    let mut inherited = vec![Layout::default(); graph.nodes.len()];
    for (id, (node, value)) in graph.nodes.iter().zip(values).enumerate() {
        match &mut value.origin {
            Origin::Fixed { result, .. } => inherited[id] = result.clone(),
            Origin::Computed(rules) => {
                let splits =
                    splits(&rules[0], &node.inputs.iter().map(|&id| &inherited[id]).collect::<Vec<_>>());
                let kept = splits.iter().filter(|&&(_, factor)| works_along(graph, node, &rules[0], factor));
                let pins: Vec<_> = kept.map(|&(axis, factor)| Pin { axis, factor: Some(factor) }).collect();
                rules[0].pins.extend(pins);
                split_results(graph, id, &rules[0], &splits, &mut inherited);
            }
            Origin::Like(other) => inherited[id] = inherited[*other].clone(),
            Origin::Projection { .. } | Origin::Result { .. } => {}
        }
    }
}

/// Whether the op acts along `factor`, and exchanges less than its input if that stays split.
fn works_along(graph: &Graph, node: &Node, rule: &Rule, factor: usize) -> bool {
    let is_reduced = matches!(rule.factors[factor], Factor::Reduced(_));
    match node.op {
        Op::Reduce { .. } => is_reduced,
        // A trip's slice, such as one layer's weights, is no reason to gather those of all trips.
        Op::Take { .. }
            if node.source.within.is_some() && matches!(graph.nodes[node.inputs[1]].op, Op::Size(_)) =>
        {
            true
        }
        Op::Take { .. } => is_reduced && volume(&node.shape) <= volume(&graph.nodes[node.inputs[0]].shape),
        Op::Slice { dim, .. } | Op::Pad { dim, .. } => factor == dim,
        Op::Shifted(_) => rule.shifts(factor) || rule.shared[factor].spans[0] != rule.shared[factor].spans[1],
        Op::Windows(ref slides) => (1..=slides.len()).contains(&factor),
        Op::Sort => rule.sorted == Some(factor),
        _ => false,
    }
}
