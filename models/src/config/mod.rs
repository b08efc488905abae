//! A model's architecture, from the `config.json` of transformers 4 or 5.

mod fields;
#[cfg(test)]
mod tests;

use std::path::Path;

pub(crate) use fields::{Fields, read_text};
use serde_json::{Map, Value};
use shardstep::{DType, Tree};

use crate::Result;

const MAX_LAYERS: usize = 1024;
const MAX_HEADS: usize = 4096;
const MAX_EXPERTS: usize = 4096;
const MAX_CHOSEN: usize = 64;
const MAX_WIDTH: usize = 1 << 20;
/// Up to here, `f32` holds every token id and position exactly.
const MAX_INDEX: usize = 1 << 24;

/// The sizes and options of a decoder-only transformer.
// Hidden, or the public pages of `Tree` and its kin would list it.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub struct Config {
    /// The number of token ids.
    pub vocab: usize,
    /// The most tokens that a sequence may have.
    pub context: usize,
    pub(crate) layers: usize,
    pub(crate) width: usize,
    /// The width inside each MLP.
    pub(crate) hidden: usize,
    pub(crate) kv_heads: usize,
    /// How many query heads share each key-value head.
    pub(crate) group: usize,
    pub(crate) head_dim: usize,
    pub(crate) epsilon: f64,
    pub(crate) activation: Activation,
    /// Whether the embedding is also the output head.
    pub(crate) tied: bool,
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

#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub(crate) enum Activation {
    Gelu,
    GeluTanh,
    Relu,
    Silu,
}

impl Config {
    /// Reads the `config.json` in a folder.
    pub fn read(folder: &Path) -> Result<Self> {
        let fields = Fields::read(&folder.join("config.json"))?;
        Self::from_fields(&fields.ok_or_else(|| format!("{} has no config.json", folder.display()))?)
    }

    /// The sizes that decide the shapes of the weights, in words.
    pub fn sizes(&self) -> String {
        let &Config { vocab, layers, width, hidden, kv_heads, group, head_dim, .. } = self;
        let heads = format!("{kv_heads} groups of {group} heads of {head_dim}");
        let experts =
            self.routing().map_or(String::new(), |routing| format!("{} experts and ", routing.experts));
        format!("{layers} layers of width {width} and {hidden} with {experts}{heads}, and {vocab} ids")
    }

    pub(crate) fn routing(&self) -> Option<Routing> {
        if let Family::Llama(options) = self.family { options.routing } else { None }
    }

    fn from_fields(fields: &Fields) -> Result<Self> {
        let model_type = fields.text("model_type", None)?;
        let config = match model_type {
            "gpt2" => gpt2(fields)?,
            "llama" | "mixtral" | "qwen2" | "qwen3" => llama(fields, model_type)?,
            _ => {
                return Err(fields
                    .refuse("model_type", "but only gpt2, llama, mixtral, qwen2 and qwen3 are supported"));
            }
        };
        check_architectures(fields, model_type)?;
        fields.unsupported_unless("quantization_config", Value::Null)?;
        fields.unsupported_unless("add_cross_attention", false)?;
        fields.unsupported_unless("is_causal", true)?;
        fields.unsupported_unless("pruned_heads", Map::new())?;
        Ok(config)
    }
}

fn gpt2(fields: &Fields) -> Result<Config> {
    let width = fields.count("n_embd", None, MAX_WIDTH)?;
    let heads = fields.count("n_head", None, MAX_HEADS)?;
    if width % heads != 0 {
        return Err(fields.refuse("n_head", format_args!("which does not divide n_embd ({width})")));
    }
    Ok(Config {
        vocab: fields.count("vocab_size", None, MAX_INDEX)?,
        context: fields.count("n_positions", Some(1024), MAX_INDEX)?,
        layers: fields.count("n_layer", None, MAX_LAYERS)?,
        width,
        hidden: fields.count("n_inner", Some(4 * width), MAX_WIDTH)?,
        kv_heads: heads,
        group: 1,
        head_dim: width / heads,
        epsilon: fields.positive("layer_norm_epsilon", Some(1e-5))?,
        activation: activation(fields, "activation_function", "gelu_new")?,
        tied: fields.flag("tie_word_embeddings", true)?,
        family: Family::Gpt2(Gpt2Options {
            scale_by_head_dim: fields.flag("scale_attn_weights", true)?,
            scale_by_layer: fields.flag("scale_attn_by_inverse_layer_idx", false)?,
        }),
    })
}

fn llama(fields: &Fields, model_type: &str) -> Result<Config> {
    let width = fields.count("hidden_size", None, MAX_WIDTH)?;
    let layers = fields.count("num_hidden_layers", None, MAX_LAYERS)?;
    let heads = fields.count("num_attention_heads", None, MAX_HEADS)?;
    let is_mixtral = model_type == "mixtral";
    let kv_heads =
        fields.count("num_key_value_heads", Some(if is_mixtral { 8 } else { heads }), MAX_HEADS)?;
    if heads % kv_heads != 0 {
        let problem = format!("which does not divide num_attention_heads ({heads})");
        return Err(fields.refuse("num_key_value_heads", problem));
    }
    let head_dim = fields.count("head_dim", Some(width / heads), MAX_HEADS)?;
    if head_dim == 0 || head_dim % 2 != 0 {
        return Err(fields.refuse("head_dim", format_args!("so heads have size {head_dim}; it must be even")));
    }
    check_full_attention(fields, model_type, layers)?;
    let attention_bias = !is_mixtral && fields.flag("attention_bias", false)?;
    let (default_context, default_epsilon, default_theta) = match model_type {
        "llama" => (2048, 1e-6, 1e4),
        "mixtral" => (131_072, 1e-5, 1e6),
        _ => (32768, 1e-6, 1e4),
    };
    Ok(Config {
        vocab: fields.count("vocab_size", None, MAX_INDEX)?,
        context: fields.count("max_position_embeddings", Some(default_context), MAX_INDEX)?,
        layers,
        width,
        hidden: fields.count("intermediate_size", None, MAX_WIDTH)?,
        kv_heads,
        group: heads / kv_heads,
        head_dim,
        epsilon: fields.positive("rms_norm_eps", Some(default_epsilon))?,
        activation: activation(fields, "hidden_act", "silu")?,
        tied: fields.flag("tie_word_embeddings", false)?,
        family: Family::Llama(LlamaOptions {
            rope: rope(fields, default_theta)?,
            qkv_bias: model_type == "qwen2" || attention_bias,
            output_bias: model_type != "qwen2" && attention_bias,
            mlp_bias: model_type == "llama" && fields.flag("mlp_bias", false)?,
            qk_norm: model_type == "qwen3",
            routing: is_mixtral.then(|| routing(fields)).transpose()?,
        }),
    })
}

