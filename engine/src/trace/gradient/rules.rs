//! The gradient of each primitive op.

use std::{f64::consts::FRAC_2_SQRT_PI, rc::Rc};

use shardstep_sharding::Expr;

use super::{attention, local};
use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::graph::{
        op::{Contraction, Grouping, Op, ReduceOp},
        scalar::MapOp,
    },
    trace::{
        build::node,
        handle::Tensor,
        marks::Decomposition,
        tensor::{groups::grouped, matmul::contraction},
    },
};

/// The gradient of each of the `inputs` that is `wanted`, from the `gradients` of those of the op's `results` that
/// have one.
pub(super) fn pull_back(
    op: &Op,
    inputs: &[Tensor],
    results: &[Tensor],
    gradients: &[Option<Tensor>],
    wanted: impl Fn(usize) -> bool,
) -> Result<Vec<Option<Tensor>>> {
    match (op, results, gradients) {
        (Op::Attention(options), ..) => {
            Ok(attention::pull_back(options, inputs, results, gradients)?.into_iter().map(Some).collect())
        }
        (_, &[result], &[Some(gradient)]) => (0..inputs.len())
            .map(|at| wanted(at).then(|| of_input(op, inputs, at, result, gradient)).transpose())
            .collect(),
        _ => Err(Error::internal(format!("{op:?} has no gradient for several results"))),
    }
}

/// For a primitive that has no rule of its own, the same in others.
pub(super) fn decomposition(op: &Op) -> Option<Decomposition> {
    match op.clone() {
        Op::Attention(options) if options.is_backward => {
            Some(Rc::new(move |inputs| attention::backward_in_primitives(&options, inputs)))
        }
        _ => None,
    }
}

fn of_input(op: &Op, inputs: &[Tensor], at: usize, y: Tensor, g: Tensor) -> Result<Tensor> {
    let (x, shape) = (inputs[at], inputs[at].extents()?);
    // Position `i` of `dim` is the gradient's `start + i`.
    let part_from = |dim: usize, start: Expr| g.derive(Op::Slice { dim, start, step: 1 }, shape.clone());
    Ok(match op.clone() {
        Op::Map(op) => of_element(op, inputs, at, y, g)?,
        Op::Arrange(sources) => {
            let repeated: Vec<_> =
                (0..sources.len()).filter(|&d| sources[d].is_none()).map(|d| d as isize).collect();
            let kept: Vec<_> = sources.iter().flatten().collect();
            let back = (0..shape.len()).map(|dim| kept.iter().position(|&&source| source == dim));
            g.sum(repeated).arrange(back.collect(), shape)?
        }
        Op::Reshape => g.regroup(shape)?,
        Op::Slice { dim, start, step: 1 } => g.derive(Op::Pad { dim, before: start }, shape)?,
        Op::Slice { dim, start, step } => {
            // Zeros follow each element, as far as the next.
            let (count, step) = (y.extents()?.swap_remove(dim), step.min(shape[dim].bound().max(1)));
            let spread = g.unsqueeze(dim as isize + 1).pad(dim as isize + 1, 0, step - 1);
            spread
                .regroup(y.extents_with(dim, [count * step])?)?
                .derive(Op::Pad { dim, before: start }, shape)?
        }
        Op::Pad { dim, before } => g.derive(Op::Pad { dim, before: Expr::default() - before }, shape)?,
        Op::Concat { dim } => part_from(
            dim,
            inputs[..at].iter().map(|part| Ok(part.extents()?.swap_remove(dim))).sum::<Result<_>>()?,
        )?,
        Op::Update { .. } if at == 0 => node(op.clone(), &[g, zeros(inputs[1])], shape, g.element()?)?,
        Op::Update { dim, start } => part_from(dim, start)?,
        Op::Reduce { op, dims } => {
            let spread = |reduced: Tensor| reduced.with_units(&dims)?.expand(&shape);
            if op == ReduceOp::Sum {
                return spread(g);
            }
            let is_best = x.eq(spread(y)?);
            let ties = is_best.sum(Vec::from_iter(dims.iter().map(|&dim| dim as isize)));
            is_best.select(spread(g / ties.cast(g.element()?))?, 0)
        }
        Op::Contract(Contraction { lhs, rhs, out }) => match at {
            0 => contraction((g, out), (inputs[1], rhs), lhs)?,
            _ => contraction((inputs[0], lhs), (g, out), rhs)?,
        },
        Op::Grouped(grouping, usual) => {
            let (other, [starts, ends]) = (inputs[1 - at], [inputs[2], inputs[3]]);
            match (grouping, at) {
                (Grouping::OfRows, 0) => grouped(grouping, [g, other.transpose(1, 2), starts, ends], usual),
                (Grouping::OfRows, _) => grouped(Grouping::OfSums, [other, g, starts, ends], usual),
                (Grouping::OfSums, 0) => {
                    grouped(Grouping::OfRows, [other, g.transpose(1, 2), starts, ends], usual)
                }
                (Grouping::OfSums, _) => grouped(Grouping::OfRows, [other, g, starts, ends], usual),
            }?
        }
        Op::Flip { dim } => g.flip(dim as isize),
        Op::Windows(slides) => g.folded(&slides, &shape)?,
        Op::Take { dim }
            if inputs[1].extents()?.len() == shape.len() && y.extents()?.len() == shape.len() =>
        {
            zeros(x).added_at(dim, inputs[1], g)?
        }
        Op::Take { dim } => {
            let count: Expr = inputs[1].extents()?.iter().product();
            let rows = g.regroup(x.extents_with(dim, [count.clone()])?)?;
            zeros(x).index_add(dim as isize, inputs[1].regroup(vec![count])?, rows)
        }
        Op::Scatter { dim, adds: false } if at == 0 => g.scatter(dim as isize, inputs[1], zeros(inputs[2])),
        Op::Scatter { dim, adds: false } => {
            let (own, read) = (x.positions(dim)?, |all: Tensor| all.gather(dim as isize, inputs[1]));
            let winners = Tensor::zeros(y.shape(), DType::I64).scatter(dim as isize, inputs[1], own);
            read(winners).eq(own).select(read(g), 0)
        }
        Op::Scatter { .. } if at == 0 => g,
        Op::Scatter { dim, .. } => node(Op::Take { dim }, &[g, inputs[1]], shape, g.element()?)?,
        Op::Cumsum { dim } => g.flip(dim as isize).cumsum(dim as isize).flip(dim as isize),
        Op::Like => g,
        Op::Place { .. } => g.derive(op.clone(), shape)?,
        Op::Relabel { from, to, kind } => local::pull_back((&from, &to, kind), x, y, g)?,
        Op::Host(_) => {
            return Err(Error::new("it has no gradient: follow it with `with_gradient` or `stop_gradient`"));
        }
        Op::Input(_)
        | Op::Loop(_)
        | Op::Const(_)
        | Op::Size(_)
        | Op::SetSize(_)
        | Op::Selection
        | Op::Iota
        | Op::Attention(_)
        | Op::Ring(_)
        | Op::Projection(_)
        | Op::SendRecv { .. }
        | Op::Sort
        | Op::Route { .. }
        | Op::Shifted(_)
        | Op::Foreign(_)
        | Op::Custom(_) => {
            return Err(Error::internal(format!("{op:?} has no gradient for one input")));
        }
    })
}

