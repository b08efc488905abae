//! Gemma 4: wider heads in the full layers, layers that borrow others' keys, an input for each layer, and perhaps experts
//! beside the MLP.

use serde_json::json;

use super::{Alias, DOWN, Family, Form, GATE, ROUTER, UP, alias, family, gemma2};
use crate::{
    Result,
    config::{
        Config, Fields,
        common::{MAX_HEADS, MAX_INDEX, MAX_WIDTH, experts},
        layer::{HeadNorms, Heads, Mixer},
        window::{SLIDING, layer_types, window},
    },
};

pub(super) const FAMILY: Family =
    Family { may_be_wrapped: true, aliases: &[NAMES], ..family("gemma4", read) };

const SHARED: &str = "num_kv_shared_layers";

const NAMES: &[Alias] = &[
    alias(ROUTER, "router.proj", Form::Layer),
    alias(GATE, "experts.gate_up_proj", Form::Bare),
    alias(UP, "experts.gate_up_proj", Form::Bare),
    alias(DOWN, "experts.down_proj", Form::Bare),
];

fn read(fields: &Fields) -> Result<Config> {
    let (mut config, fields) = gemma2::usual(&fields.or(json!({
        "vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512,
        "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    })))?;
    (config.norm_offset, config.scales_layers) = (0.0, true);
    let width = fields.whole("hidden_size_per_layer_input", 256, MAX_WIDTH)?;
    let ids = fields.count("vocab_size_per_layer_input", Some(262_144), MAX_INDEX)?;
    config.layer_inputs = (width > 0).then_some((ids, width));
    let mut are_sliding = layer_types(&fields, config.layers, SLIDING, |index| (index + 1) % 6 != 0)?;
    are_sliding[config.layers - 1] = false;
    config.set_windows(window(&fields)?, &are_sliding);
    let has_experts = fields.flag("enable_moe_block", false)?;
    let experts = has_experts
        .then(|| experts(&fields, ["num_experts", "num_experts", "top_k_experts", "moe_intermediate_size"]));
    let (experts, lenders) =
        (experts.transpose()?, config.layers - fields.whole(SHARED, 0, config.layers - 1)?);
    for (index, layer) in config.pattern.iter_mut().enumerate() {
        let lender =
            (0..lenders).rfind(|&other| index >= lenders && are_sliding[other] == are_sliding[index]);
        if index >= lenders && lender.is_none() {
            return Err(fields.refuse(
                SHARED,
                format_args!("so layer {index} has no earlier one of its type to share with"),
            ));
        }
        let is_double = lender.is_some() && fields.flag("use_double_wide_mlp", false)?;
        (layer.scale, layer.experts) = (Some(1.0), experts);
        layer.hidden = layer.hidden.map(|hidden| if is_double { 2 * hidden } else { hidden });
        if let Mixer::Attention(heads) = &mut layer.mixer {
            (heads.norms, heads.normalises_values, heads.lender) = (HeadNorms::OfEachHead, true, lender);
            heads.keys_are_values = !are_sliding[index] && fields.flag("attention_k_eq_v", false)?;
            resize(&fields, heads, index, are_sliding[index])?;
        }
    }
    config.add_ropes_by_type(&fields, &are_sliding, [1e6, 1e4]).map(|()| config)
}

/// A layer has heads of its own by `per_layer_config`, or else if it has full attention.
fn resize(fields: &Fields, heads: &mut Heads, index: usize, is_sliding: bool) -> Result {
    let (own, [size, count], usual) = match fields.object("per_layer_config")? {
        Some(layers) => {
            let Some(name) = layers.names().find(|name| name.parse() == Ok(index)) else { return Ok(()) };
            let (own, names) =
                (layers.object(name)?.unwrap_or_else(|| layers.clone()), ["head_dim", "num_key_value_heads"]);
            if let Some(other) = own.names().find(|name| !names.contains(name)) {
                return Err(own.refuse(other, "which is not supported"));
            }
            (own, names, heads.size)
        }
        None if is_sliding => return Ok(()),
        None => (
            fields.clone(),
            [
                "global_head_dim",
                if heads.keys_are_values { "num_global_key_value_heads" } else { "num_key_value_heads" },
            ],
            512,
        ),
    };
    let (all, key_heads) =
        (heads.key_heads * heads.group, own.count(count, Some(heads.key_heads), MAX_HEADS)?);
    (heads.key_heads, heads.group, heads.size) =
        (key_heads, all / key_heads, own.count(size, Some(usual), MAX_HEADS)?);
    match (all % key_heads, heads.size % 2) {
        (0, 0) => Ok(()),
        (0, _) => Err(own.refuse(size, "but must be even")),
        _ => Err(own.refuse(count, format_args!("which does not divide num_attention_heads ({all})"))),
    }
}