fn routing(fields: &Fields) -> Result<Routing> {
    // That would add a loss that balances the experts.
    fields.unsupported_unless("output_router_logits", false)?;
    let experts = fields.count("num_local_experts", Some(8), MAX_EXPERTS)?;
    Ok(Routing {
        experts,
        chosen: fields.count("num_experts_per_tok", Some(2.min(experts)), experts.min(MAX_CHOSEN))?,
    })
}

/// Classifiers and models with code of their own reuse a `model_type`, but compute something else.
fn check_architectures(fields: &Fields, model_type: &str) -> Result {
    let generates_text = |class: &Value| {
        let class = class.as_str().unwrap_or_default().to_lowercase();
        matches!(class.strip_prefix(model_type), Some("forcausallm" | "lmheadmodel" | "model"))
    };
    match fields.get("architectures") {
        Some(classes) if !classes.as_array().is_some_and(|classes| classes.iter().all(generates_text)) => {
            Err(fields.refuse("architectures", format_args!("which is not the {model_type} language model")))
        }
        _ => Ok(()),
    }
}

fn check_full_attention(fields: &Fields, model_type: &str, layers: usize) -> Result {
    fields.unsupported_unless("layer_types", vec!["full_attention"; layers])?;
    fields.unsupported_unless("dual_chunk_attention_config", Value::Null)?;
    fields.unsupported_unless("attention_chunk_size", Value::Null)?;
    // Qwen configs state a window even when it is turned off.
    if !model_type.starts_with("qwen") {
        fields.unsupported_unless("sliding_window", Value::Null)
    } else {
        fields.unsupported_unless("use_sliding_window", false)
    }
}

fn activation(fields: &Fields, name: &str, default: &str) -> Result<Activation> {
    match fields.text(name, Some(default))? {
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        "relu" => Ok(Activation::Relu),
        "silu" | "swish" => Ok(Activation::Silu),
        _ => Err(fields.refuse(name, "but only silu, relu, gelu and gelu_new are supported")),
    }
}

fn rope(fields: &Fields, default_theta: f64) -> Result<Rope> {
    fields.unsupported_unless("partial_rotary_factor", 1)?;
    let theta = fields.positive("rope_theta", Some(default_theta))?;
    let rope = match (fields.object("rope_scaling")?, fields.object("rope_parameters")?) {
        (None, None) => return Ok(Rope { theta, scaling: RopeScaling::None }),
        (Some(_), Some(_)) if fields.get("rope_scaling") != fields.get("rope_parameters") => {
            return Err(fields.refuse("rope_scaling", "which differs from rope_parameters; keep one of them"));
        }
        (Some(rope), _) | (_, Some(rope)) => rope,
    };
    rope.unsupported_unless("partial_rotary_factor", 1)?;
    Ok(Rope { theta: rope.positive("rope_theta", Some(theta))?, scaling: rope_scaling(&rope)? })
}

fn rope_scaling(rope: &Fields) -> Result<RopeScaling> {
    let name =
        if rope.get("rope_type").is_none() && rope.get("type").is_some() { "type" } else { "rope_type" };
    match rope.text(name, rope.get("factor").is_none().then_some("default"))? {
        "default" => Ok(RopeScaling::None),
        "linear" => Ok(RopeScaling::Linear { factor: rope.positive("factor", None)? }),
        "llama3" => {
            let (low, high) =
                (rope.positive("low_freq_factor", None)?, rope.positive("high_freq_factor", None)?);
            if high <= low {
                return Err(
                    rope.refuse("high_freq_factor", format_args!("but must exceed low_freq_factor ({low})"))
                );
            }
            let original_context = rope.positive("original_max_position_embeddings", None)?;
            Ok(RopeScaling::Llama3 { factor: rope.positive("factor", None)?, low, high, original_context })
        }
        _ => Err(rope.refuse(name, "but only default, linear and llama3 are supported")),
    }
}

/// The type in which `config.json` says that the weights are stored; `f32` if it does not say.
pub fn stored_dtype(folder: &Path) -> Result<DType> {
    let Some(fields) = Fields::read(&folder.join("config.json"))? else { return Ok(DType::F32) };
    let name = if fields.get("dtype").is_some() { "dtype" } else { "torch_dtype" };
    match fields.text(name, Some("float32"))? {
        "float32" => Ok(DType::F32),
        "bfloat16" => Ok(DType::BF16),
        "float16" => Ok(DType::F16),
        _ => Err(fields.refuse(name, "which is not supported; give --dtype")),
    }
}

/// The ids that end a text: those of `generation_config.json`, or else those of `config.json`.
pub fn end_ids(folder: &Path) -> Result<Vec<u32>> {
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
