//! The fields that most families share, as Llama has them.

use super::{
    Config, Fields,
    layer::{ExpertsConfig, Heads, LayerConfig, Norms},
    quantization::Quantization,
};
use crate::{Result, nn::Activation};

const DEFAULT_DEVIATION: f64 = 0.02;
pub(crate) const MAX_LAYERS: usize = 1024;
pub(crate) const MAX_HEADS: usize = 4096;
pub(crate) const MAX_EXPERTS: usize = 4096;
const MAX_CHOSEN: usize = 64;
pub(crate) const MAX_WIDTH: usize = 1 << 20;
/// Up to here, `f32` holds every token id and position exactly.
pub(crate) const MAX_INDEX: usize = 1 << 24;

impl Config {
    /// A model with one kind of `layer`, and nothing unusual.
    pub(crate) fn plain(
        [vocab, context, layers, width]: [usize; 4],
        layer: LayerConfig,
        fields: &Fields,
    ) -> Result<Config> {
        let deviation = fields.non_negative("initializer_range", 0.0)?;
        Ok(Config {
            vocab,
            context,
            layers,
            width,
            tied: fields.flag("tie_word_embeddings", false)?,
            family: String::new(),
            is_wrapped: false,
            pattern: vec![layer; layers],
            ropes: Vec::new(),
            norms: Norms::Before,
            epsilon: 0.0,
            norm_offset: 0.0,
            activation: Activation::Silu,
            padding_id: None,
            embedding_scale: 1.0,
            block_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
            layer_inputs: None,
            scales_layers: false,
            balancing: 0.0,
            further_layers: fields.whole("num_nextn_predict_layers", 0, MAX_LAYERS)?,
            // As in transformers, 0 stands for the default.
            deviation: if deviation > 0.0 { deviation } else { DEFAULT_DEVIATION },
            quantization: Quantization::default(),
            adapters: Vec::new(),
        })
    }

    /// Llama's form, but for its rotary embedding, with the biases that `attention_bias` gives.
    pub(crate) fn usual(fields: &Fields) -> Result<Config> {
        let width = fields.count("hidden_size", None, MAX_WIDTH)?;
        let layers = fields.count("num_hidden_layers", None, MAX_LAYERS)?;
        let heads = fields.count("num_attention_heads", None, MAX_HEADS)?;
        let key_heads = fields.count("num_key_value_heads", Some(heads), MAX_HEADS)?;
        if heads % key_heads != 0 {
            let problem = format!("which does not divide num_attention_heads ({heads})");
            return Err(fields.refuse("num_key_value_heads", problem));
        }
        let size = fields.count("head_dim", Some(width / heads), MAX_HEADS)?;
        if size == 0 || size % 2 != 0 {
            return Err(fields.refuse("head_dim", format_args!("so heads have size {size}; it must be even")));
        }
        let bias = fields.flag("attention_bias", false)?;
        let heads = Heads {
            key_heads,
            group: heads / key_heads,
            size,
            qkv_bias: bias,
            output_bias: bias,
            ..Heads::default()
        };
        let vocab = fields.count("vocab_size", None, MAX_INDEX)?;
        let context = fields.count("max_position_embeddings", Some(2048), MAX_INDEX)?;
        let layer = LayerConfig::new(heads, Some(fields.count("intermediate_size", None, MAX_WIDTH)?));
        Ok(Config {
            epsilon: fields.positive("rms_norm_eps", Some(1e-6))?,
            activation: activation(fields, "hidden_act", "silu")?,
            padding_id: padding_id(fields, vocab)?,
            ..Config::plain([vocab, context, layers, width], layer, fields)?
        })
    }

    /// Changes the attention of each layer.
    pub(crate) fn change_heads(&mut self, change: impl Fn(&mut Heads)) {
        self.pattern.iter_mut().for_each(|layer| layer.change_heads(&change));
    }

    /// Gives each layer that `has_experts` these in the place of its MLP, and reads the weight of their balancing loss.
    pub(crate) fn add_experts(
        &mut self,
        fields: &Fields,
        experts: ExpertsConfig,
        has_experts: impl Fn(usize) -> bool,
    ) -> Result {
        for (_, layer) in self.pattern.iter_mut().enumerate().filter(|(index, _)| has_experts(*index)) {
            (layer.hidden, layer.experts) = (None, Some(experts));
        }
        if fields.flag("output_router_logits", false)? {
            self.balancing = fields.non_negative("router_aux_loss_coef", 0.001)?;
        }
        Ok(())
    }
}

/// Mixtral's kind of experts. Their number is under either of two names, and the last two name their choices and their size.
pub(crate) fn experts(fields: &Fields, [count, alias, chosen, hidden]: [&str; 4]) -> Result<ExpertsConfig> {
    fields.check_alias(count, alias)?;
    let count = fields.count(fields.spelling(count, alias), None, MAX_EXPERTS)?;
    let chosen = fields.count(chosen, None, count.min(MAX_CHOSEN))?;
    Ok(ExpertsConfig {
        count,
        chosen,
        hidden: fields.count(hidden, None, MAX_WIDTH)?,
        ..ExpertsConfig::default()
    })
}

/// A negative id counts from the end, as in PyTorch's `Embedding`.
fn padding_id(fields: &Fields, vocab: usize) -> Result<Option<usize>> {
    fields.read_as("pad_token_id", Some(None), "a token id", |value| {
        let id = value.as_i64()?;
        let id = if id < 0 { id + vocab as i64 } else { id };
        Some(usize::try_from(id).ok().filter(|&id| id < vocab))
    })
}

pub(crate) fn activation(fields: &Fields, name: &str, default: &str) -> Result<Activation> {
    match fields.text(name, Some(default))? {
        "gelu" | "gelu_python" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_accurate" | "gelu_pytorch_tanh" | "gelu_python_tanh" => {
            Ok(Activation::GeluTanh)
        }
        "relu" => Ok(Activation::Relu),
        "silu" | "swish" => Ok(Activation::Silu),
        _ => Err(fields.refuse(name, "but only silu, relu, gelu and gelu_new are supported")),
    }
}
