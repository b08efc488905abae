//! From the fields of `config.json` to a [`Config`], refusing each option that would change transformers' result and
//! is not implemented.

use serde_json::{Map, Value};

use super::{
    Activation, Config, Family, Fields, Gpt2Options, LlamaOptions, Routing, rope::rope,
    window::check_full_attention,
};
use crate::{Result, hub::WEIGHTS};

const DEFAULT_DEVIATION: f64 = 0.02;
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
    check_full_attention(fields, model_type, config.layers, config.context)?;
    fields.unsupported_unless("quantization_config", Value::Null)?;
    fields.unsupported_unless("is_causal", true)?;
    fields.unsupported_unless("is_encoder_decoder", false)?;
    fields.unsupported_unless("per_layer_config", Map::new())?;
    // These two make transformers read other files.
    fields.unsupported_unless("configuration_files", Value::Array(Vec::new()))?;
    fields.unsupported_unless("transformers_weights", WEIGHTS)?;
    Ok(config)
}

fn gpt2(fields: &Fields) -> Result<Config> {
    fields.unsupported_unless("add_cross_attention", false)?;
    fields.unsupported_unless("pruned_heads", Map::new())?;
    // Transformers also takes Llama's names for these sizes.
    let aliases = [
        ("n_embd", "hidden_size"),
        ("n_head", "num_attention_heads"),
        ("n_layer", "num_hidden_layers"),
        ("n_positions", "max_position_embeddings"),
    ];
    let [n_embd, n_head, n_layer, n_positions] = aliases.map(|(name, alias)| fields.spelling(name, alias));
    let width = fields.count(n_embd, None, MAX_WIDTH)?;
    let heads = fields.count(n_head, None, MAX_HEADS)?;
    if width % heads != 0 {
        return Err(fields.refuse(n_head, format_args!("which does not divide {n_embd} ({width})")));
    }
    aliases.iter().try_for_each(|(name, alias)| fields.check_alias(name, alias))?;
    Ok(Config {
        vocab: fields.count("vocab_size", None, MAX_INDEX)?,
        context: fields.count(n_positions, Some(1024), MAX_INDEX)?,
        layers: fields.count(n_layer, None, MAX_LAYERS)?,
        width,
        hidden: fields.count("n_inner", Some(4 * width), MAX_WIDTH)?,
        kv_heads: heads,
        group: 1,
        head_dim: width / heads,
        epsilon: fields.positive("layer_norm_epsilon", Some(1e-5))?,
        activation: activation(fields, "activation_function", "gelu_new")?,
        tied: fields.flag("tie_word_embeddings", true)?,
        deviation: deviation(fields)?,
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
    let default_kv_heads = match model_type {
        "mixtral" => 8,
        "qwen2" | "qwen3" if !fields.is_stated("num_key_value_heads") => heads.min(32),
        _ => heads,
    };
    let kv_heads = fields.count("num_key_value_heads", Some(default_kv_heads), MAX_HEADS)?;
    if heads % kv_heads != 0 {
        let problem = format!("which does not divide num_attention_heads ({heads})");
        return Err(fields.refuse("num_key_value_heads", problem));
    }
    let head_dim =
        fields.count("head_dim", Some(if model_type == "qwen3" { 128 } else { width / heads }), MAX_HEADS)?;
    if head_dim == 0 || head_dim % 2 != 0 {
        return Err(fields.refuse("head_dim", format_args!("so heads have size {head_dim}; it must be even")));
    }
    let attention_bias = !is_mixtral && fields.flag("attention_bias", false)?;
    let (default_context, default_epsilon, default_theta) = match model_type {
        "llama" => (2048, 1e-6, 1e4),
        "mixtral" => (131_072, 1e-5, 1e6),
        _ => (32768, 1e-6, 1e4),
    };
    let vocab = fields.count("vocab_size", None, MAX_INDEX)?;
    let context = fields.count("max_position_embeddings", Some(default_context), MAX_INDEX)?;
    Ok(Config {
        vocab,
        context,
        layers,
        width,
        hidden: fields.count("intermediate_size", None, MAX_WIDTH)?,
        kv_heads,
        group: heads / kv_heads,
        head_dim,
        epsilon: fields.positive("rms_norm_eps", Some(default_epsilon))?,
        activation: activation(fields, "hidden_act", "silu")?,
        tied: fields.flag("tie_word_embeddings", false)?,
        deviation: deviation(fields)?,
        family: Family::Llama(LlamaOptions {
            rope: rope(fields, default_theta, context)?,
            padding_id: padding_id(fields, vocab)?,
            qkv_bias: model_type == "qwen2" || attention_bias,
            output_bias: model_type != "qwen2" && attention_bias,
            mlp_bias: model_type == "llama" && fields.flag("mlp_bias", false)?,
            qk_norm: model_type == "qwen3",
            routing: is_mixtral.then(|| routing(fields)).transpose()?,
        }),
    })
}

fn routing(fields: &Fields) -> Result<Routing> {
    fields.check_alias("num_local_experts", "num_experts")?;
    let experts = fields.count(fields.spelling("num_local_experts", "num_experts"), Some(8), MAX_EXPERTS)?;
    Ok(Routing {
        experts,
        chosen: fields.count("num_experts_per_tok", Some(2.min(experts)), experts.min(MAX_CHOSEN))?,
        jitter: fields.non_negative("router_jitter_noise", 0.0)?,
        has_balancing_loss: fields.flag("output_router_logits", false)?
            && fields.non_negative("router_aux_loss_coef", 0.001)? > 0.0,
    })
}

/// As in transformers, 0 stands for the default.
fn deviation(fields: &Fields) -> Result<f64> {
    let deviation = fields.non_negative("initializer_range", 0.0)?;
    Ok(if deviation > 0.0 { deviation } else { DEFAULT_DEVIATION })
}

/// A negative id counts from the end, as in PyTorch's `Embedding`.
fn padding_id(fields: &Fields, vocab: usize) -> Result<Option<usize>> {
    fields.read_as("pad_token_id", Some(None), "a token id", |value| {
        let id = value.as_i64()?;
        let id = if id < 0 { id + vocab as i64 } else { id };
        Some(usize::try_from(id).ok().filter(|&id| id < vocab))
    })
}

/// Classifiers and models with code of their own reuse a `model_type`, but compute something else. Any other name
/// of a class, such as the one that a wrapper gave it, means nothing.
fn check_architectures(fields: &Fields, model_type: &str) -> Result {
    let has_own_code = fields.get("auto_map").is_some_and(|map| map.get("AutoModelForCausalLM").is_some());
    let classes = fields.get("architectures").and_then(Value::as_array).into_iter().flatten();
    for class in classes.filter_map(Value::as_str).map(str::to_lowercase) {
        if class.ends_with("classification") || class.ends_with("questionanswering") {
            return Err(
                fields.refuse("architectures", format_args!("which is not the {model_type} language model"))
            );
        }
        let task = class.strip_prefix("fsdp").unwrap_or(&class).strip_prefix(model_type);
        if has_own_code && !matches!(task, Some("forcausallm" | "lmheadmodel" | "model")) {
            return Err(fields
                .refuse("architectures", "which has code of its own in auto_map; that is not supported"));
        }
    }
    Ok(())
}

fn activation(fields: &Fields, name: &str, default: &str) -> Result<Activation> {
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
