//! Mistral: Llama without biases, and perhaps with a window.

use serde_json::json;

use super::{Family, family};
use crate::{
    Result,
    config::{Config, Fields, rope::Turns, window::window},
};

pub(super) const FAMILY: Family = family("mistral", read);

fn read(fields: &Fields) -> Result<Config> {
    let fields = &fields
        .or(json!({"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}));
    let mut config = Config::usual(fields)?;
    config.change_heads(|heads| (heads.qkv_bias, heads.output_bias) = (false, false));
    config.slide(fields, window(fields)?, |_| true)?;
    config.add_rope(fields, 1e4, Turns::Whole).map(|()| config)
}
