//! The rules that the solver gets for each op: its factors, with the user's placements and its work.

use shardstep_sharding::{Factor, Pin, Reduction, Rule};

use super::linearity::linearity;
use crate::{
    cost::work::{is_matmul, uses_tensor_cores, work_of},
    dtype::DType,
    error::{Error, Result},
    ir::{
        graph::{Graph, Node, factors, op::Op},
        loops::LoopEdge,
    },
    passes::module::Module,
};

/// Fails if a step has an extra rule for an op that it never applies.
pub(super) fn check_extra_rules(module: &Module) -> Result {
    let is_applied = |name: &str| {
        let mut ops = module.graph.nodes.iter().map(|node| &node.op);
        ops.any(|op| matches!(op, Op::Custom(custom) if custom.definition.name() == name))
    };
    match module.options.rules.iter().find(|rule| !is_applied(rule.name())) {
        Some(rule) => {
            Err(Error::new(format!("the step has a rule for `{}`, but applies no such op", rule.name())))
        }
        None => Ok(()),
    }
}

pub(super) fn rules(module: &Module, node: &Node) -> Result<Vec<Rule>> {
    if let Op::Custom(custom) = &node.op {
        let shapes = factors::operand_shapes(&module.graph, node);
        return custom
            .definitions(&module.options.rules)
            .map(|definition| definition.rule(&shapes))
            .collect();
    }
    let mut rule = factors::of(&module.graph, node)?;
    rule.pins.extend(pins(module, node)?);
    if starts_at_zero(&module.graph, node) {
        // Zeros on all ranks are also the parts of a sum. So a loop may add up parts, and complete the sum just once.
        rule.factors.push(Factor::Reduced(Reduction::Sum));
    }
    let (streams, uses_tensor_cores) = (is_matmul(&node.op), uses_tensor_cores(&module.graph, node));
    let rule = Rule {
        linear: linearity(&module.graph, node, module.options.keep_pending),
        work: work_of(&module.graph, node),
        streams,
        uses_tensor_cores,
        ..rule
    };
    let ragged = of_own_selection(module, node, &rule);
    Ok([rule].into_iter().chain(ragged).collect())
}

/// Whether `node` is a carried number whose first value is 0.
fn starts_at_zero(graph: &Graph, node: &Node) -> bool {
    node.op == Op::Loop(LoopEdge::Enter)
        && node.dtype != DType::Bool
        && graph.nodes[node.inputs[0]].op == Op::zeros(node.dtype)
}

/// For an op that is indexed by a ragged selection: its `usual` rule, but each rank has just the rows that it selects.
fn of_own_selection(module: &Module, node: &Node, usual: &Rule) -> Option<Rule> {
    let (Op::Take { dim } | Op::Scatter { dim, adds: true }) = node.op else { return None };
    let nodes = &module.graph.nodes;
    let index = Some(&nodes[node.inputs[1]]).filter(|index| index.op == Op::Selection)?;
    let axis = module.mesh.ragged(&index.shape[0])?.axis;
    let mut rule = Rule {
        linear: usual.linear.clone(),
        work: usual.work.clone(),
        ..Rule::elementwise(node.inputs.len(), node.shape.len())
    };
    (rule.operands[1], rule.reserved) = (vec![Some(dim)], Some(dim));
    rule.pins.push(Pin { axis, factor: Some(dim) });
    (nodes[node.inputs[0]].shape[dim] == nodes[index.inputs[1]].shape[0]).then_some(rule)
}

/// The demands of a chain of placements that ends in `node`, earliest first. A later one on an axis wins.
fn pins<'a>(module: &'a Module, mut node: &'a Node) -> Result<Vec<Pin>> {
    let mut pins: Vec<Pin> = Vec::new();
    while let Op::Place { axis, dim, .. } = &node.op {
        let unknown = |error| Error::new(format!("cannot place a tensor at {}: {error}", node.source.line));
        let axis = module.mesh.axis(axis).map_err(unknown)?;
        if pins.iter().all(|pin| pin.axis != axis) {
            pins.insert(0, Pin { axis, factor: *dim });
        }
        node = &module.graph.nodes[node.inputs[0]];
    }
    Ok(pins)
}
