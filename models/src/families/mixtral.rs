//! Mixtral: Mistral with experts.

use serde_json::json;

use super::{Alias, DOWN, EXPERTS_FUSED, Family, Form, GATE, ROUTER, UP, alias, family};
use crate::{
    Result,
    config::{Config, Fields, common::experts, rope::Turns, window::window},
};

pub(super) const FAMILY: Family = Family { aliases: &[NAMES, EXPERTS_FUSED], ..family("mixtral", read) };

const NAMES: &[Alias] = &[
    alias(ROUTER, ROUTER, Form::Layer),
    alias(GATE, "block_sparse_moe.experts.{}.w1", Form::Layer),
    alias(DOWN, "block_sparse_moe.experts.{}.w2", Form::Layer),
    alias(UP, "block_sparse_moe.experts.{}.w3", Form::Layer),
];

fn read(fields: &Fields) -> Result<Config> {
    let (count, hidden) = (fields.spelling("num_local_experts", "num_experts"), "intermediate_size");
    let fields = &fields.or(json!({
        "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, count: 8, "num_experts_per_tok": 2,
    }));
    let mut config = Config::usual(fields)?;
    config.change_heads(|heads| (heads.qkv_bias, heads.output_bias) = (false, false));
    let mut experts = experts(fields, ["num_local_experts", "num_experts", "num_experts_per_tok", hidden])?;
    experts.jitter = fields.non_negative("router_jitter_noise", 0.0)?;
    config.add_experts(fields, experts, |_| true)?;
    config.set_windows(window(fields)?, &vec![true; config.layers]);
    config.add_rope(fields, 1e6, Turns::Whole).map(|()| config)
}
