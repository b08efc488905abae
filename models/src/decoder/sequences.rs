//! Where the tokens of a pass lie in their sequences, and so which others they see.

use shardstep::{AttentionOptions, DType, Dim, Keep, Tensor};

use super::{memory::Memory, paged::Paged};
use crate::{config::layer::LayerConfig, nn::DeltaNet};

pub(crate) struct Sequences {
    /// Of each token within its sequence: `[batch or 1, t]`.
    pub positions: Tensor,
    /// How long each token's sequence is, if that is stated.
    pub lengths: Option<Tensor>,
    pub layout: Layout,
}

pub(crate) enum Layout {
    /// Each row is a sequence, perhaps after so many tokens of `padding`, and after `past` tokens in a cache. A layer with a window
    /// keeps those in a ring, if that is smaller than the cache's `capacity`.
    Rows { padding: Option<Tensor>, past: Option<Dim>, capacity: usize },
    /// A new sequence begins wherever the position is 0.
    Documents,
    /// Each row has tokens of many sequences, whose earlier ones lie in a paged cache.
    Paged(Paged),
}

/// Makes what some queries take from the keys and values that they may see, under these options.
pub(super) type Mix<'a> = &'a dyn Fn(Tensor, &[Tensor], AttentionOptions) -> Tensor;

impl Sequences {
    /// As they are stated, or else as far as the pass reaches.
    pub(super) fn lengths(&self) -> Tensor {
        self.lengths.unwrap_or_else(|| self.positions.max(Keep(1)) + 1)
    }

    /// Stores the `new` keys and values `[batch, heads, t, size]` of a layer, and gives what [`Sequences::attend`] needs.
    pub(super) fn remember(&self, layer: &LayerConfig, memory: &mut Memory, new: &[Tensor]) -> Vec<Tensor> {
        if let Layout::Paged(paged) = &self.layout {
            return paged.remember(layer, memory, new);
        }
        let Layout::Rows { past: Some(past), capacity, .. } = self.layout else { return new.to_vec() };
        let (count, ring) = (self.positions.dim(1), layer.window.filter(|&window| window < capacity));
        let remember = |(stored, &new): (&mut Tensor, &Tensor)| match ring {
            None => {
                *stored = stored.update(2, past, new);
                stored.narrow(2, 0, past + count)
            }
            Some(size) if count.known() == Some(1) => {
                *stored = stored.update(2, past % size, new);
                stored.narrow(2, 0, (past + 1).min(size))
            }
            Some(size) => {
                let all = Tensor::cat([stored.take(2, remainder(Tensor::arange(size) + past, size)), new], 2);
                *stored = all.take(2, latest(size, past + count) - (past - size));
                all
            }
        };
        memory.tables().zip(new).map(remember).collect()
    }

    /// What the `queries [batch, t, ..]` of a layer take from the tokens that were `remembered`.
    pub(super) fn attend(
        &self,
        layer: &LayerConfig,
        queries: Tensor,
        remembered: &[Tensor],
        mix: Mix,
    ) -> Tensor {
        let options = layer.scale.into_iter().fold(AttentionOptions::new(), AttentionOptions::scale);
        let options = layer.cap.into_iter().fold(options, AttentionOptions::soft_cap);
        let in_order = layer.window.into_iter().fold(options.causal(), AttentionOptions::window);
        let options = match self.layout {
            Layout::Paged(ref paged) => return paged.attend(layer, queries, remembered, mix, options),
            Layout::Documents => in_order.documents(Tensor::arange(self.positions.dim(1)) - self.positions),
            Layout::Rows { padding, past: Some(past), capacity }
                if let Some(size) = layer.window.filter(|&size| size < capacity) =>
            {
                let first = padding.unwrap_or_else(|| Tensor::zeros([1], DType::I64));
                if queries.dim(1).known() != Some(1) {
                    return mix(queries, remembered, in_order.first_key(first + size - past));
                }
                // One query sees all of the ring, in any order.
                let is_seen =
                    latest(size, past + 1).narrow(0, 0, (past + 1).min(size)).ge(first.unsqueeze(1));
                let is_seen = (2..queries.shape().len()).fold(is_seen, |is_seen, _| is_seen.unsqueeze(1));
                if padding.is_some() { options.mask(move |_, _| is_seen) } else { options }
            }
            Layout::Rows { padding, .. } => padding.into_iter().fold(in_order, AttentionOptions::first_key),
        };
        mix(queries, remembered, options)
    }

    /// What a recurrent layer makes of `x`.
    pub(super) fn recur(&self, layer: &DeltaNet, memory: &mut Memory, x: Tensor) -> Tensor {
        match (&self.layout, memory.state.as_mut()) {
            (Layout::Paged(paged), Some(states)) => paged.recur(layer, states, x, self.positions),
            (_, state) => layer.forward(x, self.positions, state),
        }
    }
}

/// For each place of a ring of this `size`, the last position before `end` that belongs there.
fn latest(size: usize, end: Dim) -> Tensor {
    -remainder(-Tensor::arange(size) + (end - 1), size) + (end - 1)
}

fn remainder(numbers: Tensor, size: usize) -> Tensor {
    numbers - numbers / size * size
}
