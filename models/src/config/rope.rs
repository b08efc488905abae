//! The fields of `config.json` that describe the rotary position embedding.

use super::{Fields, Rope, RopeScaling};
use crate::Result;

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// Transformers 4 writes `rope_theta` and `rope_scaling`, and version 5 has both in `rope_parameters`.
pub(super) fn rope(config: &Fields, default_theta: f64, context: usize) -> Result<Rope> {
    config.unsupported_unless("partial_rotary_factor", 1)?;
    let theta = config.positive("rope_theta", Some(default_theta))?;
    let read = |rope: Fields| -> Result<Rope> {
        rope.unsupported_unless("partial_rotary_factor", 1)?;
        for layer_type in ["full_attention", "sliding_attention"] {
            rope.unsupported_unless(layer_type, ())?;
        }
        Ok(Rope {
            theta: rope.positive("rope_theta", Some(theta))?,
            scaling: scaling(config, &rope, context)?,
        })
    };
    let old = config.object("rope_scaling")?.filter(|rope| !rope.is_empty()).map(read).transpose()?;
    match (old, config.object("rope_parameters")?.map(read).transpose()?) {
        (Some(old), Some(new)) if old != new => {
            Err(config.refuse("rope_scaling", "which differs from rope_parameters; keep one of them"))
        }
        (old, new) => Ok(old.or(new).unwrap_or(Rope { theta, scaling: RopeScaling::None })),
    }
}

fn scaling(config: &Fields, rope: &Fields, context: usize) -> Result<RopeScaling> {
    let name = rope.spelling("rope_type", "type");
    match rope.text(name, rope.get("factor").is_none().then_some("default"))? {
        // Dynamic scaling begins past the context, where no sequence reaches.
        "default" | "dynamic" => Ok(RopeScaling::None),
        "linear" => Ok(RopeScaling::Linear { factor: rope.positive("factor", None)? }),
        "llama3" => {
            let (low, high) =
                (rope.positive("low_freq_factor", None)?, rope.positive("high_freq_factor", None)?);
            if high <= low {
                return Err(
                    rope.refuse("high_freq_factor", format_args!("but must exceed low_freq_factor ({low})"))
                );
            }
            // Unlike the theta, the value at the top level wins.
            let holder = if config.get(ORIGINAL_CONTEXT).is_some() { config } else { rope };
            let original_context = holder.positive(ORIGINAL_CONTEXT, Some(context as f64))?;
            Ok(RopeScaling::Llama3 { factor: rope.positive("factor", None)?, low, high, original_context })
        }
        _ => Err(rope.refuse(name, "but only default, dynamic, linear and llama3 are supported")),
    }
}
