//! Gemma 2: norms on both sides of each block, soft caps, and a window in every other layer.

use serde_json::json;

use super::{Family, family};
use crate::{
    Result,
    config::{Config, Fields, common::activation, layer::Norms, rope::Turns, window::window},
};

pub(super) const FAMILY: Family = family("gemma2", read);

fn read(fields: &Fields) -> Result<Config> {
    let fields = &fields.or(json!({
        "vocab_size": 256_000, "max_position_embeddings": 8192, "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0,
    }));
    let (mut config, fields) = usual(fields)?;
    let cap = fields.optional("attn_logit_softcapping", |name| fields.positive(name, None))?;
    config.pattern.iter_mut().for_each(|layer| layer.cap = cap);
    config.slide(&fields, window(&fields)?, |index| index % 2 == 0)?;
    config.add_rope(&fields, 1e4, Turns::Whole).map(|()| config)
}

/// What all Gemmas have, and the fields with their defaults. A wrapped one often leaves even its sizes to those.
pub(super) fn usual(fields: &Fields) -> Result<(Config, Fields)> {
    let fields = fields.or(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131_072, "pad_token_id": 0, "tie_word_embeddings": true, "sliding_window": 4096,
    }));
    // With `vision`, only the tokens of an image see each other.
    if fields.get("use_bidirectional_attention").is_none_or(|value| *value != "vision") {
        fields.unsupported_unless("use_bidirectional_attention", false)?;
    }
    let mut config = Config { norms: Norms::Around, norm_offset: 1.0, ..Config::usual(&fields)? };
    let scale = fields.positive("query_pre_attn_scalar", Some(256.0))?.sqrt().recip();
    config.pattern.iter_mut().for_each(|layer| layer.scale = Some(scale));
    config.activation = activation(&fields, "hidden_activation", "gelu_pytorch_tanh")?;
    config.embedding_scale = (config.width as f64).sqrt();
    config.logit_cap = fields.optional("final_logit_softcapping", |name| fields.positive(name, None))?;
    Ok((config, fields))
}
