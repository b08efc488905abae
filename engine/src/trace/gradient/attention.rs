//! The gradient of attention. Its ops compute the weights again from each query's log-sum, and never store them.

use crate::{
    error::{Error, Result},
    ir::graph::op::{Attention, AttentionPart, Op},
    trace::{build::node, handle::Tensor, tensor::reduce::Keep},
};

/// The gradients of the queries, the keys and the values, whose leading dimensions are equal.
pub(super) fn pull_back(
    options: Attention,
    inputs: &[Tensor],
    out: Tensor,
    g: Tensor,
) -> Result<[Tensor; 3]> {
    let (&[q, k, v], first) = split(inputs)?;
    let (dtype, last) = (q.element()?, q.extents()?.len() - 1);
    let part = |part, given: &[Tensor], shape, dtype| {
        node(Op::Attention(Attention { part, ..options }), &[&[q, k, v], given, first].concat(), shape, dtype)
    };
    let log_sums = part(AttentionPart::LogSums, &[], q.extents_with(last, [1.into()])?, dtype.widened())?;
    let given = [g, log_sums, (g.cast(dtype.widened()) * out.cast(dtype.widened())).sum(Keep(-1))];
    let of = |name, x: Tensor| part(name, &given, x.extents()?, dtype);
    Ok([of(AttentionPart::OfQueries, q)?, of(AttentionPart::OfKeys, k)?, of(AttentionPart::OfValues, v)?])
}

/// A part of the backward pass in other primitives, through which it is differentiated again.
pub(super) fn in_primitives(options: Attention, inputs: &[Tensor]) -> Result<Tensor> {
    let (&[q, k, v], rest) = split(inputs)?;
    let (dtype, scale) = (q.element()?, options.scale.to_f64());
    let wide = |x: Tensor| x.cast(dtype.widened());
    let key = Tensor::arange(k.dim(-2));
    let last = Tensor::arange(q.dim(-2)).unsqueeze(-1) + k.dim(-2) - q.dim(-2);
    let first =
        inputs.get(options.part.float_inputs()).map(|first| key.ge(first.unsqueeze(-1).unsqueeze(-1)));
    let is_seen = options.causal.then(|| key.le(last)).into_iter().chain(first).reduce(|a, b| a & b);
    let unless_hidden = |x: Tensor, hidden: f64| is_seen.map_or(x, |is_seen| is_seen.select(x, hidden));
    let scores = unless_hidden(wide(q).matmul(wide(k).transpose(-1, -2)) * scale, Attention::UNSEEN);
    if options.part == AttentionPart::LogSums {
        let top = scores.stop_gradient().max(Keep(-1));
        return Ok(top + (scores - top).exp().sum(Keep(-1)).log());
    }
    let (&[g, log_sums, dots], _) = split(rest)?;
    let weights = unless_hidden((scores - log_sums).exp(), 0.0);
    let of_scores = (weights * (wide(g.matmul(v.transpose(-1, -2))) - dots) * scale).cast(dtype);
    Ok(match options.part {
        AttentionPart::OfQueries => of_scores.matmul(k),
        AttentionPart::OfKeys => of_scores.transpose(-1, -2).matmul(q),
        _ => weights.cast(dtype).transpose(-1, -2).matmul(g),
    })
}

fn split(inputs: &[Tensor]) -> Result<(&[Tensor; 3], &[Tensor])> {
    inputs.split_first_chunk().ok_or_else(|| Error::internal("attention lacks an input"))
}
