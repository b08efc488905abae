//! Scaled dot-product attention.

mod formula;
pub(crate) mod options;
pub(crate) mod primitive;
mod scores;
mod stack;

use std::sync::Arc;

use self::{
    options::AttentionOptions,
    primitive::flash_attention,
    scores::EditedScores,
    stack::{Stack, over_heads},
};
use super::operand::{common_type, float};
use crate::{
    error::Result,
    ir::graph::op::Attention,
    trace::{build::composite, handle::Tensor},
};

impl Tensor {
    /// `softmax(scale * q kᵀ) v`, for these queries `[.., queries, d]`, `keys [.., keys, d]` and
    /// `values [.., keys, dv]`. A query that sees no key gives zeros.
    ///
    /// Leading dimensions broadcast, so queries `[batch, groups, n, queries, d]` can share keys
    /// `[batch, groups, 1, keys, d]`. The queries may also have `n` times as many heads as the keys in the
    /// last leading dimension; then head `h` uses the keys and values of head `h / n`.
    #[track_caller]
    pub fn attention(self, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor {
        composite("attention", &[self, keys, values], || {
            let dtype = common_type(&[self, keys, values])?;
            ensure!(dtype.is_float(), "the operands must be floats");
            let (q, k, v) =
                (Stack::of(self.cast(dtype))?, Stack::of(keys.cast(dtype))?, Stack::of(values.cast(dtype))?);
            ensure!(q.matrix[1] == k.matrix[1], "the queries and the keys must have the same width");
            ensure!(k.matrix[0] == v.matrix[0], "there must be as many values as keys");
            let widths = [&q.matrix[1], &v.matrix[1]];
            ensure!(
                widths.iter().all(|width| width.known().is_some()),
                "the width of a head must be a fixed size"
            );
            let scale = options.scale.unwrap_or((widths[0].bound().max(1) as f64).sqrt().recip());
            let first = options.first_key.map(|first| Stack::of_each_row("first keys", first, 0, &q.leading));
            let mut stacks: Vec<_> = [q, k, v].into_iter().chain(first.transpose()?).collect();
            let edited = EditedScores::of(options, &stacks, scale)?;
            stacks.extend(
                edited.operands.iter().map(|&operand| Stack::of(operand)).collect::<Result<Vec<_>>>()?,
            );
            let attention = Attention {
                causal: options.causal,
                scale: float(scale, dtype.widened())?,
                is_backward: false,
                has_first_key: options.first_key.is_some(),
                function: Arc::new(edited.function.clone()),
            };
            let results = over_heads(&stacks, |inputs| flash_attention(attention, inputs))?;
            let [out, logsumexp] = edited.leading_back(&stacks[2], [results[0], results[1]])?;
            let Some(sinks) = options.sinks else { return Ok(out) };
            let lead = logsumexp - sinks.cast(dtype.widened()).unsqueeze(-1).unsqueeze(-1);
            ensure!(
                lead.extents()? == logsumexp.extents()?,
                "the sinks {sinks:?} do not broadcast to the heads"
            );
            Ok((out * lead.sigmoid()).cast(dtype))
        })
    }
}
