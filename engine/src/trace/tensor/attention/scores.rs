//! Traces the masks and the score functions of an attention.

use std::rc::Rc;

use shardstep_sharding::Expr;

use super::{
    formula::Formulas,
    options::AttentionOptions,
    stack::{Stack, dots},
};
use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::graph::score::ScoreFunction,
    trace::{
        build::show_shape,
        gradient::backpropagate,
        handle::Tensor,
        record::{scope, with},
        tensor::{operand::common_shape, reduce::Keep},
        tracer::ScoreEdit,
    },
};

/// What the options make of the scores. None of these tensors is stored, unless `changed` gets a gradient.
pub(super) struct EditedScores {
    pub function: ScoreFunction,
    pub operands: Vec<Tensor>,
    /// The scores after the user's functions, and minus infinity where they are hidden. It leads a gradient to the
    /// tensors that those hold, but not to the queries and the keys.
    changed: Option<Tensor>,
}

impl EditedScores {
    /// For the queries, the keys and the values, and perhaps the first keys.
    pub fn of(options: AttentionOptions, stacks: &[Stack], scale: f64) -> Result<Self> {
        let edits = options.edits()?;
        let has_masks = options.window.is_some() || options.end_key.is_some() || options.documents.is_some();
        if edits.is_empty() && !has_masks && options.soft_cap.is_none() {
            return Ok(EditedScores {
                function: ScoreFunction::default(),
                operands: Vec::new(),
                changed: None,
            });
        }
        let scores = (dots(stacks)? * scale).stop_gradient();
        let (shape, queries, keys) = (scores.extents()?, scores.dim(-2), scores.dim(-1));
        let (query, key) =
            ((Tensor::arange(queries) + keys - queries).unsqueeze(1), Tensor::arange(keys).unsqueeze(0));
        let (mut masks, mut changed) = (built_in_masks(options, &stacks[0], query, key)?, None);
        if let Some(cap) = options.soft_cap {
            ensure!(cap > 0.0 && cap.is_finite(), "the soft cap must be above 0, and not {cap}");
            changed = Some((scores * cap.recip()).tanh() * cap);
        }
        for edit in edits {
            match edit {
                ScoreEdit::Mask(is_seen) => masks.push(is_seen(query, key)),
                ScoreEdit::Change(change) => {
                    let new = change(changed.unwrap_or(scores), query, key).cast(scores.dtype());
                    changed = Some(spread("score function", new, &shape)?);
                }
            }
        }
        for mask in &masks {
            ensure!(mask.element()? == DType::Bool, "a mask must give bools, and not {mask:?}");
        }
        let mask = masks
            .iter()
            .copied()
            .reduce(|a, b| a & b)
            .map(|mask| spread("mask", mask, &shape))
            .transpose()?;
        let (mut formulas, mut function) = (Formulas::new(&shape), ScoreFunction::default());
        function.mask = mask.map(|mask| formulas.read(mask, None)).transpose()?;
        if let Some(changed) = changed {
            let formula = formulas.read(changed, Some(scores))?;
            function.change = Some([formula, formulas.read(slope(changed, scores)?, Some(scores))?]);
        }
        masks.extend(options.causal.then(|| key.le(query)));
        masks.extend(stacks.get(3).map(|first| key.ge(first.tensor.unsqueeze(-1).unsqueeze(-1))));
        let hide =
            |changed| masks.iter().fold(changed, |changed, mask| mask.select(changed, f64::NEG_INFINITY));
        Ok(EditedScores { function, operands: formulas.operands()?, changed: changed.map(hide) })
    }

    /// The results of the attention, whose gradients now also reach the tensors that the score functions hold.
    pub fn leading_back(&self, values: &Stack, [out, logsumexp]: [Tensor; 2]) -> Result<[Tensor; 2]> {
        let Some(changed) = self.changed else { return Ok([out, logsumexp]) };
        let marked = |result: Tensor, of_weights: Rc<dyn Fn(Tensor) -> Result<Tensor>>| {
            let pullback = move |gradient: Tensor, wanted: &[bool]| {
                let of_scores = || only_once((changed - logsumexp).exp() * of_weights(gradient)?, changed);
                Ok(vec![Some(gradient), wanted[1].then(of_scores).transpose()?])
            };
            with(|tracer| tracer.mark(&[result, result, changed], Some(Rc::new(pullback))))
        };
        let (values, wide) = (values.clone(), changed.element()?);
        let through_values = move |gradient: Tensor| {
            let mean = (gradient.cast(wide) * out.cast(wide)).sum(Keep(-1));
            Ok(dots(&[Stack::of(gradient)?, values.clone()])? - mean)
        };
        Ok([marked(out, Rc::new(through_values))?, marked(logsumexp, Rc::new(Ok))?])
    }
}

fn built_in_masks(
    options: AttentionOptions,
    queries: &Stack,
    query: Tensor,
    key: Tensor,
) -> Result<Vec<Tensor>> {
    let mut masks = Vec::new();
    if let Some(size) = options.window {
        ensure!(size > 0, "a window must hold at least one key");
        let size = size.min(1 << 60);
        masks.push(key.gt(query - size));
        masks.extend((!options.causal).then(|| key.lt(query + size)));
    }
    if let Some(end) = options.end_key {
        masks.push(
            key.lt(Stack::of_each_row("ends of the keys", end, 0, &queries.leading)?
                .tensor
                .unsqueeze(-1)
                .unsqueeze(-1)),
        );
    }
    if let Some(ids) = options.documents {
        let ids = Stack::of_each_row("documents", ids, 1, &queries.leading)?;
        ensure!(ids.matrix[0] == key.extents()?[1], "the documents must have an id for each key");
        let own = ids.tensor.narrow(-1, key.dim(1) - query.dim(0), query.dim(0));
        masks.push(own.unsqueeze(-1).eq(ids.tensor.unsqueeze(-2)));
    }
    Ok(masks)
}

fn spread(what: &str, tensor: Tensor, shape: &[Expr]) -> Result<Tensor> {
    let fits = common_shape(&tensor.extents()?, shape).is_ok_and(|common| common == shape);
    ensure!(
        fits,
        "the {what} gives {tensor:?}, which does not broadcast to the scores {}",
        show_shape(shape)
    );
    tensor.expand(shape)
}

/// The derivative of each element of `changed` by its score.
fn slope(changed: Tensor, scores: Tensor) -> Result<Tensor> {
    let call = with(|tracer| Ok(tracer.call.clone()))?;
    let slopes = scope("slope", || {
        backpropagate::pull_back(&[(changed, Tensor::ones(changed.shape(), changed.dtype()))], &[scores])
    });
    with(|tracer| Ok(std::mem::replace(&mut tracer.call, call)))?;
    Ok(slopes?[0])
}

/// `gradient`, which fails if it is differentiated again, as it has lost its way to the queries and the keys.
fn only_once(gradient: Tensor, changed: Tensor) -> Result<Tensor> {
    let refuse =
        |_, _: &[bool]| Err(Error::new("the gradient of a tensor in a score function has no gradient"));
    with(|tracer| tracer.mark(&[gradient, gradient, changed], Some(Rc::new(refuse))))
}
