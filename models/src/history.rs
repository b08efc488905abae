//! What new tokens attend to: each other, and whatever a cache holds of the tokens before them.

use shardstep::{AttentionOptions, DType, Dim, Tensor, Tree};

use crate::Config;

/// The keys and values of one layer's earlier tokens, each `[batch, kv_heads, capacity, d]`.
#[derive(Tree)]
pub(crate) struct LayerCache<T = Tensor> {
    pub keys: T,
    pub values: T,
}

pub(crate) type Cache<T = Tensor> = Vec<LayerCache<T>>;

pub(crate) fn empty_cache(config: &Config, batch: usize, capacity: usize, dtype: DType) -> Cache {
    let zeros = || Tensor::zeros([batch, config.kv_heads, capacity, config.head_dim], dtype);
    (0..config.layers).map(|_| LayerCache { keys: zeros(), values: zeros() }).collect()
}

/// The tokens that precede those being processed.
pub(crate) enum History<'a> {
    /// None: the tokens are whole sequences.
    Empty,
    /// `past` in each row of the cache, of which those before `first [batch]` are padding.
    Cached { cache: &'a mut Cache, past: Dim, first: Tensor },
}

impl History<'_> {
    /// The position of each of `count` new tokens within its sequence, as `[batch or 1, count]`.
    pub fn positions(&self, count: Dim, context: usize) -> Tensor {
        let offsets = Tensor::arange(count).unsqueeze(0);
        match *self {
            History::Empty => offsets,
            // Padding lies before a row's start, and a finished row runs on past its end with the others.
            History::Cached { past, first, .. } => {
                (offsets + past - first.unsqueeze(1)).clamp(0, context - 1)
            }
        }
    }

    /// Causal attention of `q [batch, t, kv_heads, group, d]` on `k` and `v [batch, t, kv_heads, d]`, which
    /// join the cache of `layer`. The result has the shape of `q`.
    pub fn attend(&mut self, layer: usize, [q, k, v]: [Tensor; 3], scale: f64) -> Tensor {
        let mut options = AttentionOptions::new().causal().scale(scale);
        let (mut k, mut v) = (k.transpose(1, 2), v.transpose(1, 2));
        if let History::Cached { cache, past, first } = self {
            let append = |stored: &mut Tensor, new: Tensor| {
                *stored = stored.update(2, *past, new);
                stored.narrow(2, 0, *past + new.dim(2))
            };
            (k, v) = (append(&mut cache[layer].keys, k), append(&mut cache[layer].values, v));
            options = options.first_key(*first);
        }
        q.permute([0, 2, 3, 1, 4]).attention(k.unsqueeze(2), v.unsqueeze(2), options).permute([0, 3, 1, 2, 4])
    }
}