fn zeros(like: Tensor) -> Tensor {
    Tensor::zeros(like.shape(), like.dtype())
}

fn of_element(op: MapOp, inputs: &[Tensor], at: usize, y: Tensor, g: Tensor) -> Result<Tensor> {
    let (x, other) = (inputs[at], inputs[inputs.len() - 1 - at]);
    Ok(match (op, at) {
        (MapOp::Add, _) | (MapOp::Sub, 0) => g,
        (MapOp::Neg | MapOp::Sub, _) => -g,
        (MapOp::Mul, _) => g * other,
        (MapOp::Div, 0) => g / other,
        (MapOp::Div, _) => -g * (y / x),
        (MapOp::Abs, _) => x.eq(0).select(0, x.lt(0).select(-g, g)),
        (MapOp::Exp, _) => g * y,
        (MapOp::Log, _) => g / x,
        (MapOp::Sqrt, _) => g / (y + y),
        (MapOp::Sin, _) => g * x.cos(),
        (MapOp::Cos, _) => -g * x.sin(),
        (MapOp::Tanh, _) => g * (1.0 - y * y),
        (MapOp::Erf, _) => g * (FRAC_2_SQRT_PI * (-(x * x)).exp()),
        (MapOp::Floor, _) => zeros(x),
        (MapOp::Pow, 0) => other.eq(0).select(0, g * other * x.pow(other - 1)),
        (MapOp::Pow, _) => other.eq(0).select(0, g * y * other.log()),
        (MapOp::Cast, _) => g.cast(x.element()?),
        (MapOp::Max, _) => x.lt(other).select(0, x.eq(other).select(g * 0.5, g)),
        (MapOp::Min, _) => x.gt(other).select(0, x.eq(other).select(g * 0.5, g)),
        (MapOp::Select, 1) => inputs[0].select(g, 0),
        (MapOp::Select, _) => inputs[0].select(0, g),
        _ => return Err(Error::internal(format!("{op:?} has no gradient"))),
    })
}
