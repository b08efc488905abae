//! The factor rule of each op.

use shardstep_sharding::{Expr, Factor, Linear, Pin, Reduction, Rule, Shared, Span};

use super::reshape::runs;
use crate::{
    DType, Error, Result,
    compile::Request,
    graph::{Contraction, Graph, Grouping, MapOp, Node, Op, Operation, ReduceOp},
};

const SUM: &[Reduction] = &[Reduction::Sum];
const MAX: &[Reduction] = &[Reduction::Max];
const MIN: &[Reduction] = &[Reduction::Min];
/// An op that only moves elements commutes with every reduction.
const ANY: &[Reduction] = &[Reduction::Sum, Reduction::Max, Reduction::Min];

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
    let shapes: Vec<_> = node.inputs.iter().map(|&input| &request.graph.nodes[input].shape[..]).collect();
    let dims = node.shape.len();
    let rule = match &node.op {
        Op::Input(_)
        | Op::Const(_)
        | Op::Size(_)
        | Op::SetSize(_)
        | Op::Iota
        | Op::Map(_)
        | Op::Like
        | Op::Relabel { .. }
        | Op::Hop { .. }
        | Op::Host(_) => Rule::elementwise(shapes.len(), dims),
        Op::Arrange(sources) => arrange(sources, shapes[0].len()),
        Op::Reshape => reshape(shapes[0], &node.shape),
        Op::Slice { dim, start, step } => window(shapes[0], node, *dim, start.clone(), *step),
        Op::Pad { dim, before } => window(shapes[0], node, *dim, Expr::default() - before, 1),
        Op::Custom(custom) => {
            let rule = |operation: &Operation| Ok(operation.rule(&operation.fit(&shapes)?));
            return custom.operations(&request.options.rules).map(rule).collect();
        }
        Op::Concat { dim } | Op::Update { dim, .. } | Op::Cumsum { dim } => {
            let kept: Vec<_> = (0..dims).filter(|other| other != dim).collect();
            sharing(&kept, &shapes, dims)
        }
        Op::Reduce { op, dims: reduced } => reduce(*op, reduced, dims),
        Op::Contract(labels) => contract(labels),
        Op::Selection => Rule { operands: vec![vec![None]; 2], ..Rule::elementwise(0, 1) },
        Op::Grouped(grouping) => grouped(*grouping),
        Op::Take { dim } => take(*dim, shapes[1].len(), dims),
        Op::ScatterAdd { dim } => scatter_add(*dim, dims),
        Op::Attention(_) => sharing(&Vec::from_iter(0..dims - 2), &shapes, dims),
        Op::Ring(ring) => Rule {
            pins: vec![Pin { axis: ring.axis, factor: Some(dims - 3) }],
            reserved: Some(dims - 3),
            ..sharing(&Vec::from_iter(0..dims - 2), &shapes, dims)
        },
        Op::Place { .. } => Rule { pins: pins(request, node)?, ..Rule::elementwise(1, dims) },
    };
    let streams = matches!(node.op, Op::Contract(_) | Op::Grouped(_) | Op::Attention(_) | Op::Ring(_));
    let rule = Rule { linear: linearity(node), work: work_of(&request.graph, node), streams, ..rule };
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

/// The rule in which all operands and the result share the dimensions `kept`, and keep the others whole.
fn sharing(kept: &[usize], shapes: &[&[Expr]], dims: usize) -> Rule {
    let factors = |dims: usize| (0..dims).map(|dim| kept.iter().position(|&other| other == dim)).collect();
    let operands = shapes.iter().map(|shape| factors(shape.len())).collect();
    Rule { factors: vec![Factor::Free; kept.len()], operands, result: factors(dims), ..Rule::default() }
}

fn arrange(sources: &[Option<usize>], input_dims: usize) -> Rule {
    let input = (0..input_dims).map(|dim| sources.iter().position(|&source| source == Some(dim)));
    Rule { operands: vec![input.collect()], ..Rule::elementwise(0, sources.len()) }
}

/// The rule of an op whose position `i` along `dim` is its input's `origin + i * step`.
fn window(input: &[Expr], node: &Node, dim: usize, origin: Expr, step: usize) -> Rule {
    let shared = |factor: usize| Shared {
        factor,
        spans: [input, &node.shape].map(|s| Span::plain(s[factor].clone())),
    };
    let mut shared: Vec<_> = (0..input.len()).map(shared).collect();
    shared[dim].spans[1] = Span { extent: node.shape[dim].clone(), unit: step.into(), origin };
    Rule { shared, ..Rule::elementwise(1, input.len()) }
}

fn reshape(from: &[Expr], to: &[Expr]) -> Rule {
    let mut rule =
        Rule { operands: vec![vec![None; from.len()]], result: vec![None; to.len()], ..Rule::default() };
    for (factor, run) in runs(from, to).into_iter().enumerate() {
        rule.factors.push(Factor::Free);
        rule.operands[0][run[0].start] = Some(factor);
        rule.result[run[1].start] = Some(factor);
        let span = |dims: &[Expr]| Span { unit: dims[1..].iter().product(), ..Span::plain(dims[0].clone()) };
        rule.shared.push(Shared { factor, spans: [span(&from[run[0].clone()]), span(&to[run[1].clone()])] });
    }
    rule
}

