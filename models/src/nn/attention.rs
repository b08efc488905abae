//! Self-attention with its projections, and the cache of its keys and values.

use shardstep::{AttentionOptions, DType, Dim, Tensor, Tree};

use super::{linear::Linear, norms::RmsNorm, rotary::Rotary};

/// Self-attention, in which a group of query heads may share each key head (GQA).
#[derive(Clone, Tree)]
pub struct Attention<T = Tensor> {
    /// To `[key heads, group, size]`.
    pub q_proj: Linear<T>,
    /// To `[key heads, size]`.
    pub k_proj: Linear<T>,
    /// To `[key heads, size]`.
    pub v_proj: Linear<T>,
    /// From `[key heads, group, size]`.
    pub o_proj: Linear<T>,
    /// A norm of each query, before it is turned.
    pub q_norm: Option<RmsNorm<T>>,
    /// The same for each key.
    pub k_norm: Option<RmsNorm<T>>,
    /// No file has this, so no tree from a file can have projections whose heads are merged.
    head_size: usize,
}

impl Attention {
    /// With `group` query heads for each of the `key_heads`, all of this `size`. The projections have biases, and there are no
    /// norms.
    #[track_caller]
    pub fn new(width: usize, key_heads: usize, group: usize, size: usize) -> Self {
        let (queries, keys) = ([key_heads, group, size], [key_heads, size]);
        Attention {
            q_proj: Linear::with_shapes(&[width], &queries),
            k_proj: Linear::with_shapes(&[width], &keys),
            v_proj: Linear::with_shapes(&[width], &keys),
            o_proj: Linear::with_shapes(&queries, &[width]),
            q_norm: None,
            k_norm: None,
            head_size: size,
        }
    }

    /// For `x [batch, tokens, width]`. With a `cache` and the number of earlier tokens in it, the new keys and values join
    /// those. The `options` see queries `[batch, key heads, group, tokens, size]`.
    #[track_caller]
    pub fn forward(
        &self,
        x: Tensor,
        rotary: Option<&Rotary>,
        cache: Option<(&mut KvCache, Dim)>,
        options: AttentionOptions,
    ) -> Tensor {
        let prepared = |x: Tensor, norm: &Option<RmsNorm>| {
            let x = norm.as_ref().map_or(x, |norm| norm.forward(x));
            rotary.map_or(x, |rotary| rotary.forward(x))
        };
        let q = prepared(self.q_proj.forward(x), &self.q_norm);
        let k = prepared(self.k_proj.forward(x), &self.k_norm);
        let v = self.v_proj.forward(x);
        let new = [k, v].map(|x| x.transpose(1, 2));
        let [k, v] = cache.map_or(new, |(cache, past)| cache.append(past, new));
        let mixed = q.permute([0, 2, 3, 1, 4]).attention(k.unsqueeze(2), v.unsqueeze(2), options);
        self.o_proj.forward(mixed.permute([0, 3, 1, 2, 4]))
    }
}

/// The keys and values of one layer's earlier tokens. A step takes it by `&mut`, and writes only the new ones.
#[derive(Clone, Tree)]
#[non_exhaustive]
pub struct KvCache<T = Tensor> {
    /// `[batch, key heads, capacity, size]`.
    pub keys: T,
    /// In the same shape.
    pub values: T,
}

impl KvCache {
    /// Room for `capacity` tokens in each row.
    #[track_caller]
    pub fn new(batch: usize, key_heads: usize, capacity: usize, size: usize, dtype: DType) -> Self {
        let zeros = Tensor::zeros([batch, key_heads, capacity, size], dtype);
        KvCache { keys: zeros, values: zeros }
    }

    /// Stores `new` keys and values `[batch, key heads, tokens, size]` after the `past` ones, and gives all up to their end.
    #[track_caller]
    pub fn append(&mut self, past: Dim, new: [Tensor; 2]) -> [Tensor; 2] {
        [(&mut self.keys, new[0]), (&mut self.values, new[1])].map(|(stored, new)| {
            *stored = stored.update(2, past, new);
            stored.narrow(2, 0, past + new.dim(2))
        })
    }
}
