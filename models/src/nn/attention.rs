//! Self-attention with its projections, and the cache of its keys and values.

use shardstep::{AttentionOptions, DType, Dim, Tensor, Tree};

use super::{
    linear::{Input, Linear},
    norms::RmsNorm,
    rotary::Rotary,
};

/// Self-attention, in which a group of query heads may share each key head (GQA).
#[derive(Clone, Tree)]
pub struct Attention<T = Tensor> {
    /// To `[key heads, group, size]`, or to twice that size if a head's query is followed by a gate for its output.
    pub q_proj: Linear<T>,
    /// To `[key heads, size]`. A layer that borrows another's keys and values has none.
    pub k_proj: Option<Linear<T>>,
    /// Likewise. Without it, the values are the keys before their norm.
    pub v_proj: Option<Linear<T>>,
    /// From `[key heads, group, size]`.
    pub o_proj: Linear<T>,
    /// A norm of each query, before it is turned.
    pub q_norm: Option<RmsNorm<T>>,
    /// The same for each key.
    pub k_norm: Option<RmsNorm<T>>,
    /// If given, each value is normalised with this `eps`, and no gain.
    pub value_eps: Option<f64>,
    /// The [sink](AttentionOptions::sinks) of each head, `[key heads, group]`.
    pub sinks: Option<T>,
    /// No file has this, so no tree from a file can have projections whose heads are merged.
    head_size: usize,
}

/// What [`Attention::project`] makes of its input.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Projections {
    /// `[batch, tokens, key heads, group, size]`.
    pub queries: Tensor,
    /// In the same shape, if the heads have gates.
    pub gate: Option<Tensor>,
    /// Both as `[batch, key heads, tokens, size]`, unless the layer has none of its own.
    pub keys_and_values: Option<[Tensor; 2]>,
}

impl Attention {
    /// With `group` query heads for each of the `key_heads`, all of this `size`. The projections have biases, and there are no
    /// norms.
    #[track_caller]
    pub fn new(width: usize, key_heads: usize, group: usize, size: usize) -> Self {
        let (queries, keys) = ([key_heads, group, size], [key_heads, size]);
        Attention {
            q_proj: Linear::with_shapes(&[width], &queries),
            k_proj: Some(Linear::with_shapes(&[width], &keys)),
            v_proj: Some(Linear::with_shapes(&[width], &keys)),
            o_proj: Linear::with_shapes(&queries, &[width]),
            q_norm: None,
            k_norm: None,
            value_eps: None,
            sinks: None,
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
        let Projections { queries, gate, keys_and_values: Some(new) } = self.project(x, rotary) else {
            return Tensor::mistake("forward", "this attention has no keys of its own");
        };
        let all = cache.map_or(new, |(cache, past)| cache.append(past, new));
        self.output(self.mix(queries, all, options), gate)
    }

    /// The first part of `forward`, which is this and the next two.
    #[track_caller]
    pub fn project(&self, x: Tensor, rotary: Option<&Rotary>) -> Projections {
        let [for_q, for_k, for_v] =
            Input::shared([Some(&self.q_proj), self.k_proj.as_ref(), self.v_proj.as_ref()], x);
        let (both, size) = (self.q_proj.forward_from(for_q), self.head_size);
        let gate = (both.dim(-1).known() == Some(2 * size)).then(|| both.narrow(-1, size, size));
        let queries = prepared(gate.map_or(both, |_| both.narrow(-1, 0, size)), &self.q_norm, rotary);
        let Some(k_proj) = &self.k_proj else { return Projections { queries, gate, keys_and_values: None } };
        let plain = k_proj.forward_from(for_k);
        let k = prepared(plain, &self.k_norm, rotary);
        let v = self.v_proj.as_ref().map_or(plain, |v_proj| v_proj.forward_from(for_v));
        let v = self.value_eps.map_or(v, |eps| RmsNorm::new(size, eps).forward(v));
        Projections { queries, gate, keys_and_values: Some([k, v].map(|x| x.transpose(1, 2))) }
    }

    /// What the `queries` take from these keys and values, in the queries' shape. The batch may have several dimensions.
    #[track_caller]
    pub fn mix(&self, queries: Tensor, [k, v]: [Tensor; 2], options: AttentionOptions) -> Tensor {
        let options = self.sinks.into_iter().fold(options, AttentionOptions::sinks);
        let batch = queries.shape().len() as isize - 4;
        let order = |last: [isize; 4]| Vec::from_iter((0..batch).chain(last.map(|dim| batch + dim)));
        queries
            .permute(&order([1, 2, 0, 3])[..])
            .attention(k.unsqueeze(-3), v.unsqueeze(-3), options)
            .permute(&order([2, 0, 1, 3])[..])
    }

    /// From that to `[batch, tokens, width]`.
    #[track_caller]
    pub fn output(&self, mixed: Tensor, gate: Option<Tensor>) -> Tensor {
        self.o_proj.forward(gate.map_or(mixed, |gate| mixed * gate.sigmoid()))
    }
}

#[track_caller]
fn prepared(x: Tensor, norm: &Option<RmsNorm>, rotary: Option<&Rotary>) -> Tensor {
    let x = norm.as_ref().map_or(x, |norm| norm.forward(x));
    rotary.map_or(x, |rotary| rotary.forward(x))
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
