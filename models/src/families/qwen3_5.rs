//! Qwen3.5: most layers have the gated delta rule, and the others gated attention.

use serde_json::json;

use super::{Alias, Family, Form, alias, family};
use crate::{
    Result,
    config::{
        Config, Fields,
        common::MAX_HEADS,
        layer::{DeltaConfig, HeadNorms, Mixer},
        rope::Turns,
        window::layer_types,
    },
};

pub(super) const FAMILY: Family =
    Family { may_be_wrapped: true, aliases: &[NAMES], ..family("qwen3_5", read) };

const MOST_TAPS: usize = 16;

pub(super) const NAMES: &[Alias] = &[
    alias("in_proj_q", "in_proj_qkv", Form::Layer),
    alias("in_proj_k", "in_proj_qkv", Form::Layer),
    alias("in_proj_v", "in_proj_qkv", Form::Layer),
    alias("conv_q", "conv1d", Form::Layer),
    alias("conv_k", "conv1d", Form::Layer),
    alias("conv_v", "conv1d", Form::Layer),
];

pub(super) fn read(fields: &Fields) -> Result<Config> {
    let fields = &fields.or(json!({
        "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25,
    }));
    fields.unsupported_unless("attn_output_gate", true)?;
    let mut config = Config { norm_offset: 1.0, ..Config::usual(fields)? };
    config.change_heads(|heads| (heads.norms, heads.is_gated) = (HeadNorms::OfEachHead, true));
    let size = |name, default| fields.count(name, Some(default), MAX_HEADS);
    let (heads, value_heads) = (size("linear_num_key_heads", 16)?, size("linear_num_value_heads", 32)?);
    if value_heads % heads != 0 {
        return Err(fields.refuse(
            "linear_num_key_heads",
            format_args!("which does not divide linear_num_value_heads ({value_heads})"),
        ));
    }
    let delta = DeltaConfig {
        heads,
        group: value_heads / heads,
        key: size("linear_key_head_dim", 128)?,
        value: size("linear_value_head_dim", 128)?,
        taps: fields.count("linear_conv_kernel_dim", Some(4), MOST_TAPS)?,
    };
    let interval = size("full_attention_interval", 4)?;
    let are_linear =
        layer_types(fields, config.layers, "linear_attention", |index| (index + 1) % interval != 0)?;
    for (layer, _) in config.pattern.iter_mut().zip(are_linear).filter(|(_, is_linear)| *is_linear) {
        (layer.mixer, layer.rope) = (Mixer::Delta(delta), None);
    }
    if config.pattern.iter().all(|layer| layer.rope.is_none()) {
        return Ok(config);
    }
    // For text, the three sections of its rotary embedding have the same positions.
    config.add_rope(fields, 1e4, Turns::Part).map(|()| config)
}
