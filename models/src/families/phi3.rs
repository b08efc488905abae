//! Phi-3 and Phi-4: Llama with joined projections, and LongRoPE.

use serde_json::json;

use super::{Alias, Family, Form, alias, family};
use crate::{
    Result,
    config::{
        Config, Fields,
        rope::{Turns, parameters},
        window::window,
    },
};

pub(super) const FAMILY: Family = Family { aliases: &[NAMES], ..family("phi3", read) };

const NAMES: &[Alias] = &[
    alias("q_proj", "qkv_proj", Form::Layer),
    alias("k_proj", "qkv_proj", Form::Layer),
    alias("v_proj", "qkv_proj", Form::Layer),
    alias("gate_proj", "gate_up_proj", Form::Layer),
    alias("up_proj", "gate_up_proj", Form::Layer),
];

fn read(fields: &Fields) -> Result<Config> {
    let fields = &fields.or(json!({"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}));
    let mut config = Config::usual(fields)?;
    config.change_heads(|heads| (heads.qkv_bias, heads.output_bias) = (false, false));
    config.set_windows(window(fields)?, &vec![true; config.layers]);
    // Its first configs called LongRoPE `yarn`.
    let long = Fields::parse("config.json", r#"{"rope_type": "longrope"}"#)?;
    let renamed = |rope: Fields| if rope.get("long_factor").is_some() { long.over(&rope) } else { rope };
    config
        .add_stated_rope(
            fields,
            &Vec::from_iter(parameters(fields)?.into_iter().map(renamed)),
            1e4,
            Turns::Part,
        )
        .map(|()| config)
}
