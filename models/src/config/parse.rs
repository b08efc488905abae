//! From the fields of `config.json` to a [`Config`], refusing every option that is not implemented.

use serde_json::{Map, Value};

use super::{Activation, Config, Family, Fields, Gpt2Options, LlamaOptions, Rope, RopeScaling, Routing};
use crate::Result;

const MAX_LAYERS: usize = 1024;
const MAX_HEADS: usize = 4096;
const MAX_EXPERTS: usize = 4096;
const MAX_CHOSEN: usize = 64;
const MAX_WIDTH: usize = 1 << 20;
/// Up to here, `f32` holds every token id and position exactly.
const MAX_INDEX: usize = 1 << 24;

pub(super) fn config(fields: &Fields) -> Result<Config> {
    let model_type = fields.text("model_type", None)?;
    let config = match model_type {
        "gpt2" => gpt2(fields)?,
        "llama" | "mixtral" | "qwen2" | "qwen3" => llama(fields, model_type)?,
        _ => {
            return Err(
                fields.refuse("model_type", "but only gpt2, llama, mixtral, qwen2 and qwen3 are supported")
            );
        }
    };
    check_architectures(fields, model_type)?;
    fields.unsupported_unless("quantization_config", Value::Null)?;
    fields.unsupported_unless("add_cross_attention", false)?;
    fields.unsupported_unless("is_causal", true)?;
    fields.unsupported_unless("pruned_heads", Map::new())?;
    Ok(config)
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
    let head_dim =
        fields.count("head_dim", Some(if model_type == "qwen3" { 128 } else { width / heads }), MAX_HEADS)?;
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
