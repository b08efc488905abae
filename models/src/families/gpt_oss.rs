//! gpt-oss: experts with biases and a clamped activation, sinks, and a window in every other layer.

use serde_json::json;

use super::{Alias, DOWN, Family, Form, GATE, ROUTER, UP, alias, family};
use crate::{
    Result,
    config::{Config, Fields, common::experts, rope::Turns, window::window},
};

pub(super) const FAMILY: Family = Family { aliases: &[NAMES], ..family("gpt_oss", read) };

const NAMES: &[Alias] = &[
    alias(ROUTER, "mlp.router", Form::Layer),
    alias(GATE, "mlp.experts.gate_up_proj", Form::Interleaved),
    alias(UP, "mlp.experts.gate_up_proj", Form::Interleaved),
    alias(DOWN, "mlp.experts.down_proj", Form::Interleaved),
];

fn read(fields: &Fields) -> Result<Config> {
    let count = fields.spelling("num_local_experts", "num_experts");
    let mut fields = fields.or(json!({
        "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "attention_bias": true,
        "sliding_window": 128, count: 128, "num_experts_per_tok": 4,
    }));
    if fields.get("rope_scaling").is_none() {
        let yarn = json!({"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096});
        fields = fields.or(json!({"rope_parameters": yarn}));
    }
    let mut config = Config::usual(&fields)?;
    config.change_heads(|heads| heads.has_sinks = true);
    let mut experts =
        experts(&fields, ["num_local_experts", "num_experts", "num_experts_per_tok", "intermediate_size"])?;
    experts.has_biases = true;
    experts.clamp =
        Some((fields.positive("swiglu_limit", Some(7.0))?, fields.positive("swiglu_alpha", Some(1.702))?));
    config.add_experts(&fields, experts, |_| true)?;
    config.slide(&fields, window(&fields)?, |index| index % 2 == 0)?;
    config.add_rope(&fields, 1.5e5, Turns::Whole).map(|()| config)
}
