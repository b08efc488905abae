//! GPT-2.
//!
//! In equations, `b` is the batch, `t` the token, `w` the width, `k` the head, `d` the element of a head,
//! and `h` the MLP's hidden dimension.

use shardstep::{Tensor, Tree};

use crate::{
    Config,
    config::{Activation, Gpt2Options},
    dropout::Dropout,
    history::History,
    layers::{Embedding, Init, LayerNorm, Linear, in_layer},
};

#[derive(Tree)]
pub(crate) struct Gpt2<T = Tensor> {
    pub wte: Embedding<T>,
    wpe: Embedding<T>,
    h: Vec<Layer<T>>,
    ln_f: LayerNorm<T>,
}

#[derive(Tree)]
struct Layer<T = Tensor> {
    ln_1: LayerNorm<T>,
    attn: Attention<T>,
    ln_2: LayerNorm<T>,
    mlp: Mlp<T>,
}

#[derive(Tree)]
struct Attention<T = Tensor> {
    /// Queries, keys and values: `[width, 3, heads, d]`.
    c_attn: Linear<T>,
    c_proj: Linear<T>,
    scale: f64,
}

#[derive(Tree)]
struct Mlp<T = Tensor> {
    c_fc: Linear<T>,
    c_proj: Linear<T>,
    activation: Activation,
}

impl Gpt2 {
    pub fn new(config: &Config, options: Gpt2Options, init: Init) -> Self {
        let &Config { width, hidden, kv_heads: heads, head_dim, activation, .. } = config;
        let norm = || LayerNorm::new(width, config.epsilon, init);
        let scale = if options.scale_by_head_dim { (head_dim as f64).powf(-0.5) } else { 1.0 };
        // Each layer adds to the hidden state twice, and all together start as large as one would.
        let shrunk = |linear: Linear| Linear {
            weight: linear.weight * (2.0 * config.layers as f64).powf(-0.5),
            ..linear
        };
        let layer = |number: usize| Layer {
            ln_1: norm(),
            attn: Attention {
                c_attn: Linear::transposed(&[width], &[3, heads, head_dim], init),
                c_proj: shrunk(Linear::transposed(&[heads, head_dim], &[width], init)),
                scale: if options.scale_by_layer { scale / number as f64 } else { scale },
            },
            ln_2: norm(),
            mlp: Mlp {
                c_fc: Linear::transposed(&[width], &[hidden], init),
                c_proj: shrunk(Linear::transposed(&[hidden], &[width], init)),
                activation,
            },
        };
        Gpt2 {
            wte: Embedding::new(config.vocab, width, init),
            wpe: Embedding::new(config.context, width, init),
            h: (1..=config.layers).map(layer).collect(),
            ln_f: norm(),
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
        let mut x = dropout.forward(self.wte.forward(ids) + self.wpe.forward(positions));
        for (index, layer) in self.h.iter().enumerate() {
            in_layer(index, || {
                x += dropout.forward(layer.attn.forward(layer.ln_1.forward(x), history, index));
                x += dropout.forward(layer.mlp.forward(layer.ln_2.forward(x)));
            });
        }
        self.ln_f.forward(x)
    }
}

impl Attention {
    fn forward(&self, x: Tensor, history: &mut History, layer: usize) -> Tensor {
        // Three products of parts of the weight let each result go straight to its own place.
        let [q, k, v] = [0, 1, 2].map(|part: usize| {
            let weight = self.c_attn.weight.narrow(1, part, 1).squeeze(1);
            let bias = self.c_attn.bias.map(|bias| bias.narrow(0, part, 1).squeeze(0));
            Linear { weight, bias }.forward("btw,wkd->btkd", x)
        });
        let mixed = history.attend(layer, [q.unsqueeze(3), k, v], self.scale).squeeze(3);
        self.c_proj.forward("btkd,kdw->btw", mixed)
    }
}

impl Mlp {
    fn forward(&self, x: Tensor) -> Tensor {
        self.c_proj.forward("bth,hw->btw", self.activation.forward(self.c_fc.forward("btw,wh->bth", x)))
    }
}
