//! The fields of `config.json` that keep a token from attending to some of those before it.

use serde_json::Value;

use super::Fields;
use crate::Result;

const QWEN_WINDOW: u64 = 4096;
const QWEN_FULL_LAYERS: u64 = 28;

/// Refuses a model in which any layer sees less than the whole `context`.
pub(super) fn check_full_attention(
    fields: &Fields,
    model_type: &str,
    layers: usize,
    context: usize,
) -> Result {
    let number = |name| fields.read_as(name, Some(None), "a whole number", |value| value.as_u64().map(Some));
    let is_qwen = model_type.starts_with("qwen");
    // Qwen configs state a window even when it is turned off.
    let window = match is_qwen {
        true if !fields.flag("use_sliding_window", false)? => None,
        true if !fields.is_stated("sliding_window") => Some(QWEN_WINDOW),
        _ => number("sliding_window")?,
    };
    let expected = format!("a list of {layers} strings");
    let stated = fields.read_as("layer_types", Some(None), expected, |value| {
        let types = value.as_array().filter(|types| types.len() == layers)?;
        types.iter().map(Value::as_str).collect::<Option<Vec<_>>>().map(Some)
    })?;
    let types = match stated {
        // Mixtral's window applies to every layer, whatever their types.
        _ if model_type == "mixtral" && window.is_some() => vec!["sliding_attention"],
        Some(types) => types,
        None if is_qwen && number("max_window_layers")?.unwrap_or(QWEN_FULL_LAYERS) >= layers as u64 => {
            vec![]
        }
        None if window.is_some() => vec!["sliding_attention"],
        None if !is_qwen && fields.get("attention_chunk_size").is_some() => vec!["chunked_attention"],
        None => vec![],
    };
    for layer_type in types {
        let (name, span) = match layer_type {
            "full_attention" | "attention" => continue,
            "sliding_attention" => (if is_qwen { "use_sliding_window" } else { "sliding_window" }, window),
            "chunked_attention" => ("attention_chunk_size", number("attention_chunk_size")?),
            _ => ("layer_types", None),
        };
        let span = span.ok_or_else(|| fields.refuse("layer_types", "which is not supported"))?;
        if span < context as u64 {
            let problem = format!(
                "so a layer sees only {span} of the context's {context} tokens, which is not supported"
            );
            return Err(fields.refuse(name, problem));
        }
    }
    Ok(())
}