fn reduce(op: ReduceOp, reduced: &[usize], dims: usize) -> Rule {
    let mut rule = Rule::elementwise(1, dims);
    for &dim in reduced {
        rule.operands[0].insert(dim, Some(rule.factors.len()));
        rule.factors.push(Factor::Reduced(reductions(op)[0]));
    }
    rule
}

fn contract(labels: &Contraction) -> Rule {
    let summed = labels.lhs.iter().filter(|label| !labels.out.contains(label));
    let order: Vec<_> = labels.out.iter().chain(summed).collect();
    let factors =
        |dims: &[usize]| dims.iter().map(|label| order.iter().position(|&other| other == label)).collect();
    let mut rule = Rule::elementwise(0, labels.out.len());
    rule.factors.resize(order.len(), Factor::Reduced(Reduction::Sum));
    rule.operands = vec![factors(&labels.lhs), factors(&labels.rhs)];
    rule
}

/// The rows stay whole. A rank gives zeros for those of the groups that it lacks, so splitting these leaves a sum pending.
fn grouped(grouping: Grouping) -> Rule {
    let (groups, depth, columns, sum) = (Some(0), Some(1), Some(2), Factor::Reduced(Reduction::Sum));
    let (factors, second, result) = match grouping {
        Grouping::OfRows => (vec![sum, sum, Factor::Free], vec![groups, depth, columns], vec![None, columns]),
        Grouping::OfSums => (vec![Factor::Free; 3], vec![None, columns], vec![groups, depth, columns]),
    };
    Rule {
        factors,
        operands: vec![vec![None, depth], second, vec![groups], vec![groups]],
        result,
        ..Rule::default()
    }
}

/// A rank reads zeros for the rows that it lacks, so splitting the rows leaves a sum pending.
fn take(dim: usize, index_dims: usize, dims: usize) -> Rule {
    let mut rule = Rule::elementwise(1, dims);
    let index = rule.operands[0].splice(dim..dim + index_dims, [Some(dims)]).collect();
    rule.operands.push(index);
    rule.factors.push(Factor::Reduced(Reduction::Sum));
    rule
}

/// A rank skips the slices for rows that it lacks, so the target may be split along `dim` too.
fn scatter_add(dim: usize, dims: usize) -> Rule {
    let mut rule = Rule::elementwise(3, dims);
    rule.factors.push(Factor::Reduced(Reduction::Sum));
    rule.operands[1] = vec![Some(dims)];
    rule.operands[2][dim] = Some(dims);
    Rule { accumulator: Some(0), ..rule }
}

fn linearity(node: &Node) -> Vec<Linear> {
    let linear = |operands: &[usize], over| Linear { operands: operands.to_vec(), over };
    let jointly = |over| vec![Linear { operands: (0..node.inputs.len()).collect(), over }];
    match node.op {
        Op::Arrange(_) | Op::Reshape | Op::Slice { .. } | Op::Place { .. } => jointly(ANY),
        Op::Pad { .. } | Op::Concat { .. } | Op::Update { .. } => jointly(ANY),
        Op::Map(MapOp::Select) => vec![linear(&[1, 2], ANY)],
        // Bools are summed as bytes, which is right only while at most one rank has `true`.
        Op::Map(_) if node.dtype == DType::Bool => Vec::new(),
        Op::Map(MapOp::Neg | MapOp::Add | MapOp::Sub) | Op::Cumsum { .. } => jointly(SUM),
        Op::Map(MapOp::Max) => jointly(MAX),
        Op::Map(MapOp::Min) => jointly(MIN),
        Op::Map(MapOp::Mul) | Op::Contract(_) | Op::Grouped(_) => vec![linear(&[0], SUM), linear(&[1], SUM)],
        Op::Map(MapOp::Div) if node.dtype.is_float() => vec![linear(&[0], SUM)],
        Op::Reduce { op, .. } => jointly(reductions(op)),
        Op::Take { .. } => vec![linear(&[0], SUM)],
        Op::ScatterAdd { .. } => vec![linear(&[0, 2], SUM)],
        Op::Map(_) | Op::Attention(_) | Op::Input(_) | Op::Const(_) | Op::Size(_) | Op::Iota => Vec::new(),
        Op::Ring(_) | Op::Hop { .. } => Vec::new(),
        Op::Like | Op::Relabel { .. } | Op::Custom(_) | Op::Host(_) | Op::SetSize(_) | Op::Selection => {
            Vec::new()
        }
    }
}

fn reductions(op: ReduceOp) -> &'static [Reduction] {
    match op {
        ReduceOp::Sum => SUM,
        ReduceOp::Max => MAX,
        ReduceOp::Min => MIN,
    }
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
