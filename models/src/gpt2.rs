//! GPT-2.

use shardstep::{AttentionOptions, Dim, Tensor, Tree};

use crate::{
    config::{Config, Gpt2Options},
    context::Context,
    nn::{Activation, Embedding, KvCache, LayerNorm, Linear},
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
    /// To queries, keys and values: `[3, heads, size]`.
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
    pub fn new(config: &Config, options: Gpt2Options) -> Self {
        let &Config { width, hidden, kv_heads: heads, head_dim, activation, .. } = config;
        let norm = || LayerNorm::new(width, config.epsilon);
        let linear = |inputs: &[usize], outputs: &[usize]| Linear::with_shapes(inputs, outputs).transposed();
        let scale = if options.scale_by_head_dim { (head_dim as f64).powf(-0.5) } else { 1.0 };
        let layer = |number: usize| Layer {
            ln_1: norm(),
            attn: Attention {
                c_attn: linear(&[width], &[3, heads, head_dim]),
                c_proj: linear(&[heads, head_dim], &[width]),
                scale: if options.scale_by_layer { scale / number as f64 } else { scale },
            },
            ln_2: norm(),
            mlp: Mlp { c_fc: linear(&[width], &[hidden]), c_proj: linear(&[hidden], &[width]), activation },
        };
        Gpt2 {
            wte: Embedding::new(config.vocab, width),
            wpe: Embedding::new(config.context, width),
            h: (1..=config.layers).map(layer).collect(),
            ln_f: norm(),
        }
    }

    /// The last hidden state `[batch, t, width]` of `ids [batch, t]`.
    pub fn forward(&self, ids: Tensor, context: &mut Context) -> Tensor {
        let mut x = context.dropout.forward(self.wte.forward(ids) + self.wpe.forward(context.positions));
        let options = context.options;
        for (index, Layer { ln_1, attn, ln_2, mlp }) in self.h.iter().enumerate() {
            x = context.in_layer(index, x, |x, cache, dropout| {
                let x = x + dropout.forward(attn.forward(ln_1.forward(x), cache, options));
                x + dropout
                    .forward(mlp.c_proj.forward(mlp.activation.forward(mlp.c_fc.forward(ln_2.forward(x)))))
            });
        }
        self.ln_f.forward(x)
    }
}

impl Attention {
    fn forward(&self, x: Tensor, cache: Option<(&mut KvCache, Dim)>, options: AttentionOptions) -> Tensor {
        let [q, k, v] = [0, 1, 2].map(|part| self.c_attn.part(part).forward(x).transpose(1, 2));
        let [k, v] = cache.map_or([k, v], |(cache, past)| cache.append(past, [k, v]));
        self.c_proj.forward(q.attention(k, v, options.scale(self.scale)).transpose(1, 2))
    }
}
