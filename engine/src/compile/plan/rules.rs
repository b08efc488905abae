//! The rules that the solver gets for each op: its factors, with the user's placements and its work.

use shardstep_sharding::{Expr, Pin, Rule};

use super::linearity::linearity;
use crate::{
    Error, Result,
    compile::Request,
    graph::{Graph, Node, Op, Operation, factors},
};

/// Fails if a step has an extra rule for an op that it never applies.
pub(super) fn check_extra_rules(request: &Request) -> Result {
    let is_applied = |rule: &&Operation| {
        let mut ops = request.graph.nodes.iter().map(|node| &node.op);
        ops.any(|op| matches!(op, Op::Custom(custom) if custom.operation.name() == rule.name()))
    };
    match request.options.rules.iter().find(|rule| !is_applied(rule)) {
        Some(rule) => {
            Err(Error::new(format!("the step has a rule for `{}`, but applies no such op", rule.name())))
        }
        None => Ok(()),
    }
}

pub(super) fn rules(request: &Request, node: &Node) -> Result<Vec<Rule>> {
    if let Op::Custom(custom) = &node.op {
        let rule = |operation| factors::of_operation(&request.graph, node, operation);
        return custom.operations(&request.options.rules).map(rule).collect();
    }
    let mut rule = factors::of(&request.graph, node)?;
    rule.pins.extend(pins(request, node)?);
    let streams = matches!(node.op, Op::Contract(_) | Op::Grouped(_) | Op::Attention(_) | Op::Ring(_));
    let rule = Rule {
        linear: linearity(&request.graph, node, request.options.keep_pending),
        work: work_of(&request.graph, node),
        streams,
        ..rule
    };
    let ragged = of_own_selection(request, node, &rule);
    Ok([rule].into_iter().chain(ragged).collect())
}

/// For an op that is indexed by a ragged selection: its `usual` rule, but each rank has just the rows that it selects.
fn of_own_selection(request: &Request, node: &Node, usual: &Rule) -> Option<Rule> {
    let (Op::Take { dim } | Op::ScatterAdd { dim }) = node.op else { return None };
    let nodes = &request.graph.nodes;
    let index = Some(&nodes[node.inputs[1]]).filter(|index| index.op == Op::Selection)?;
    let axis = request.mesh.ragged(&index.shape[0])?.axis;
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
fn pins<'a>(request: &'a Request, mut node: &'a Node) -> Result<Vec<Pin>> {
    let mut pins: Vec<Pin> = Vec::new();
    while let Op::Place { axis, dim, .. } = &node.op {
        let unknown = |error| Error::new(format!("cannot place a tensor at {}: {error}", node.source.line));
        let axis = request.mesh.axis(axis).map_err(unknown)?;
        if pins.iter().all(|pin| pin.axis != axis) {
            pins.insert(0, Pin { axis, factor: *dim });
        }
        node = &request.graph.nodes[node.inputs[0]];
    }
    Ok(pins)
}

/// The arithmetic that an op does. Fusion makes views and constants free.
pub(in crate::compile) fn work_of(graph: &Graph, node: &Node) -> Expr {
    let shapes: Vec<_> = node.inputs.iter().map(|&input| &graph.nodes[input].shape[..]).collect();
    let elements = |shape: &[Expr]| shape.iter().product::<Expr>();
    match &node.op {
        Op::Input(_) | Op::Const(_) | Op::Size(_) | Op::Iota | Op::Hop { .. } => Expr::default(),
        Op::Arrange(_) | Op::Reshape | Op::Slice { .. } | Op::Place { .. } => Expr::default(),
        Op::Like | Op::Relabel { .. } | Op::Custom(_) | Op::Host(_) | Op::SetSize(_) | Op::Selection => {
            Expr::default()
        }
        Op::Grouped(_) => elements(shapes[0]) * &node.shape[node.shape.len() - 1],
        Op::Map(_) | Op::Pad { .. } | Op::Concat { .. } | Op::Take { .. } | Op::Cumsum { .. } => {
            elements(&node.shape)
        }
        Op::Reduce { .. } | Op::Update { .. } | Op::ScatterAdd { .. } => elements(shapes[shapes.len() - 1]),
        Op::Contract(labels) => {
            let summed = labels.lhs.iter().zip(shapes[0]).filter(|(label, _)| !labels.out.contains(label));
            elements(&node.shape) * summed.map(|(_, size)| size).product::<Expr>()
        }
        Op::Ring(ring) => (elements(shapes[0]) + elements(&node.shape)) * &ring.keys,
        Op::Attention(_) => (elements(shapes[0]) + elements(&node.shape)) * &shapes[1][node.shape.len() - 2],
    }
}
