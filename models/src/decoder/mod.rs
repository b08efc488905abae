//! The decoder that a [`Config`] describes, put together from the layers of [`nn`](crate::nn).

pub(crate) mod context;
pub(crate) mod gpt2;
mod layer;
pub(crate) mod memory;
pub(crate) mod paged;
mod rope;
pub(crate) mod sequences;

use std::f64::consts::FRAC_1_SQRT_2;

use shardstep::{Tensor, Tree, traced_once};

use self::{
    context::Context,
    layer::{Flow, Layer, Shared},
};
use crate::{
    config::{Config, layer::LayerConfig},
    nn::{Embedding, Linear, RmsNorm},
};

#[derive(Tree)]
pub(crate) struct Decoder<T = Tensor> {
    pub embed_tokens: Embedding<T>,
    #[tree(name = "")]
    layer_inputs: Option<LayerInputs<T>>,
    layers: Vec<Layer<T>>,
    norm: RmsNorm<T>,
}

/// Makes each layer's own embedding of a token, from its id and from its main embedding.
#[derive(Tree)]
struct LayerInputs<T = Tensor> {
    embed_tokens_per_layer: Embedding<T>,
    per_layer_model_projection: Linear<T>,
    per_layer_projection_norm: RmsNorm<T>,
}

impl Decoder {
    /// Layers of one kind start as the same tensors.
    pub fn new(config: &Config) -> Self {
        let mut layers: Vec<Layer> = Vec::new();
        for index in 0..config.layers {
            let twin = (0..index).find(|&other| config.layer(other) == config.layer(index));
            layers.push(
                twin.map_or_else(|| Layer::new(config, config.layer(index)), |twin| layers[twin].clone()),
            );
        }
        let table = |ids, width| {
            let mut table = Embedding::new(ids, width);
            table.padding_id = config.padding_id;
            table
        };
        let layer_inputs = config.layer_inputs.map(|(ids, size)| LayerInputs {
            embed_tokens_per_layer: table(ids, config.layers * size),
            per_layer_model_projection: Linear::new(config.width, config.layers * size).without_bias(),
            per_layer_projection_norm: config.norm(&[size]),
        });
        Decoder {
            embed_tokens: table(config.vocab, config.width),
            layer_inputs,
            layers,
            norm: config.norm(&[config.width]),
        }
    }

    /// The last hidden state `[batch, t, width]` of `ids [batch, t]`.
    pub fn forward(&self, config: &Config, ids: Tensor, context: &mut Context) -> Tensor {
        let (sequences, embedded) =
            (context.sequences, scaled(self.embed_tokens.forward(ids), config.embedding_scale));
        let inputs = self.layer_inputs.as_ref().map(|inputs| inputs.forward(config, ids, embedded));
        let rotaries = config
            .ropes
            .iter()
            .map(|rope| rope.rotary(sequences.positions, || sequences.lengths(), embedded.dtype()));
        let shared = Shared { config, sequences, dispatch: context.dispatch, rotaries: rotaries.collect() };
        let mut call =
            traced_once(|(layer, own, flow): (Layer, LayerConfig, Flow)| layer.forward(&own, &shared, flow));
        let (mut x, mut remembered) =
            (context.dropout.forward(embedded), vec![Vec::new(); self.layers.len()]);
        for (index, layer) in self.layers.iter().enumerate() {
            let (own, mut routing) = (config.layer(index), None);
            x = context.in_layer(index, x, |x, memory, dropout| {
                let flow = Flow {
                    x,
                    memory: *memory,
                    dropout: dropout.clone(),
                    remembered: own.lender().map_or(Vec::new(), |lender| remembered[lender].clone()),
                    own_input: inputs.map(|inputs| inputs.narrow(2, index, 1).squeeze(2)),
                    routing: None,
                };
                let flow = call((layer.clone(), *own, flow));
                (*memory, *dropout, remembered[index], routing) =
                    (flow.memory, flow.dropout, flow.remembered, flow.routing);
                flow.x
            });
            context.routings.extend(routing);
        }
        self.norm.forward(x)
    }
}

impl LayerInputs {
    /// `[batch, t, layers, size]`.
    fn forward(&self, config: &Config, ids: Tensor, embedded: Tensor) -> Tensor {
        let size = self.per_layer_projection_norm.weight.dim(0);
        let by_layer = |x: Tensor| x.reshape([ids.dim(0), ids.dim(1), config.layers.into(), size]);
        let own = scaled(self.embed_tokens_per_layer.forward(ids), (size.known().unwrap_or(1) as f64).sqrt());
        let projected = self.per_layer_model_projection.forward(embedded) / (config.width as f64).sqrt();
        (self.per_layer_projection_norm.forward(by_layer(projected)) + by_layer(own)) * FRAC_1_SQRT_2
    }
}

/// As in transformers, the scale is first rounded to the embedding's type.
fn scaled(embedded: Tensor, scale: f64) -> Tensor {
    if scale == 1.0 { embedded } else { embedded * Tensor::full([1], scale, embedded.dtype()) }
}
