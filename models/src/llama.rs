//! The Llama family: Llama, Mixtral, Qwen2 and Qwen3.

use std::f64::consts::TAU;

use shardstep::{Tensor, Tree};

use crate::{
    config::{Config, LlamaOptions, Rope, RopeScaling},
    context::Context,
    nn::{Attention, Embedding, Experts, GatedMlp, Linear, RmsNorm, Rotary},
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
    mlp: Option<GatedMlp<T>>,
    block_sparse_moe: Option<Experts<T>>,
}

impl Llama {
    pub fn new(config: &Config, options: LlamaOptions) -> Self {
        let &Config { width, hidden, head_dim, activation, .. } = config;
        let norm = |width| RmsNorm::new(width, config.epsilon);
        let layer = |_| {
            let mut layer = Layer {
                input_layernorm: norm(width),
                self_attn: Attention::new(width, config.kv_heads, config.group, head_dim),
                post_attention_layernorm: norm(width),
                mlp: options.routing.is_none().then(|| GatedMlp::new(width, hidden, activation)),
                block_sparse_moe: options.routing.map(|routing| {
                    let mut experts =
                        Experts::new(width, hidden, routing.experts, routing.chosen, activation);
                    experts.jitter = routing.jitter;
                    experts
                }),
            };
            layer.self_attn.q_norm = options.qk_norm.then(|| norm(head_dim));
            layer.self_attn.k_norm = options.qk_norm.then(|| norm(head_dim));
            layer.visit(|path, linear: &mut Linear| {
                let has_bias = match path {
                    "self_attn.o_proj" => options.output_bias,
                    _ if path.starts_with("self_attn") => options.qkv_bias,
                    _ => options.mlp_bias,
                };
                linear.bias = linear.bias.filter(|_| has_bias);
            });
            layer
        };
        let mut embed_tokens = Embedding::new(config.vocab, width);
        embed_tokens.padding_id = options.padding_id;
        let layers = (0..config.layers).map(layer).collect();
        Llama { embed_tokens, layers, norm: norm(width), rope: options.rope, head_dim }
    }

    /// The last hidden state `[batch, t, width]` of `ids [batch, t]`.
    pub fn forward(&self, ids: Tensor, context: &mut Context) -> Tensor {
        let mut x = context.dropout.forward(self.embed_tokens.forward(ids));
        let (rotary, options) =
            (Rotary::new(self.frequencies(), context.positions, x.dtype()), context.options);
        let dispatch = context.dispatch.clone();
        for (index, layer) in self.layers.iter().enumerate() {
            x = context.in_layer(index, x, |mut x, cache, dropout| {
                let normed = layer.input_layernorm.forward(x);
                x += dropout.forward(layer.self_attn.forward(normed, Some(&rotary), cache, options));
                let normed = layer.post_attention_layernorm.forward(x);
                layer.mlp.iter().for_each(|mlp| x += dropout.forward(mlp.forward(normed)));
                if let Some(experts) = &layer.block_sparse_moe {
                    let answer = experts.dispatch(normed, dropout, &dispatch);
                    x += dropout.forward(answer);
                }
                x
            });
        }
        self.norm.forward(x)
    }

    fn frequencies(&self) -> Tensor {
        let plain = Rotary::frequencies(self.head_dim, self.rope.theta);
        match self.rope.scaling {
            RopeScaling::None => plain,
            RopeScaling::Linear { factor } => plain / factor,
            RopeScaling::Llama3 { factor, low, high, original_context } => {
                let turns = plain * (original_context / TAU);
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * plain / factor + kept * plain
            }
        }
    }
}
