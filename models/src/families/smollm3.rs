//! SmolLM3: Llama with some layers that have no rotary embedding.

use serde_json::json;

use super::{Family, family};
use crate::{
    Result,
    config::{Config, Fields, common::MAX_LAYERS, rope::Turns, window::window},
};

pub(super) const FAMILY: Family = family("smollm3", read);

fn read(fields: &Fields) -> Result<Config> {
    let fields = &fields
        .or(json!({"num_key_value_heads": 4, "max_position_embeddings": 32768, "tie_word_embeddings": true}));
    let (mut config, mlp_bias) = (Config::usual(fields)?, fields.flag("mlp_bias", false)?);
    let interval = fields.count("no_rope_layer_interval", Some(4), MAX_LAYERS)?;
    // Despite the name, a 1 says that the layer has one.
    let turn = fields.list("no_rope_layers", config.layers, "numbers", |value| Some(value.as_u64()? != 0))?;
    let turn = turn.unwrap_or_else(|| (1..=config.layers).map(|number| number % interval != 0).collect());
    for (layer, &turns) in config.pattern.iter_mut().zip(&turn) {
        (layer.rope, layer.mlp_bias) = (turns.then_some(0), mlp_bias);
    }
    let window = if fields.flag("use_sliding_window", false)? { window(fields)? } else { None };
    config.slide(fields, window, |index| !turn[index])?;
    config.add_rope(fields, 2e6, Turns::Whole).map(|()| config)
}
