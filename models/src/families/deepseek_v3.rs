//! DeepSeek-V3: latent attention, and after a few dense layers, shared and routed experts that are chosen by groups.

use serde_json::json;

use super::{Alias, EXPERTS_APART, EXPERTS_FUSED, Family, Form, alias, family};
use crate::{
    Result,
    config::{
        Config, Fields,
        common::{MAX_EXPERTS, MAX_HEADS, MAX_LAYERS, MAX_WIDTH, experts},
        layer::{ExpertsConfig, Mixer},
        rope::{Turns, parameters, warmth},
    },
    nn::{LatentSizes, Scoring},
};

pub(super) const FAMILY: Family =
    Family { aliases: &[EXPERTS_APART, EXPERTS_FUSED, SHARED], ..family("deepseek_v3", read) };

const SHARED: &[Alias] = &[alias("shared_experts", "mlp.shared_experts", Form::Layer)];

fn read(fields: &Fields) -> Result<Config> {
    let count = fields.spelling("n_routed_experts", "num_local_experts");
    let fields = &fields.or(json!({
        "max_position_embeddings": 4096, "head_dim": 2, "q_lora_rank": 1536, "moe_intermediate_size": 2048, count: 256,
        "num_experts_per_tok": 8,
    }));
    for (name, usual) in
        [("scoring_func", json!("sigmoid")), ("topk_method", json!("noaux_tc")), ("moe_layer_freq", json!(1))]
    {
        fields.unsupported_unless(name, usual)?;
    }
    let (mut config, size) =
        (Config::usual(fields)?, |name, default| fields.count(name, Some(default), MAX_WIDTH));
    let heads = fields.count("num_attention_heads", None, MAX_HEADS)?;
    fields.unsupported_unless("num_key_value_heads", heads)?;
    let sizes = LatentSizes {
        heads,
        query_rank: fields.optional("q_lora_rank", |name| fields.count(name, None, MAX_WIDTH))?,
        rank: size("kv_lora_rank", 512)?,
        unturned: size("qk_nope_head_dim", 128)?,
        turned: size("qk_rope_head_dim", 64)?,
        value: size("v_head_dim", 128)?,
        has_biases: fields.flag("attention_bias", false)?,
    };
    if !sizes.turned.is_multiple_of(2) {
        return Err(fields.refuse("qk_rope_head_dim", "but must be even"));
    }
    let rope = &parameters(fields)?[0];
    let is_scaled = rope.text(rope.spelling("rope_type", "type"), Some("default"))? != "default";
    let weight = if is_scaled { rope.non_negative("mscale_all_dim", 0.0)? } else { 0.0 };
    let scale = warmth(rope.positive("factor", Some(1.0))?, weight).powi(2)
        / ((sizes.unturned + sizes.turned) as f64).sqrt();
    config
        .pattern
        .iter_mut()
        .for_each(|layer| (layer.mixer, layer.scale) = (Mixer::Latent(sizes), Some(scale)));
    let dense = fields.whole("first_k_dense_replace", 3, MAX_LAYERS)?;
    config.add_experts(fields, routed(fields)?, |index| index >= dense)?;
    config.add_rope(fields, 1e4, Turns::Whole)?;
    config.ropes[0].is_interleaved = fields.flag("rope_interleave", true)?;
    // Its routers are balanced by their biases.
    config.refuse_windows(fields).map(|()| Config { balancing: 0.0, ..config })
}

fn routed(fields: &Fields) -> Result<ExpertsConfig> {
    let mut experts = experts(
        fields,
        ["n_routed_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"],
    )?;
    let all = fields.count("n_group", Some(8), MAX_EXPERTS)?;
    let (kept, each) = (fields.count("topk_group", Some(4.min(all)), all)?, experts.count / all);
    if experts.count % all != 0 || each < 2 || kept * each < experts.chosen {
        return Err(fields.refuse(
            "n_group",
            "but must part the experts into equal groups of two or more, with enough to choose from",
        ));
    }
    let shared = fields.whole("n_shared_experts", 1, MAX_EXPERTS)?;
    (experts.shared, experts.has_choice_bias) = ((shared > 0).then_some(shared * experts.hidden), true);
    experts.scoring = Scoring {
        is_sigmoid: true,
        normalises: fields.flag("norm_topk_prob", true)?,
        factor: fields.positive("routed_scaling_factor", Some(2.5))?,
        groups: (kept < all).then_some((all, kept)),
    };
    Ok(experts)
}
