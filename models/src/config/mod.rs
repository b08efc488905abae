//! A model's architecture, from the `config.json` of transformers 4 or 5.

pub(crate) mod common;
mod fields;
mod generation;
pub(crate) mod layer;
mod parse;
pub(crate) mod quantization;
pub(crate) mod rope;
#[cfg(test)]
mod tests;
pub(crate) mod window;

use std::{fmt, path::Path};

pub(crate) use fields::{Fields, read_text};
use serde_json::Value;
use shardstep::{Code, DType, Tree};

use self::{
    layer::{LayerConfig, Mixer, Norms},
    parse::TEXT_CONFIG,
    quantization::Quantization,
    rope::Rope,
};
use crate::{
    Result,
    nn::{Activation, Scheme, lora::AdapterGroup},
    weights::{names, tying},
};

/// The sizes and options of a decoder-only transformer.
#[derive(Clone, Debug, PartialEq, Tree)]
pub struct Config {
    /// The number of token ids.
    pub vocab: usize,
    /// The most tokens that a sequence may have.
    pub context: usize,
    /// The number of layers.
    pub layers: usize,
    /// The size of a hidden state.
    pub width: usize,
    /// Whether the embedding is also the output head.
    pub tied: bool,
    /// The `model_type` of the text model, and whether that is a part of a larger one.
    pub(crate) family: String,
    pub(crate) is_wrapped: bool,
    /// One for each layer. Any further layers repeat these.
    pub(crate) pattern: Vec<LayerConfig>,
    pub(crate) ropes: Vec<Rope>,
    pub(crate) norms: Norms,
    pub(crate) epsilon: f64,
    /// What is added to a norm's weight to give its gain.
    pub(crate) norm_offset: f64,
    pub(crate) activation: Activation,
    /// The id whose embedding starts as zeros, and learns nothing from being looked up.
    pub(crate) padding_id: Option<usize>,
    /// What the embeddings, each block's outputs and the logits are multiplied by.
    pub(crate) embedding_scale: f64,
    pub(crate) block_scale: f64,
    pub(crate) logit_scale: f64,
    pub(crate) logit_cap: Option<f64>,
    /// The number of ids and the width of a further embedding, which each layer has its own part of.
    pub(crate) layer_inputs: Option<(usize, usize)>,
    /// Whether each layer's output is multiplied by a stored number.
    pub(crate) scales_layers: bool,
    /// The weight of the loss that spreads the tokens over the experts.
    pub(crate) balancing: f64,
    /// How many layers past the last a checkpoint may store, which predict further tokens.
    pub(crate) further_layers: usize,
    /// The standard deviation of new, random weights.
    pub(crate) deviation: f64,
    pub(crate) quantization: Quantization,
    pub(crate) adapters: Vec<AdapterGroup>,
}

impl Config {
    /// The architecture of the checkpoint in a folder. That is what its `config.json` declares, except that a stored
    /// head which differs from the embedding is not tied to it, and that only weights which are stored so are quantised.
    pub fn read(folder: &Path) -> Result<Self> {
        let mut config = Config::declared(folder)?;
        config.tied = config.tied && !tying::has_own_head(folder);
        config.quantization.plain = config.quantization.held.and_then(|_| names::plain_matrices(folder));
        Ok(config)
    }

    /// What the `config.json` in a folder says, whichever weights lie beside it.
    pub fn declared(folder: &Path) -> Result<Self> {
        let Some(fields) = Fields::read(&folder.join("config.json"))? else {
            return Err(format!("{} has no config.json", folder.display()).into());
        };
        parse::config(&fields)
    }

    /// Has the matrices of a plain checkpoint's layers quantised to FP8 as they are loaded, with a scale for each row.
    pub fn with_fp8(mut self) -> Result<Self> {
        if self.is_gpt2() || self.quantization.stored.is_some() {
            let cause = if self.is_gpt2() {
                "that is not supported for gpt2"
            } else {
                "its config.json has a quantization_config already"
            };
            return Err(format!("cannot quantise the model to fp8: {cause}").into());
        }
        self.quantization.held = Some(Scheme::new(Code::E4M3, None));
        Ok(self)
    }

