//! GPT-2, whose layers have other names and other norms than the decoder's.

use shardstep::{Tensor, Tree, traced_once};

use super::{context::Context, memory::Memory, sequences::Sequences};
use crate::{
    config::{Config, layer::LayerConfig},
    nn::{Activation, Dropout, Embedding, LayerNorm, Linear},
};

#[derive(Tree)]
pub(crate) struct Gpt2<T = Tensor> {
    pub wte: Embedding<T>,
    wpe: Embedding<T>,
    h: Vec<Layer<T>>,
    ln_f: LayerNorm<T>,
}

#[derive(Clone, Tree)]
struct Layer<T = Tensor> {
    ln_1: LayerNorm<T>,
    attn: Attention<T>,
    ln_2: LayerNorm<T>,
    mlp: Mlp<T>,
}

#[derive(Clone, Tree)]
struct Attention<T = Tensor> {
    /// To queries, keys and values: `[3, heads, size]`.
    c_attn: Linear<T>,
    c_proj: Linear<T>,
}

#[derive(Clone, Tree)]
struct Mlp<T = Tensor> {
    c_fc: Linear<T>,
    c_proj: Linear<T>,
    activation: Activation,
}

impl Gpt2 {
    pub fn new(config: &Config) -> Self {
        let (&Config { width, activation, .. }, own) = (config, config.layer(0));
        let ([heads, _], hidden) = (own.mixer.heads(), own.hidden.unwrap_or(0));
        let (size, norm) = (width / heads, || LayerNorm::new(width, config.epsilon));
        let linear = |inputs: &[usize], outputs: &[usize]| Linear::with_shapes(inputs, outputs).transposed();
        let layer = Layer {
            ln_1: norm(),
            attn: Attention {
                c_attn: linear(&[width], &[3, heads, size]),
                c_proj: linear(&[heads, size], &[width]),
            },
            ln_2: norm(),
            mlp: Mlp { c_fc: linear(&[width], &[hidden]), c_proj: linear(&[hidden], &[width]), activation },
        };
        let (wte, wpe) = (Embedding::new(config.vocab, width), Embedding::new(config.context, width));
        Gpt2 { wte, wpe, h: vec![layer; config.layers], ln_f: norm() }
    }

    /// The last hidden state `[batch, t, width]` of `ids [batch, t]`.
    pub fn forward(&self, config: &Config, ids: Tensor, context: &mut Context) -> Tensor {
        let sequences = context.sequences;
        let mut x = context.dropout.forward(self.wte.forward(ids) + self.wpe.forward(sequences.positions));
        let mut call = traced_once(
            |(Layer { ln_1, attn, ln_2, mlp }, own, (x, mut memory, mut dropout)): (
                Layer,
                LayerConfig,
                Flow,
            )| {
                let x = x + dropout.forward(attn.forward(ln_1.forward(x), &own, sequences, &mut memory));
                let x = x + dropout
                    .forward(mlp.c_proj.forward(mlp.activation.forward(mlp.c_fc.forward(ln_2.forward(x)))));
                (x, memory, dropout)
            },
        );
        for (index, layer) in self.h.iter().enumerate() {
            x = context.in_layer(index, x, |mut x, memory, dropout| {
                (x, *memory, *dropout) =
                    call((layer.clone(), *config.layer(index), (x, *memory, dropout.clone())));
                x
            });
        }
        self.ln_f.forward(x)
    }
}

/// What a layer reads and changes.
type Flow = (Tensor, Memory, Dropout);

impl Attention {
    fn forward(&self, x: Tensor, own: &LayerConfig, sequences: &Sequences, memory: &mut Memory) -> Tensor {
        let [q, k, v] = [0, 1, 2].map(|part| self.c_attn.part(part).forward(x));
        let remembered = sequences.remember(own, memory, &[k, v].map(|x| x.transpose(1, 2)));
        let mix = |q: Tensor, seen: &[Tensor], options| {
            q.transpose(-3, -2).attention(seen[0], seen[1], options).transpose(-3, -2)
        };
        self.c_proj.forward(sequences.attend(own, q, &remembered, &mix))
    }
}
