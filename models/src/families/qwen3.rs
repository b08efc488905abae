//! Qwen3: Llama with a norm of each query and key.

use serde_json::json;

use super::{Family, family, qwen2};
use crate::{
    Result,
    config::{Config, Fields, layer::HeadNorms},
};

pub(super) const FAMILY: Family = family("qwen3", read);

fn read(fields: &Fields) -> Result<Config> {
    let mut config = qwen2::usual(&fields.or(json!({"head_dim": 128})))?;
    config.change_heads(|heads| heads.norms = HeadNorms::OfEachHead);
    Ok(config)
}