    /// Has any quantised weights widened as they are loaded, as training all of them needs.
    #[must_use]
    pub fn dequantized(mut self) -> Self {
        (self.quantization.held, self.quantization.plain) = (None, None);
        self
    }

    /// Whether a model of it has quantised weights.
    pub fn is_quantized(&self) -> bool {
        self.quantization.held.is_some()
    }

    /// Whether it is the text model of a checkpoint that also has others, such as one for images.
    pub fn is_multimodal(&self) -> bool {
        self.is_wrapped
    }

    /// How many experts a layer has, if any has some.
    pub fn experts(&self) -> Option<usize> {
        self.pattern.iter().find_map(|layer| Some(layer.experts?.count))
    }

    /// The weight of the loss that spreads the tokens over the experts, if training is to add one.
    pub fn balancing_loss(&self) -> Option<f64> {
        Some(self.balancing).filter(|&weight| weight > 0.0 && self.experts().is_some())
    }

    /// The most ranks that can share a layer's heads.
    pub fn most_head_parts(&self) -> usize {
        self.pattern
            .iter()
            .map(|layer| layer.mixer.heads().into_iter().fold(1, usize::max))
            .min()
            .unwrap_or(1)
    }

    pub(crate) fn layer(&self, index: usize) -> &LayerConfig {
        &self.pattern[index % self.pattern.len()]
    }

    pub(crate) fn is_gpt2(&self) -> bool {
        self.family == "gpt2"
    }
}

/// The sizes that decide the shapes of the weights, in words.
impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (&Config { vocab, layers, width, .. }, last) = (self, self.layer(self.layers.saturating_sub(1)));
        let size = match last.mixer {
            Mixer::Attention(heads) => heads.size,
            Mixer::Latent(sizes) => sizes.value,
            Mixer::Delta(delta) => delta.value,
        };
        let ([groups, group], hidden) =
            (last.mixer.heads(), last.experts.map(|experts| experts.hidden).or(last.hidden).unwrap_or(0));
        let heads = format!("{groups} groups of {group} heads of {size}");
        let experts = self.experts().map_or(String::new(), |experts| format!("{experts} experts and "));
        write!(f, "{layers} layers of width {width} and {hidden} with {experts}{heads}, and {vocab} ids")
    }
}

/// The type that `config.json` gives the weights, if it does.
pub(crate) fn declared_dtype(folder: &Path) -> Result<Option<DType>> {
    let Some(fields) = Fields::read(&folder.join("config.json"))? else { return Ok(None) };
    let is_stated = fields.get(fields.spelling("dtype", "torch_dtype")).is_some();
    let fields = fields.object(TEXT_CONFIG)?.filter(|_| !is_stated).unwrap_or(fields);
    let name = fields.spelling("dtype", "torch_dtype");
    match fields.text(name, Some("auto"))? {
        "auto" => Ok(None),
        "float64" => Ok(Some(DType::F64)),
        "float32" => Ok(Some(DType::F32)),
        "bfloat16" => Ok(Some(DType::BF16)),
        "float16" => Ok(Some(DType::F16)),
        _ => Err(fields.refuse(name, "which is not supported; give --dtype")),
    }
}

/// The ids that end a text: those of `generation_config.json`, or else those of `config.json`.
pub(crate) fn end_ids(folder: &Path) -> Result<Vec<u32>> {
    let id = |value: &Value| u32::try_from(value.as_u64()?).ok();
    let config = Fields::read(&folder.join("config.json"))?;
    let text = config.as_ref().map(|config| config.object(TEXT_CONFIG)).transpose()?.flatten();
    for fields in [Fields::read(&folder.join("generation_config.json"))?, config, text].into_iter().flatten()
    {
        if fields.get("eos_token_id").is_some() {
            return fields.read_as(
                "eos_token_id",
                None,
                "a token id or a list of them",
                |value| match value {
                    Value::Array(values) => values.iter().map(id).collect(),
                    value => Some(vec![id(value)?]),
                },
            );
        }
    }
    Ok(Vec::new())
}
