//! Multi-head latent attention.

use shardstep::{AttentionOptions, Tensor, Tree};

use super::{linear::Linear, norms::RmsNorm, rotary::Rotary};

/// That of both norms, whatever the model's others have.
const EPS: f64 = 1e-6;

/// The sizes of a [`LatentAttention`].
#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub struct LatentSizes {
    /// How many heads there are.
    pub heads: usize,
    /// The queries pass through this size first, if it is given.
    pub query_rank: Option<usize>,
    /// What all heads' keys and values are made from.
    pub rank: usize,
    /// The part of a key that is made from that.
    pub unturned: usize,
    /// The part that has the position, and that all heads share.
    pub turned: usize,
    /// The size of a value.
    pub value: usize,
    /// Whether the projections from and to the width have biases.
    pub has_biases: bool,
}

/// DeepSeek's attention (MLA), in which one short vector for each token, its latent, stands for the keys and values of all heads.
#[derive(Clone, Tree)]
pub struct LatentAttention<T = Tensor> {
    q_proj: Option<Linear<T>>,
    q_a_proj: Option<Linear<T>>,
    q_a_layernorm: Option<RmsNorm<T>>,
    q_b_proj: Option<Linear<T>>,
    kv_a_proj_with_mqa: Linear<T>,
    kv_a_layernorm: RmsNorm<T>,
    kv_b_proj: Linear<T>,
    o_proj: Linear<T>,
    sizes: LatentSizes,
}

impl LatentAttention {
    /// For tokens of this `width`.
    #[track_caller]
    pub fn new(width: usize, sizes: LatentSizes) -> Self {
        let LatentSizes { heads, query_rank, rank, unturned, turned, value, has_biases } = sizes;
        let outer = |layer: Linear| if has_biases { layer } else { layer.without_bias() };
        let to_heads = |inputs, size| Linear::with_shapes(&[inputs], &[heads, size]).without_bias();
        LatentAttention {
            q_proj: query_rank.is_none().then(|| to_heads(width, unturned + turned)),
            q_a_proj: query_rank.map(|rank| outer(Linear::new(width, rank))),
            q_a_layernorm: query_rank.map(|rank| RmsNorm::new(rank, EPS)),
            q_b_proj: query_rank.map(|rank| to_heads(rank, unturned + turned)),
            kv_a_proj_with_mqa: outer(Linear::new(width, rank + turned)),
            kv_a_layernorm: RmsNorm::new(rank, EPS),
            kv_b_proj: to_heads(rank, unturned + value),
            o_proj: outer(Linear::with_shapes(&[heads, value], &[width])),
            sizes,
        }
    }

    /// For `x [batch, tokens, width]`. It is the next four methods, and a cache would keep what `latents` gives.
    #[track_caller]
    pub fn forward(&self, x: Tensor, rotary: &Rotary, options: AttentionOptions) -> Tensor {
        self.output(self.mix(self.queries(x, rotary), self.latents(x, rotary), options))
    }

    /// `[batch, tokens, heads, unturned + turned]`.
    #[track_caller]
    pub fn queries(&self, x: Tensor, rotary: &Rotary) -> Tensor {
        let x = self.q_a_proj.iter().fold(x, |x, layer| layer.forward(x));
        let x = self.q_a_layernorm.iter().fold(x, |x, norm| norm.forward(x));
        let x = self.q_b_proj.iter().chain(&self.q_proj).fold(x, |x, layer| layer.forward(x));
        let [unturned, turned] = x.split(-1, [self.sizes.unturned, self.sizes.turned]);
        Tensor::cat([unturned, rotary.forward(turned)], -1)
    }

    /// `[batch, 1, tokens, rank + turned]`.
    #[track_caller]
    pub fn latents(&self, x: Tensor, rotary: &Rotary) -> Tensor {
        let [latent, turned] =
            self.kv_a_proj_with_mqa.forward(x).split(-1, [self.sizes.rank, self.sizes.turned]);
        Tensor::cat([self.kv_a_layernorm.forward(latent), rotary.forward(turned)], -1).unsqueeze(1)
    }

    /// What the `queries` take from these `latents`, `[batch, tokens, heads, value]`. Give the `options` a scale.
    ///
    /// A single query is taken to the latents' space, so that no key is made. For several, making the keys is less work.
    #[track_caller]
    pub fn mix(&self, queries: Tensor, latents: Tensor, options: AttentionOptions) -> Tensor {
        let LatentSizes { rank, unturned, turned, value, .. } = self.sizes;
        let ([latent, shared], queries) = (latents.split(-1, [rank, turned]), queries.transpose(-3, -2));
        if queries.dim(-2).known() == Some(1) {
            let [to_keys, to_values] = self.kv_b_proj.matrix(queries.dtype()).split(1, [unturned, value]);
            let [own, turned] = queries.split(-1, [unturned, turned]);
            let queries = Tensor::cat([Tensor::einsum("...htu,hur->...htr", own, to_keys), turned], -1);
            return Tensor::einsum(
                "...htr,hvr->...thv",
                queries.attention(latents, latent, options),
                to_values,
            );
        }
        let [own, values] =
            self.kv_b_proj.forward(latent.squeeze(-3)).transpose(-3, -2).split(-1, [unturned, value]);
        let mut shape = own.shape();
        shape.splice(shape.len() - 1.., [turned.into()]);
        queries.attention(Tensor::cat([own, shared.broadcast(shape)], -1), values, options).transpose(-3, -2)
    }

    /// From that to `[batch, tokens, width]`.
    #[track_caller]
    pub fn output(&self, mixed: Tensor) -> Tensor {
        self.o_proj.forward(mixed)
    }
}
