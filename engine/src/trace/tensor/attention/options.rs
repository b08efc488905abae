//! How an attention weighs and hides keys.

use std::rc::Rc;

use crate::{
    error::Result,
    trace::{
        handle::{Handle, Tensor},
        record::with,
        tracer::ScoreEdit,
    },
};

/// How [`Tensor::attention`] weighs and hides keys. By default every query sees every key.
///
/// A query sees a key only if all masks let it. The queries are the last of the sequence, as with a cache: query `i`
/// has the position `i + keys - queries`. Options that hold a tensor or a function are made in the traced function.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    pub(super) causal: bool,
    pub(super) scale: Option<f64>,
    pub(super) first_key: Option<Tensor>,
    pub(super) end_key: Option<Tensor>,
    pub(super) documents: Option<Tensor>,
    pub(super) window: Option<usize>,
    pub(super) soft_cap: Option<f64>,
    pub(super) sinks: Option<Tensor>,
    /// The latest of the user's functions, in the trace's list.
    last_edit: Option<Handle>,
}

impl AttentionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Hides the keys after the query's own position.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// The factor on the scores, instead of one over the square root of the queries' width.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Hides the keys before these positions, such as a batch's padding on the left. The dimensions of the
    /// integer tensor `first` are the queries' first ones: usually just `[batch]`.
    pub fn first_key(self, first: Tensor) -> Self {
        Self { first_key: Some(first), ..self }
    }

    /// Hides the keys from these positions on, such as a batch's padding on the right. `end` lies as the tensor of
    /// [`first_key`](Self::first_key) does.
    pub fn end_key(self, end: Tensor) -> Self {
        Self { end_key: Some(end), ..self }
    }

    /// Hides the keys that are `size` or more positions from the query. With [`causal`](Self::causal), a query sees
    /// `size` keys, its own among them.
    pub fn window(self, size: usize) -> Self {
        Self { window: Some(size), ..self }
    }

    /// Hides the keys of other documents than the query's. `ids` has the queries' first dimensions, and then an
    /// integer for each key: usually `[batch, keys]`.
    pub fn documents(self, ids: Tensor) -> Self {
        Self { documents: Some(ids), ..self }
    }

    /// Hides the keys for which `is_seen` is false. It gets the positions of the queries as `[queries, 1]` and those of the
    /// keys as `[1, keys]`, and gives bools that broadcast to the scores `[.., queries, keys]`.
    pub fn mask(self, is_seen: impl Fn(Tensor, Tensor) -> Tensor + 'static) -> Self {
        self.edited(ScoreEdit::Mask(Rc::new(is_seen)))
    }

    /// Replaces the scaled scores by what `change` makes of them, elementwise. It gets them as `[.., queries, keys]` in at
    /// least `f32`, and then the positions as a [`mask`](Self::mask) does. Several functions apply in their order.
    pub fn score(self, change: impl Fn(Tensor, Tensor, Tensor) -> Tensor + 'static) -> Self {
        self.edited(ScoreEdit::Change(Rc::new(change)))
    }

    /// Adds `bias`, which broadcasts to the scores `[.., queries, keys]`.
    pub fn bias(self, bias: Tensor) -> Self {
        self.score(move |scores, _, _| scores + bias)
    }

    /// Turns each scaled score `s` into `cap * tanh(s / cap)`, before any bias or other function.
    pub fn soft_cap(self, cap: f64) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// Gives each query a further score, which takes its share of the softmax and has no value. `scores` broadcasts to the
    /// queries' leading dimensions: usually it is `[heads]`.
    pub fn sinks(self, scores: Tensor) -> Self {
        Self { sinks: Some(scores), ..self }
    }

    fn edited(self, edit: ScoreEdit) -> Self {
        let added = with(|tracer| {
            tracer.score_edits.push((self.last_edit, edit));
            Ok(tracer.handle(tracer.score_edits.len() - 1))
        });
        Self { last_edit: Some(added.unwrap_or(Handle::FAILED)), ..self }
    }

    /// The user's functions, in their order.
    pub(super) fn edits(self) -> Result<Vec<ScoreEdit>> {
        let (mut edits, mut next) = (Vec::new(), self.last_edit);
        while let Some(handle) = next {
            let (earlier, edit) = with(|tracer| {
                Ok(tracer.score_edits[tracer.index(handle, "mask or score function")?].clone())
            })?;
            edits.insert(0, edit);
            next = earlier;
        }
        Ok(edits)
    }
}
