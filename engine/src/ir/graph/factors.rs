//! The factor rule of each op: which dimensions of its operands and its result go together.

use shardstep_sharding::{Excerpt, Expr, Factor, Pin, Reduction, Rule, Shared, Span};

use super::{
    Graph, Node,
    op::{Attention, Contraction, Grouping, Op, ReduceOp, Slide},
    reshape::runs,
};
use crate::error::{Error, Result};

/// The rule of a projection is that of its producer, as if that had just the one result.
pub(crate) fn of(graph: &Graph, node: &Node) -> Result<Rule> {
    let (shapes, dims) = (operand_shapes(graph, node), node.shape.len());
    Ok(match &node.op {
        Op::Input(_)
        | Op::Const(_)
        | Op::Size(_)
        | Op::SetSize(_)
        | Op::Iota
        | Op::Map(_)
        | Op::Like
        | Op::Place { .. }
        | Op::Relabel { .. }
        | Op::SendRecv { .. }
        | Op::Loop(_)
        | Op::Host(_) => Rule::elementwise(shapes.len(), dims),
        Op::Arrange(sources) => arrange(sources, shapes[0].len()),
        Op::Reshape => reshape(shapes[0], &node.shape),
        Op::Slice { dim, start, step } => window(shapes[0], node, *dim, start.clone(), *step),
        Op::Pad { dim, before } => window(shapes[0], node, *dim, Expr::default() - before, 1),
        Op::Shifted(excerpts) => shifted(shapes[0], &node.shape, excerpts),
        Op::Windows(slides) => windows(shapes[0], node, slides),
        Op::Custom(custom) => custom.definition.rule(&shapes)?,
        Op::Foreign(_) => return Err(Error::internal("a kernel stands outside its op")),
        Op::Sort => Rule { sorted: Some(dims - 2), ..sharing(&Vec::from_iter(0..dims - 1), &shapes, dims) },
        Op::Concat { dim } | Op::Update { dim, .. } | Op::Cumsum { dim } | Op::Flip { dim } => {
            let kept: Vec<_> = (0..dims).filter(|other| other != dim).collect();
            sharing(&kept, &shapes, dims)
        }
        Op::Reduce { op, dims: reduced } => reduce(*op, reduced, dims),
        Op::Contract(labels) => contract(labels),
        Op::Selection => Rule { operands: vec![vec![None]; 2], ..Rule::elementwise(0, 1) },
        Op::Route { .. } => sharing(&[], &shapes, dims),
        Op::Grouped(grouping, _) => grouped(*grouping),
        Op::Take { dim } => take(*dim, [shapes[0].len(), shapes[1].len(), dims]),
        &Op::Scatter { dim, adds } => scatter(dim, adds, shapes[1].len(), dims),
        Op::Attention(options) => attention(options, &shapes),
        Op::Ring(ring) => {
            let stripes = Some(shapes[0].len() - 3);
            let pins = vec![Pin { axis: ring.axis, factor: stripes }];
            Rule { pins, reserved: stripes, ..attention(&ring.attention, &shapes) }
        }
        Op::Projection(result) => {
            let mut rule = of(graph, &graph.nodes[node.inputs[0]])?;
            rule.result = std::mem::take(&mut rule.results).swap_remove(*result);
            rule
        }
    })
}

pub(crate) fn operand_shapes<'a>(graph: &'a Graph, node: &Node) -> Vec<&'a [Expr]> {
    node.operands().iter().map(|&input| &graph.nodes[input].shape[..]).collect()
}

/// The rule in which all operands and the result share the dimensions `kept`, and keep the others whole.
fn sharing(kept: &[usize], shapes: &[&[Expr]], dims: usize) -> Rule {
    let factors = |dims: usize| (0..dims).map(|dim| kept.iter().position(|&other| other == dim)).collect();
    let operands = shapes.iter().map(|shape| factors(shape.len())).collect();
    Rule { factors: vec![Factor::Free; kept.len()], operands, result: factors(dims), ..Rule::default() }
}

/// Only the leading dimensions may be split, which all operands and results share.
fn attention(options: &Attention, shapes: &[&[Expr]]) -> Rule {
    let dims = shapes[0].len();
    let mut rule = sharing(&Vec::from_iter(0..dims - 2), shapes, dims);
    rule.results = vec![std::mem::take(&mut rule.result); if options.is_backward { 3 } else { 2 }];
    rule
}

fn arrange(sources: &[Option<usize>], input_dims: usize) -> Rule {
    let input = (0..input_dims).map(|dim| sources.iter().position(|&source| source == Some(dim)));
    Rule { operands: vec![input.collect()], ..Rule::elementwise(0, sources.len()) }
}

/// The rule of an op whose position `i` along `dim` is its input's `origin + i * step`.
fn window(input: &[Expr], node: &Node, dim: usize, origin: Expr, step: usize) -> Rule {
    let mut rule = in_place(input);
    rule.shared[dim].spans[1] = Span { unit: step.into(), origin, ..Span::plain(node.shape[dim].clone()) };
    rule
}

fn shifted(input: &[Expr], result: &[Expr], excerpts: &[Excerpt]) -> Rule {
    let mut rule = Rule { excerpts: excerpts.into(), ..in_place(input) };
    rule.shared
        .iter_mut()
        .zip(result)
        .for_each(|(shared, extent)| shared.spans[1] = Span::plain(extent.clone()));
    rule
}

/// A rank needs the positions that its own windows cover, and so gets their halo from its neighbours.
fn windows(input: &[Expr], node: &Node, slides: &[Slide]) -> Rule {
    let (mut rule, channels) = (in_place(input), input.len() - 1);
    for (dim, slide) in (1..).zip(slides) {
        let (extent, unit, origin) = (node.shape[dim].clone(), slide.stride.into(), (-slide.before).into());
        rule.shared[dim].spans[1] = Span { extent, unit, origin, halo: slide.halo() };
        rule.result.insert(channels, None);
    }
    rule
}

/// The rule of an op that leaves each element where it is.
fn in_place(shape: &[Expr]) -> Rule {
    let shared = |factor: usize| Shared { factor, spans: [0; 2].map(|_| Span::plain(shape[factor].clone())) };
    Rule { shared: (0..shape.len()).map(shared).collect(), ..Rule::elementwise(1, shape.len()) }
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
        rule.factors.push(Factor::Reduced(op.reduction()));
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
fn take(dim: usize, [table_dims, index_dims, dims]: [usize; 3]) -> Rule {
    let mut rule = Rule::elementwise(1, dims);
    let taken = rule.operands[0].splice(dim..dim + dims + 1 - table_dims, [Some(dims)]).collect();
    rule.operands.push(if index_dims == dims { rule.result.clone() } else { taken });
    rule.factors.push(Factor::Reduced(Reduction::Sum));
    rule
}

/// A rank skips the slices for rows that it lacks, so the target may be split along `dim` too. Only sums can be shared out by slice.
fn scatter(dim: usize, adds: bool, index_dims: usize, dims: usize) -> Rule {
    let (mut rule, slices) = (Rule::elementwise(3, dims), adds.then_some(dims));
    rule.factors.extend(slices.map(|_| Factor::Reduced(Reduction::Sum)));
    rule.operands[2][dim] = slices;
    rule.operands[1] = if index_dims == dims { rule.operands[2].clone() } else { vec![slices] };
    Rule { accumulator: adds.then_some(0), ..rule }
}
