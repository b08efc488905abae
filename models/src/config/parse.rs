//! From the fields of `config.json` to a [`Config`], refusing each option that would change transformers' result and
//! is not implemented.

use serde_json::{Map, Value};

use super::{Config, Fields, quantization};
use crate::{Result, families::FAMILIES, hub::WEIGHTS};

/// Holds the fields of a multimodal model's text model.
pub(super) const TEXT_CONFIG: &str = "text_config";

pub(super) fn config(outer: &Fields) -> Result<Config> {
    let model_type = outer.text("model_type", None)?;
    let Some(family) =
        FAMILIES.iter().find(|family| family.name == model_type.strip_suffix("_text").unwrap_or(model_type))
    else {
        let names = Vec::from_iter(FAMILIES.iter().map(|family| family.name)).join(", ");
        return Err(outer.refuse("model_type", format_args!("but only these are supported: {names}")));
    };
    let inner = outer.object(TEXT_CONFIG)?.filter(|_| family.may_be_wrapped);
    let fields = inner.as_ref().unwrap_or(outer);
    let mut config = (family.read)(fields)?;
    (config.family, config.is_wrapped) = (family.name.into(), inner.is_some());
    config.tied = outer.flag("tie_word_embeddings", config.tied)?;
    check_architectures(outer, family.name)?;
    config.quantization = quantization::read(
        if outer.get(quantization::FIELD).is_some() { outer } else { fields },
        config.is_gpt2(),
    )?;
    for fields in [outer, fields] {
        fields.unsupported_unless("is_causal", true)?;
        fields.unsupported_unless("is_encoder_decoder", false)?;
        if family.name != "gemma4" {
            fields.unsupported_unless("per_layer_config", Map::new())?;
        }
        // These two make transformers read other files.
        fields.unsupported_unless("configuration_files", Value::Array(Vec::new()))?;
        fields.unsupported_unless("transformers_weights", WEIGHTS)?;
    }
    Ok(config)
}

/// Classifiers and models with code of their own reuse a `model_type`, but compute something else. Any other name
/// of a class, such as the one that a wrapper gave it, means nothing.
fn check_architectures(fields: &Fields, model_type: &str) -> Result {
    let has_own_code = fields.get("auto_map").is_some_and(|map| map.get("AutoModelForCausalLM").is_some());
    let classes = fields.get("architectures").and_then(Value::as_array).into_iter().flatten();
    for class in classes.filter_map(Value::as_str).map(|class| class.to_lowercase().replace('_', "")) {
        if class.ends_with("classification") || class.ends_with("questionanswering") {
            return Err(
                fields.refuse("architectures", format_args!("which is not the {model_type} language model"))
            );
        }
        let task = class.strip_prefix("fsdp").unwrap_or(&class).strip_prefix(&model_type.replace('_', ""));
        if has_own_code
            && !matches!(task, Some("forcausallm" | "lmheadmodel" | "model" | "forconditionalgeneration"))
        {
            return Err(fields
                .refuse("architectures", "which has code of its own in auto_map; that is not supported"));
        }
    }
    Ok(())
}
