//! The gradient of attention, in primitives. It computes the weights again, and stores them.

use crate::{
    Result,
    graph::{Attention, Keep, Tensor},
};

/// The gradients of the queries, the keys and the values, whose leading dimensions are equal.
pub(super) fn pull_back(
    options: Attention,
    inputs: &[Tensor],
    out: Tensor,
    g: Tensor,
) -> Result<[Tensor; 3]> {
    let (&[q, k, v], first) =
        inputs.split_first_chunk().ok_or_else(|| crate::Error::internal("attention lacks an input"))?;
    let (dtype, scale) = (q.element()?, options.scale.to_f64());
    let wide = |x: Tensor| x.cast(dtype.widened());
    let scores = wide(q).matmul(wide(k).transpose(-1, -2)) * scale;

    let key = Tensor::arange(k.dim(-2));
    let last = Tensor::arange(q.dim(-2)).unsqueeze(-1) + k.dim(-2) - q.dim(-2);
    let limits = options.causal.then(|| key.le(last)).into_iter();
    let is_seen = limits
        .chain(first.iter().map(|first| key.ge(first.unsqueeze(-1).unsqueeze(-1))))
        .reduce(|a, b| a & b);
    let unless_hidden = |x: Tensor, hidden: f64| is_seen.map_or(x, |is_seen| is_seen.select(x, hidden));
    // This also clears the rows of queries that see no key.
    let weights = unless_hidden(unless_hidden(scores, f64::NEG_INFINITY).softmax(-1), 0.0);

    let of_weights = wide(g.matmul(v.transpose(-1, -2)));
    let of_scores = (weights * (of_weights - (wide(g) * wide(out)).sum(Keep(-1))) * scale).cast(dtype);
    Ok([
        of_scores.matmul(k),
        of_scores.transpose(-1, -2).matmul(q),
        weights.cast(dtype).transpose(-1, -2).matmul(g),
    ])
}
