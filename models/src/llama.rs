//! The Llama family: Llama, Mixtral, Qwen2 and Qwen3.
//!
//! In equations, `b` is the batch, `t` the token, `w` the width, `k` the key-value head, `g` the query head
//! within its group, `d` the element of a head, and `h` the MLP's hidden dimension.

use shardstep::{Tensor, Tree};

use crate::{
    Config,
    config::{Activation, LlamaOptions, Rope},
    dropout::Dropout,
    experts::Mixture,
    history::History,
    layers::{Embedding, Init, Linear, RmsNorm, in_layer},
    rotary::Rotary,
};

#[derive(Tree)]
pub(crate) struct Llama<T = Tensor> {
    pub embed_tokens: Embedding<T>,
    layers: Vec<Layer<T>>,
    norm: RmsNorm<T>,
    rope: Rope,
    head_dim: usize,
}

#[derive(Tree)]
struct Layer<T = Tensor> {
    input_layernorm: RmsNorm<T>,
    self_attn: Attention<T>,
    post_attention_layernorm: RmsNorm<T>,
    /// It has one of these two.
    mlp: Option<Mlp<T>>,
    block_sparse_moe: Option<Mixture<T>>,
}

#[derive(Tree)]
struct Attention<T = Tensor> {
    q_proj: Linear<T>,
    k_proj: Linear<T>,
    v_proj: Linear<T>,
    o_proj: Linear<T>,
    q_norm: Option<RmsNorm<T>>,
    k_norm: Option<RmsNorm<T>>,
    scale: f64,
}

#[derive(Tree)]
struct Mlp<T = Tensor> {
    gate_proj: Linear<T>,
    up_proj: Linear<T>,
    down_proj: Linear<T>,
    activation: Activation,
}

impl Llama {
    pub fn new(config: &Config, options: LlamaOptions, init: Init) -> Self {
        let norm = || RmsNorm::new(config.width, config.epsilon, init);
        let layer = |_| Layer {
            input_layernorm: norm(),
            self_attn: Attention::new(config, options, init),
            post_attention_layernorm: norm(),
            mlp: options.routing.is_none().then(|| Mlp::new(config, options.mlp_bias, init)),
            block_sparse_moe: options.routing.map(|routing| Mixture::new(config, routing, init)),
        };
        Llama {
            embed_tokens: Embedding::new(config.vocab, config.width, init).padded(options.padding_id),
            layers: (0..config.layers).map(layer).collect(),
            norm: norm(),
            rope: options.rope,
            head_dim: config.head_dim,
        }
    }

    /// The last hidden state `[batch, t, width]` of `ids [batch, t]`.
    pub fn forward(
        &self,
        ids: Tensor,
        positions: Tensor,
        history: &mut History,
        dropout: &mut Dropout,
    ) -> Tensor {
        let mut x = dropout.forward(self.embed_tokens.forward(ids));
        let rotary = Rotary::new(self.rope, self.head_dim, positions, x.dtype());
        for (index, layer) in self.layers.iter().enumerate() {
            in_layer(index, || {
                let normed = layer.input_layernorm.forward(x);
                x += dropout.forward(layer.self_attn.forward(normed, &rotary, history, index));
                let normed = layer.post_attention_layernorm.forward(x);
                layer.mlp.iter().for_each(|mlp| x += dropout.forward(mlp.forward(normed)));
                if let Some(moe) = &layer.block_sparse_moe {
                    let answer = moe.forward(normed, dropout);
                    x += dropout.forward(answer);
                }
            });
        }
        self.norm.forward(x)
    }
}

impl Attention {
    fn new(config: &Config, options: LlamaOptions, init: Init) -> Self {
        let &Config { width, kv_heads, group, head_dim, epsilon, .. } = config;
        let (queries, keys) = ([kv_heads, group, head_dim], [kv_heads, head_dim]);
        let norm = || options.qk_norm.then(|| RmsNorm::new(head_dim, epsilon, init));
        Attention {
            q_proj: Linear::new(&queries, &[width], options.qkv_bias, init),
            k_proj: Linear::new(&keys, &[width], options.qkv_bias, init),
            v_proj: Linear::new(&keys, &[width], options.qkv_bias, init),
            o_proj: Linear::new(&[width], &queries, options.output_bias, init),
            q_norm: norm(),
            k_norm: norm(),
            scale: (head_dim as f64).powf(-0.5),
        }
    }

    fn forward(&self, x: Tensor, rotary: &Rotary, history: &mut History, layer: usize) -> Tensor {
        let normed = |x, norm: &Option<RmsNorm>| norm.as_ref().map_or(x, |norm| norm.forward(x));
        let q = rotary.forward(normed(self.q_proj.forward("btw,kgdw->btkgd", x), &self.q_norm));
        let k = rotary.forward(normed(self.k_proj.forward("btw,kdw->btkd", x), &self.k_norm));
        let v = self.v_proj.forward("btw,kdw->btkd", x);
        self.o_proj.forward("btkgd,wkgd->btw", history.attend(layer, [q, k, v], self.scale))
    }
}

impl Mlp {
    fn new(&Config { width, hidden, activation, .. }: &Config, bias: bool, init: Init) -> Self {
        Mlp {
            gate_proj: Linear::new(&[hidden], &[width], bias, init),
            up_proj: Linear::new(&[hidden], &[width], bias, init),
            down_proj: Linear::new(&[width], &[hidden], bias, init),
            activation,
        }
    }

    fn forward(&self, x: Tensor) -> Tensor {
        let gate = self.activation.forward(self.gate_proj.forward("btw,hw->bth", x));
        self.down_proj.forward("bth,wh->btw", gate * self.up_proj.forward("btw,hw->bth", x))
    }
}
