//! What a layer keeps of earlier tokens.

use shardstep::{DType, Tensor, Tree};

use crate::{
    config::layer::{DeltaConfig, Heads, LayerConfig, Mixer},
    nn::DeltaState,
};

#[derive(Clone, Copy, Tree)]
pub(crate) struct Memory<T = Tensor> {
    /// Both are `[rows, key heads, tokens, size]`. Latent attention has only its latents, as one head of keys. In a paged
    /// cache each key is followed by its value, so that one scatter writes both.
    keys: Option<T>,
    values: Option<T>,
    pub state: Option<DeltaState<T>>,
}

impl Memory {
    pub const NONE: Memory = Memory { keys: None, values: None, state: None };

    /// With so many `rows` of `tokens`, or else with so many `states`.
    pub fn new(layer: &LayerConfig, [rows, tokens]: [usize; 2], states: usize, dtype: DType) -> Self {
        let zeros = |heads, size| Some(Tensor::zeros([rows, heads, tokens, size], dtype));
        match layer.mixer {
            Mixer::Attention(Heads { lender: Some(_), .. }) => Memory::NONE,
            Mixer::Attention(Heads { key_heads, size, .. }) => {
                Memory { keys: zeros(key_heads, size), values: zeros(key_heads, size), state: None }
            }
            Mixer::Latent(sizes) => Memory { keys: zeros(1, sizes.rank + sizes.turned), ..Memory::NONE },
            Mixer::Delta(DeltaConfig { heads, group, key, value, taps }) => Memory {
                state: Some(DeltaState::new(states, [heads, group], [key, value], taps, dtype)),
                ..Memory::NONE
            },
        }
    }

    /// For a paged cache, in which each of so many `lanes` has so many `slots` for tokens, or else `seats` for states.
    pub fn paged(layer: &LayerConfig, [lanes, slots, seats]: [usize; 3], dtype: DType) -> Self {
        let memory = Memory::new(layer, [lanes, slots], seats, dtype);
        let in_lanes =
            |_: &str, x: Tensor| Tensor::zeros([vec![lanes.into()], x.shape()].concat(), x.dtype());
        let joined = |keys: Tensor| Tensor::cat(Vec::from_iter([keys].into_iter().chain(memory.values)), 3);
        let state = memory.state.map(|state| state.map_tensors(in_lanes));
        Memory { keys: memory.keys.map(joined), values: None, state }
    }

    /// The keys and any values.
    pub fn tables(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.keys.iter_mut().chain(&mut self.values)
    }
}
