//! What the layers of one pass share.

use shardstep::{AttentionOptions, Dim, Tensor, scope};

use crate::nn::{Dispatch, Dropout, KvCache};

/// From a layer's number, its input and the layer itself, gives its output.
pub(crate) type Wrapper<'a> = Box<dyn FnMut(usize, Tensor, &mut dyn FnMut(Tensor) -> Tensor) -> Tensor + 'a>;

pub(crate) struct Context<'a> {
    /// Of each token within its sequence: `[batch or 1, t]`.
    pub positions: Tensor,
    pub options: AttentionOptions,
    /// That of each layer, and how many tokens precede these.
    pub cache: Option<(&'a mut [KvCache], Dim)>,
    pub dropout: Dropout,
    pub dispatch: Dispatch,
    pub wrapper: Wrapper<'a>,
}

impl Context<'_> {
    /// What the `layer` with this number makes of `x`, within its scope and its wrapper.
    pub fn in_layer(
        &mut self,
        index: usize,
        x: Tensor,
        layer: impl Fn(Tensor, Option<(&mut KvCache, Dim)>, &mut Dropout) -> Tensor,
    ) -> Tensor {
        let Context { cache, dropout, wrapper, .. } = self;
        let mut run = |x| layer(x, cache.as_mut().map(|(all, past)| (&mut all[index], *past)), dropout);
        scope(format!("layers.{index}"), || wrapper(index, x, &mut run))
    }
}
