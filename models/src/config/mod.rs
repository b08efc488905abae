//! A model's architecture, from the `config.json` of transformers 4 or 5.

mod fields;
mod parse;
mod rope;
#[cfg(test)]
mod tests;
mod window;

use std::{fmt, path::Path};

pub(crate) use fields::{Fields, read_text};
use serde_json::Value;
use shardstep::{DType, Tree};

use crate::{Result, hub, nn::Activation, tying};

/// The sizes and options of a decoder-only transformer.
#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub struct Config {
    /// The number of token ids.
    pub vocab: usize,
    /// The most tokens that a sequence may have.
    pub context: usize,
    /// The number of layers.
    pub layers: usize,
    /// The size of a hidden state.
    pub width: usize,
    /// The width inside each MLP.
    pub(crate) hidden: usize,
    pub(crate) kv_heads: usize,
    /// How many query heads share each key-value head.
    pub(crate) group: usize,
    pub(crate) head_dim: usize,
    pub(crate) epsilon: f64,
    pub(crate) activation: Activation,
    /// Whether the embedding is also the output head.
    pub tied: bool,
    /// The standard deviation of new, random weights.
    pub(crate) deviation: f64,
    pub(crate) family: Family,
}

/// What one family of models has and the other lacks.
#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub(crate) enum Family {
    Gpt2(Gpt2Options),
    Llama(LlamaOptions),
}

#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub(crate) struct Gpt2Options {
    pub scale_by_head_dim: bool,
    pub scale_by_layer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub(crate) struct LlamaOptions {
    pub rope: Rope,
    /// The id whose embedding starts as zeros, and learns nothing from being looked up.
    pub padding_id: Option<usize>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub qk_norm: bool,
    pub routing: Option<Routing>,
}

/// Each layer has several MLPs, of which a token passes through a few.
#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub(crate) struct Routing {
    pub experts: usize,
    pub chosen: usize,
    /// In training, the layer's input is multiplied by uniform noise that is at most this far from 1.
    pub jitter: f64,
    /// Whether training is to add a loss that spreads the tokens over the experts.
    pub has_balancing_loss: bool,
}

/// The frequencies of the rotary position embedding.
#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub(crate) struct Rope {
    pub theta: f64,
    pub scaling: RopeScaling,
}

#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub(crate) enum RopeScaling {
    None,
    /// Every frequency is divided by `factor`.
    Linear {
        factor: f64,
    },
    /// Frequencies that turn fewer than `low` times in the original context are divided by `factor`,
    /// those that turn more than `high` times are kept, and those between are blended.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original_context: f64,
    },
}

impl Config {
    /// The architecture of the checkpoint in a folder. That is what its `config.json` declares, except that a stored
    /// head which differs from the embedding is not tied to it.
    pub fn read(folder: &Path) -> Result<Self> {
        hub::refuse_adapter(folder)?;
        let config = Config::declared(folder)?;
        Ok(Config { tied: config.tied && !tying::has_own_head(folder)?, ..config })
    }

    /// What the `config.json` in a folder says, whichever weights lie beside it.
    pub fn declared(folder: &Path) -> Result<Self> {
        let Some(fields) = Fields::read(&folder.join("config.json"))? else {
            hub::refuse_adapter(folder)?;
            return Err(format!("{} has no config.json", folder.display()).into());
        };
        parse::config(&fields)
    }

    /// Refuses the options that change only training, and that no pass honours.
    pub fn check_training(&self) -> Result {
        if self.routing().is_some_and(|routing| routing.has_balancing_loss) {
            return Err(
                "config.json: output_router_logits is true, which adds a loss that balances the experts; \
                        that is not supported, so set it to false to train without one"
                    .into(),
            );
        }
        Ok(())
    }

    /// How many experts each layer has, if it has any.
    pub fn experts(&self) -> Option<usize> {
        self.routing().map(|routing| routing.experts)
    }

    pub(crate) fn routing(&self) -> Option<Routing> {
        if let Family::Llama(options) = self.family { options.routing } else { None }
    }
}

/// The sizes that decide the shapes of the weights, in words.
impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let &Config { vocab, layers, width, hidden, kv_heads, group, head_dim, .. } = self;
        let heads = format!("{kv_heads} groups of {group} heads of {head_dim}");
        let experts = self.experts().map_or(String::new(), |experts| format!("{experts} experts and "));
        write!(f, "{layers} layers of width {width} and {hidden} with {experts}{heads}, and {vocab} ids")
    }
}

/// The type that `config.json` gives the weights, if it does.
pub(crate) fn declared_dtype(folder: &Path) -> Result<Option<DType>> {
    let Some(fields) = Fields::read(&folder.join("config.json"))? else { return Ok(None) };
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
    for file in ["generation_config.json", "config.json"] {
        if let Some(fields) = Fields::read(&folder.join(file))?
            && fields.get("eos_token_id").is_some()
        {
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
