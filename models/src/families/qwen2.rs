//! Qwen2 and Qwen2.5: Llama with biases on the queries, the keys and the values.

use serde_json::json;

use super::{Family, family};
use crate::{
    Result,
    config::{Config, Fields, common::MAX_HEADS, rope::Turns, window::window},
};

pub(super) const FAMILY: Family = family("qwen2", read);

fn read(fields: &Fields) -> Result<Config> {
    let mut config = usual(fields)?;
    config.change_heads(|heads| (heads.qkv_bias, heads.output_bias) = (true, false));
    Ok(config)
}

/// What Qwen3 has too.
pub(super) fn usual(fields: &Fields) -> Result<Config> {
    let key_heads = fields.count("num_attention_heads", None, MAX_HEADS)?.min(32);
    let fields = &fields.or(json!({"num_key_value_heads": key_heads, "max_position_embeddings": 32768}));
    let (mut config, full_layers) =
        (Config::usual(fields)?, fields.whole("max_window_layers", 28, usize::MAX)?);
    config.slide(fields, switched_window(fields)?, |index| index >= full_layers)?;
    config.add_rope(fields, 1e4, Turns::Whole).map(|()| config)
}

/// These configs state a window even when it is turned off.
pub(super) fn switched_window(fields: &Fields) -> Result<Option<usize>> {
    if fields.flag("use_sliding_window", false)? {
        window(&fields.or(json!({"sliding_window": 4096})))
    } else {
        Ok(None)
    }
}
