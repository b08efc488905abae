//! Follows splits forward from the user's placements, as far as they go without any communication.

use shardstep_sharding::{Factor, Layout, Pin, Placement, Reduction, Rule};

use super::module::Module;
use crate::{
    error::Result,
    ir::{
        dag::NodeId,
        graph::{Graph, factors, op::Op, scalar::MapOp},
        results::{Arity, ResultGroups},
    },
};

/// How each node is likely to lie, before anything is planned. It has a sum pending where that would be left or passed on.
pub(crate) fn likely_layouts(module: &Module) -> Result<Vec<Layout>> {
    let (graph, mesh) = (&*module.graph, &module.mesh);
    let mut layouts = vec![Layout::default(); graph.nodes.len()];
    for (id, node) in graph.nodes.iter().enumerate() {
        let mut rule = match &node.op {
            Op::Input(input) => {
                layouts[id] = module.parameters[*input].layout.only(|axis| mesh.sizes()[axis] > 1);
                continue;
            }
            Op::Relabel { to, .. } => {
                layouts[id] = to.clone();
                continue;
            }
            op if op.picks().is_some() || matches!(op, Op::Host(_)) => continue,
            Op::Concat { .. } | Op::Update { .. } | Op::Cumsum { .. } | Op::Flip { .. } => {
                Rule::elementwise(node.inputs.len(), node.shape.len())
            }
            _ => factors::of(graph, node)?,
        };
        if let Op::Place { axis, dim, .. } = &node.op {
            let axis = mesh.axis(axis).ok().filter(|&axis| mesh.sizes()[axis] > 1);
            rule.pins.extend(axis.map(|axis| Pin { axis, factor: *dim }));
        }
        let operands = match node.op {
            Op::Like => &node.inputs[1..],
            Op::Update { .. } | Op::Loop(_) => &node.inputs[..node.inputs.len().min(1)],
            _ => node.operands(),
        };
        // On an axis that splits a table too, a lookup lies as its indices do, and a scatter as its table.
        let leader = match node.op {
            Op::Take { .. } => Some(operands[1]),
            Op::Scatter { .. } => Some(operands[0]),
            _ => None,
        };
        let counted = |&operand: &NodeId| {
            let leader = leader.filter(|&leader| leader != operand);
            layouts[operand].only(|axis| {
                leader.is_none_or(|leader| !matches!(layouts[leader].placement(axis), Placement::Shard(_)))
            })
        };
        let counted = Vec::from_iter(operands.iter().map(counted));
        let splits = splits(&rule, &Vec::from_iter(&counted));
        split_results(graph, id, &rule, &splits, &mut layouts);
        let left = splits
            .iter()
            .filter(|split| rule.factors[split.1] == Factor::Reduced(Reduction::Sum))
            .map(|split| split.0);
        let passed = operands
            .iter()
            .filter(|_| passes_sums(&node.op))
            .flat_map(|&operand| pending_axes(&layouts[operand]));
        for axis in Vec::from_iter(left.chain(passed)).into_iter().filter(|_| !node.op.is_producer()) {
            if layouts[id].placement(axis) == Placement::Replicate {
                layouts[id] = layouts[id].clone().with(axis, Placement::Partial(Reduction::Sum));
            }
        }
    }
    Ok(layouts)
}

fn passes_sums(op: &Op) -> bool {
    matches!(
        op,
        Op::Arrange(_)
            | Op::Reshape
            | Op::Slice { .. }
            | Op::Pad { .. }
            | Op::Concat { .. }
            | Op::Reduce { .. }
            | Op::Loop(_)
            | Op::Map(MapOp::Add | MapOp::Sub | MapOp::Neg | MapOp::Cast)
    )
}

pub(crate) fn pending_axes(layout: &Layout) -> impl Iterator<Item = usize> {
    layout
        .placements()
        .iter()
        .filter(|entry| entry.0 == Placement::Partial(Reduction::Sum))
        .map(|entry| entry.1)
}

/// Notes in `layouts` how `splits` leave each result of node `id`.
pub(crate) fn split_results(
    graph: &Graph,
    id: NodeId,
    rule: &Rule,
    splits: &[(usize, usize)],
    layouts: &mut [Layout],
) {
    for (at, result) in graph.nodes.results(id) {
        let dims = rule.results.get(at).unwrap_or(&rule.result);
        layouts[result] = splits.iter().fold(Layout::default(), |layout, &(axis, factor)| {
            let dim = dims.iter().position(|&other| other == Some(factor));
            layout.with(axis, dim.map_or(Placement::Replicate, Placement::Shard))
        });
    }
}

/// Each axis on which the operands and the rule's own pins agree, and the factor that it splits.
pub(crate) fn splits(rule: &Rule, operands: &[&Layout]) -> Vec<(usize, usize)> {
    let of_operands = operands
        .iter()
        .zip(&rule.operands)
        .flat_map(|(layout, dims)| layout.shards().map(|(dim, axis)| (axis, dims[dim])));
    let free = of_operands.filter(|&(axis, _)| rule.pins.iter().all(|pin| pin.axis != axis));
    let all: Vec<_> = free.chain(rule.pins.iter().map(|pin| (pin.axis, pin.factor))).collect();
    let agreed = all.iter().enumerate().filter(|&(at, claim)| {
        !all[..at].contains(claim) && all.iter().all(|other| other.0 != claim.0 || other == claim)
    });
    agreed.filter_map(|(_, &(axis, factor))| Some((axis, factor?))).collect()
}
