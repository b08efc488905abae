//! Qwen3.5 with experts, and a shared one behind a gate.

use serde_json::json;

use super::{Alias, EXPERTS_APART, EXPERTS_FUSED, Family, Form, alias, family, qwen3_5};
use crate::{
    Result,
    config::{
        Config, Fields,
        common::{MAX_WIDTH, experts},
    },
};

pub(super) const FAMILY: Family = Family {
    may_be_wrapped: true,
    aliases: &[qwen3_5::NAMES, EXPERTS_FUSED, EXPERTS_APART, SHARED],
    ..family("qwen3_5_moe", read)
};

const SHARED: &[Alias] = &[
    alias("shared_experts", "mlp.shared_expert", Form::Layer),
    alias("shared_expert_gate", "mlp.shared_expert_gate", Form::Layer),
];

fn read(fields: &Fields) -> Result<Config> {
    let fields = &fields.or(json!({
        "num_key_value_heads": 2, "intermediate_size": 1, "moe_intermediate_size": 512, "num_experts": 256, "num_experts_per_tok": 8,
    }));
    fields.unsupported_unless("norm_topk_prob", true)?;
    let mut experts =
        experts(fields, ["num_experts", "num_experts", "num_experts_per_tok", "moe_intermediate_size"])?;
    (experts.shared, experts.gates_shared) =
        (Some(fields.count("shared_expert_intermediate_size", Some(512), MAX_WIDTH)?), true);
    let mut config = qwen3_5::read(fields)?;
    config.add_experts(fields, experts, |_| true).map(|()| config)
}
