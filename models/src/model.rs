//! A language model of any supported family.

use shardstep::{Array, DType, Tensor, Tree};

use crate::{
    config::Config,
    decoder::{Decoder, context::Context, gpt2::Gpt2},
    nn::{Buffer, Embedding, Linear, Lora, widened},
    weights::names,
};

/// A decoder-only transformer and its output head, as a tree with the paths of a Llama's checkpoint, or else of GPT-2's.
///
/// It is made of the layers of [`nn`](crate::nn), so [`Tree::visit`] finds and changes those. In plans, and for
/// [`Step::recompute`](shardstep::Step::recompute), its layers have the scopes `layers.0` and so on.
#[derive(Tree)]
pub struct Model<T = Tensor> {
    pub(crate) config: Config,
    #[tree(name = "")]
    body: Body<T>,
    /// `None` where the embedding is the head.
    lm_head: Option<Linear<T>>,
}

/// The fields have the names that begin those of the stored weights.
#[derive(Tree)]
enum Body<T = Tensor> {
    Gpt2 { transformer: Gpt2<T> },
    Decoder { model: Decoder<T> },
}

impl<T> Model<T> {
    /// Its sizes and options.
    pub fn config(&self) -> &Config {
        &self.config
    }

    fn embedding(&self) -> &Embedding<T> {
        match &self.body {
            Body::Gpt2 { transformer } => &transformer.wte,
            Body::Decoder { model } => &model.embed_tokens,
        }
    }
}

impl Model<Array> {
    /// The type that it computes in, which is that of its embedding.
    pub fn dtype(&self) -> DType {
        self.embedding().weight.dtype()
    }
}

impl Model {
    /// For a constructor, a model with random weights of type `dtype`, drawn as transformers draws them.
    pub fn new(config: &Config, dtype: DType) -> Self {
        let mut model = Model::blank(config, DType::F32).map_tensors(|path, old| {
            // Each of GPT-2's layers adds to the hidden state twice, and all together start as large as one would.
            let shrinking = if path.ends_with(".c_proj.weight") { 2.0 * config.layers as f64 } else { 1.0 };
            let is_matrix =
                path.ends_with(".weight") && !path.ends_with("norm.weight") && old.dtype().is_float();
            match old.shape() {
                shape if path.ends_with(".bias") => Tensor::zeros(shape, old.dtype()),
                shape if is_matrix && shape.len() > 1 => {
                    Tensor::randn(shape) * (config.deviation / shrinking.sqrt())
                }
                _ => old,
            }
        });
        model.visit(|_, layer: &mut Linear| {
            layer.quantized.iter_mut().for_each(|own| own.randomize(&mut layer.weight, config.deviation))
        });
        model.visit(|_, table: &mut Embedding| {
            *table = table.padding_id.into_iter().fold(table.clone(), Embedding::padded)
        });
        model.cast(dtype)
    }

    /// The same with values that mean nothing, for a constructor that is only loaded or planned. That is quicker.
    pub fn blank(config: &Config, dtype: DType) -> Self {
        let body = match config.is_gpt2() {
            true => Body::Gpt2 { transformer: Gpt2::new(config) },
            false => Body::Decoder { model: Decoder::new(config) },
        };
        let lm_head = (!config.tied).then(|| Linear::new(config.width, config.vocab).without_bias());
        let mut model = Model { config: config.clone(), body, lm_head };
        model.visit(|path, layer: &mut Linear| {
            if let Some(scheme) = config.quantization.held.filter(|_| names::is_quantized(config, path)) {
                *layer = layer.clone().quantized(scheme);
            }
        });
        Lora::of_groups(&model, &config.adapters).attached(&model).0.cast(dtype)
    }

    /// The model that computes in `dtype`. Its integers and its [buffers](Buffer) stay as they are.
    #[must_use]
    pub fn cast(&self, dtype: DType) -> Self {
        let mut buffers = Vec::new();
        self.map_tensors(|_, tensor| tensor).visit(|path, _: &mut Buffer| buffers.push(path.to_owned()));
        let stays =
            |path: &str, tensor: Tensor| !tensor.dtype().is_float() || buffers.iter().any(|own| own == path);
        self.map_tensors(|path, tensor| if stays(path, tensor) { tensor } else { tensor.cast(dtype) })
    }

    /// The logits `[batch, t, vocab]` for the token after each of `ids [batch, t]`.
    pub fn logits(&self, ids: Tensor) -> Tensor {
        self.pass(ids).logits()
    }

    /// The logits `[.., vocab]` of any last `hidden` states `[.., width]`.
    pub fn head(&self, hidden: Tensor) -> Tensor {
        let &Config { logit_scale, logit_cap, .. } = &self.config;
        let logits = self
            .lm_head
            .as_ref()
            .map_or_else(|| self.embedding().logits(hidden), |head| head.forward(hidden));
        let logits = if logit_scale == 1.0 { logits } else { logits * logit_scale };
        logit_cap.map_or(logits, |cap| ((widened(logits) * cap.recip()).tanh() * cap).cast(logits.dtype()))
    }

    pub(crate) fn hidden(&self, ids: Tensor, context: &mut Context) -> Tensor {
        match &self.body {
            Body::Gpt2 { transformer } => transformer.forward(&self.config, ids, context),
            Body::Decoder { model } => model.forward(&self.config, ids, context),
        }
    }
}
