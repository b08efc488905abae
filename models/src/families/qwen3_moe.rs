//! Qwen3 with experts.

use serde_json::json;

use super::{EXPERTS_APART, EXPERTS_FUSED, Family, family, qwen2};
use crate::{
    Result,
    config::{
        Config, Fields,
        common::{MAX_LAYERS, experts},
        layer::HeadNorms,
        rope::Turns,
    },
};

pub(super) const FAMILY: Family =
    Family { aliases: &[EXPERTS_APART, EXPERTS_FUSED], ..family("qwen3_moe", read) };

fn read(fields: &Fields) -> Result<Config> {
    let count = fields.spelling("num_experts", "num_local_experts");
    let fields = &fields.or(json!({
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "intermediate_size": 6144, "moe_intermediate_size": 768,
        count: 128, "num_experts_per_tok": 8,
    }));
    let mut config = Config::usual(fields)?;
    config.change_heads(|heads| heads.norms = HeadNorms::OfEachHead);
    let mut experts = experts(
        fields,
        ["num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"],
    )?;
    experts.scoring.normalises = fields.flag("norm_topk_prob", false)?;
    let step = fields.count("decoder_sparse_step", Some(1), MAX_LAYERS)?;
    let dense: Vec<u64> =
        fields.read_as("mlp_only_layers", Some(Vec::new()), "a list of layers", |value| {
            value.as_array()?.iter().map(serde_json::Value::as_u64).collect()
        })?;
    config
        .add_experts(fields, experts, |index| (index + 1) % step == 0 && !dense.contains(&(index as u64)))?;
    config.set_windows(qwen2::switched_window(fields)?, &vec![true; config.layers]);
    config.add_rope(fields, 1e4, Turns::Whole).map(|()| config)
}
