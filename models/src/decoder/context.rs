//! What the layers of one pass share.

use shardstep::{Tensor, scope};

use super::{memory::Memory, sequences::Sequences};
use crate::nn::{Dispatch, Dropout, Routing};

/// From a layer's number, its input and the layer itself, gives its output.
pub(crate) type Wrapper<'a> = Box<dyn FnMut(usize, Tensor, &mut dyn FnMut(Tensor) -> Tensor) -> Tensor + 'a>;

pub(crate) struct Context<'a> {
    pub sequences: &'a Sequences,
    pub dispatch: &'a Dispatch,
    /// That of each layer, if there is a cache.
    pub memories: &'a mut [Memory],
    pub dropout: Dropout,
    pub wrapper: Wrapper<'a>,
    /// Of each layer with experts so far.
    pub routings: &'a mut Vec<Routing>,
}

impl Context<'_> {
    /// What the `layer` with this number makes of `x`, within its scope and its wrapper.
    pub(super) fn in_layer(
        &mut self,
        index: usize,
        x: Tensor,
        mut layer: impl FnMut(Tensor, &mut Memory, &mut Dropout) -> Tensor,
    ) -> Tensor {
        let (Context { memories, dropout, wrapper, .. }, mut none) = (self, Memory::NONE);
        let mut run = |x| layer(x, memories.get_mut(index).unwrap_or(&mut none), dropout);
        scope(format!("layers.{index}"), || wrapper(index, x, &mut run))
    }
}
