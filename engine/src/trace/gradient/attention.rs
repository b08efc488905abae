//! The gradient of flash attention. Its backward op computes the weights again from each query's logsumexp.

use crate::{
    error::{Error, Result},
    ir::graph::{
        op::{Attention, Op},
        score::{Formula, Term},
    },
    trace::{
        build::node,
        handle::Tensor,
        tensor::{attention::primitive::flash_attention, reduce::Keep},
    },
};

/// dQ, dK and dV, from the `gradients` of the output and of the logsumexp. Only a gradient of a gradient has
/// the second.
pub(super) fn pull_back(
    options: &Attention,
    inputs: &[Tensor],
    results: &[Tensor],
    gradients: &[Option<Tensor>],
) -> Result<Vec<Tensor>> {
    let (&[out, logsumexp], &[d_out, d_logsumexp]) = (results, gradients) else {
        return Err(Error::internal("attention lacks a result"));
    };
    let ((qkv, further), wide) = (split(inputs)?, logsumexp.element()?);
    let d_out = d_out.unwrap_or_else(|| out.zeros_like());
    let dots = (d_out.cast(wide) * out.cast(wide)).sum(Keep(-1));
    // The gradient of the scores is `P * (dP - dots)`, and the logsumexp adds `P` times its own gradient to that.
    let dots = d_logsumexp.map_or(dots, |gradient| dots - gradient);
    let inputs = [&qkv[..], &[d_out, logsumexp, dots], further].concat();
    let gradients = flash_attention(Attention { is_backward: true, ..options.clone() }, &inputs)?;
    // The operands of a score function get their gradients through the marks on the results.
    Ok(gradients.into_iter().chain(further.iter().map(|operand| operand.zeros_like())).collect())
}

/// The backward op in other primitives, through which it is differentiated again.
pub(super) fn backward_in_primitives(options: &Attention, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (&[q, k, v], rest) = split(inputs)?;
    let (dtype, scale) = (q.element()?, options.scale.to_f64());
    let wide = |x: Tensor| x.cast(dtype.widened());
    let key = Tensor::arange(k.dim(-2));
    let last = Tensor::arange(q.dim(-2)).unsqueeze(-1) + k.dim(-2) - q.dim(-2);
    let first = options.first_key().map(|at| key.ge(inputs[at].unsqueeze(-1).unsqueeze(-1)));
    let scores = wide(q).matmul(wide(k).transpose(-1, -2)) * scale;
    let apply = |formula: &Formula| evaluate(formula, scores, &inputs[options.first_operand()..]);
    let mask = options.function.mask.as_ref().map(apply).transpose()?;
    let is_seen =
        options.causal.then(|| key.le(last)).into_iter().chain(first).chain(mask).reduce(|a, b| a & b);
    let (scores, slopes) = match &options.function.change {
        Some([changed, slopes]) => (apply(changed)?, Some(apply(slopes)?)),
        None => (scores, None),
    };
    let unless_hidden = |x: Tensor, hidden: f64| is_seen.map_or(x, |is_seen| is_seen.select(x, hidden));
    let scores = unless_hidden(scores, Attention::UNSEEN);
    let (&[d_out, logsumexp, dots], _) = split(rest)?;
    let p = unless_hidden((scores - logsumexp).exp(), 0.0);
    let dp = wide(d_out.matmul(v.transpose(-1, -2)));
    let d_scores = slopes.into_iter().fold(p * (dp - dots) * scale, |d, slopes| d * slopes).cast(dtype);
    let (dq, dk) = (d_scores.matmul(k), d_scores.transpose(-1, -2).matmul(q));
    Ok(vec![dq, dk, p.cast(dtype).transpose(-1, -2).matmul(d_out)])
}

/// `formula` as ops in the shape of the `scores`.
fn evaluate(formula: &Formula, scores: Tensor, operands: &[Tensor]) -> Result<Tensor> {
    let (shape, mut values) = (scores.extents()?, Vec::<Tensor>::new());
    for (term, dtype) in formula {
        values.push(match term {
            Term::Score => scores,
            Term::Operand(at) => operands[*at].expand(&shape)?,
            Term::Const(scalar) => node(Op::Const(*scalar), &[], shape.clone(), *dtype)?,
            Term::Map(op, of) => {
                node(Op::Map(*op), &Vec::from_iter(of.iter().map(|&at| values[at])), shape.clone(), *dtype)?
            }
        });
    }
    values.pop().ok_or_else(|| Error::internal("a formula is empty"))
}

fn split(inputs: &[Tensor]) -> Result<(&[Tensor; 3], &[Tensor])> {
    inputs.split_first_chunk().ok_or_else(|| Error::internal("attention lacks an input"))
}
