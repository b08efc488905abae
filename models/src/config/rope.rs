//! The fields of `config.json` that describe the rotary position embedding.

use std::f64::consts::TAU;

use serde_json::json;
use shardstep::Tree;

use super::{
    Config, Fields,
    layer::Mixer,
    window::{FULL, SLIDING},
};
use crate::Result;

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const PARTIAL: &str = "partial_rotary_factor";

/// The frequencies of a rotary position embedding.
#[derive(Clone, Debug, PartialEq, Tree)]
pub(crate) struct Rope {
    pub theta: f64,
    /// How many elements of a head it pairs up.
    pub size: usize,
    pub scaling: RopeScaling,
    /// What it multiplies those by.
    pub amplitude: f64,
    pub is_interleaved: bool,
}

#[derive(Clone, Debug, PartialEq, Tree)]
pub(crate) enum RopeScaling {
    None,
    /// The first `turned` frequencies are divided by `factor`, and the others are 0.
    Linear {
        factor: f64,
        turned: usize,
    },
    /// Frequencies that turn fewer than `low` times in the original context are divided by `factor`,
    /// those that turn more than `high` times are kept, and those between are blended.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original_context: f64,
    },
    /// The same, where `first` and `last` are the numbers of the frequencies between which they are blended.
    Yarn {
        factor: f64,
        first: f64,
        last: f64,
    },
    /// Each frequency has a divisor of its own, which is the `long` one in a sequence past the original context.
    Long {
        short: Vec<f64>,
        long: Vec<f64>,
        original_context: usize,
    },
}

/// Whether a family may turn only a part of each head.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Turns {
    Whole,
    Part,
}

/// The parameters of a model's only rotary embedding. Transformers 4 writes `rope_theta` and `rope_scaling`, and version 5 has
/// both in `rope_parameters`.
pub(crate) fn parameters(config: &Fields) -> Result<Vec<Fields>> {
    let old = config.object("rope_scaling")?.filter(|rope| !rope.is_empty());
    let stated = Vec::from_iter(old.into_iter().chain(config.object("rope_parameters")?));
    for rope in &stated {
        [FULL, SLIDING].iter().try_for_each(|layer_type| rope.unsupported_unless(layer_type, ()))?;
    }
    Ok(if stated.is_empty() { vec![Fields::parse("config.json", "{}")?] } else { stated })
}

impl Config {
    /// Gives the model its only rotary embedding.
    pub(crate) fn add_rope(&mut self, fields: &Fields, default_theta: f64, turns: Turns) -> Result {
        self.add_stated_rope(fields, &parameters(fields)?, default_theta, turns)
    }

    /// The same from `stated` parameters, which must agree.
    pub(crate) fn add_stated_rope(
        &mut self,
        fields: &Fields,
        stated: &[Fields],
        default_theta: f64,
        turns: Turns,
    ) -> Result {
        let (theta, size) = (fields.positive("rope_theta", Some(default_theta))?, self.turned_size(None));
        self.ropes =
            stated.iter().map(|rope| self.rope(fields, rope, (theta, size), turns)).collect::<Result<_>>()?;
        self.ropes.dedup();
        if self.ropes.len() > 1 {
            return Err(fields.refuse("rope_scaling", "which differs from rope_parameters; keep one of them"));
        }
        Ok(())
    }

    /// Gives the layers with full attention one, and those that `are_sliding` another. In the spelling of transformers 4, only the
    /// first is scaled.
    pub(crate) fn add_ropes_by_type(
        &mut self,
        fields: &Fields,
        are_sliding: &[bool],
        thetas: [f64; 2],
    ) -> Result {
        let (by_type, nothing) = (fields.object("rope_parameters")?, Fields::parse("config.json", "{}")?);
        if by_type.as_ref().is_some_and(|all| all.names().any(|name| ![FULL, SLIDING].contains(&name))) {
            return Err(
                fields.refuse("rope_parameters", format_args!("but may hold only {FULL} and {SLIDING}"))
            );
        }
        for (layer, &slides) in self.pattern.iter_mut().zip(are_sliding) {
            layer.rope = Some(slides.into());
        }
        for (number, (layer_type, theta)) in [FULL, SLIDING].into_iter().zip(thetas).enumerate() {
            let own = by_type
                .as_ref()
                .map(|all| all.object(layer_type))
                .transpose()?
                .flatten()
                .unwrap_or(nothing.clone());
            let own = fields
                .object("rope_scaling")?
                .filter(|_| layer_type == FULL)
                .map_or(own.clone(), |scaling| scaling.over(&own));
            self.ropes.push(self.rope(
                fields,
                &own,
                (theta, self.turned_size(Some(number))),
                Turns::Whole,
            )?);
        }
        Ok(())
    }

    /// The size of the heads in the layers with this `rope`, or in any.
    fn turned_size(&self, rope: Option<usize>) -> usize {
        let layers = self.pattern.iter().filter(|layer| rope.is_none() || layer.rope == rope);
        let sizes = layers.filter_map(|layer| match layer.mixer {
            Mixer::Attention(heads) => Some(heads.size),
            Mixer::Latent(sizes) => Some(sizes.turned),
            Mixer::Delta(_) => None,
        });
        sizes.max().unwrap_or(2)
    }

    fn rope(
        &self,
        config: &Fields,
        rope: &Fields,
        (theta, head): (f64, usize),
        turns: Turns,
    ) -> Result<Rope> {
        let (theta, name) = (rope.positive("rope_theta", Some(theta))?, rope.spelling("rope_type", "type"));
        let kind = rope.text(name, rope.get("factor").is_none().then_some("default"))?;
        if turns == Turns::Whole && kind != "proportional" {
            [config, rope].iter().try_for_each(|fields| fields.unsupported_unless(PARTIAL, 1))?;
        }
        let holder = if rope.get(PARTIAL).is_some() { rope } else { config };
        let part = (head as f64 * holder.positive(PARTIAL, Some(1.0))?) as usize;
        if part > head || (kind != "proportional" && (part == 0 || !part.is_multiple_of(2))) {
            return Err(
                holder.refuse(PARTIAL, format_args!("but must leave an even part of a head of {head}"))
            );
        }
        // Unlike the theta, the value at the top level wins.
        let holder = if config.get(ORIGINAL_CONTEXT).is_some() { config } else { rope };
        let original_context = holder.positive(ORIGINAL_CONTEXT, Some(self.context as f64))?;
        let stretch = || rope.positive("factor", Some(self.context as f64 / original_context));
        let mut own =
            Rope { theta, size: part, scaling: RopeScaling::None, amplitude: 1.0, is_interleaved: false };
        own.scaling = match kind {
            // Dynamic scaling begins past the context, where no sequence reaches.
            "default" | "dynamic" => RopeScaling::None,
            "linear" => RopeScaling::Linear { factor: rope.positive("factor", None)?, turned: part / 2 },
            "proportional" => {
                own.size = head;
                RopeScaling::Linear { factor: rope.positive("factor", Some(1.0))?, turned: part / 2 }
            }
            "llama3" => {
                let (low, high) =
                    (rope.positive("low_freq_factor", None)?, rope.positive("high_freq_factor", None)?);
                if high <= low {
                    return Err(rope.refuse(
                        "high_freq_factor",
                        format_args!("but must exceed low_freq_factor ({low})"),
                    ));
                }
                RopeScaling::Llama3 { factor: rope.positive("factor", None)?, low, high, original_context }
            }
            "yarn" => own.yarn(rope, stretch()?, original_context)?,
            "longrope" | "su" => {
                let [short, long] = ["short_factor", "long_factor"].map(|name| {
                    let list = rope.list(name, part / 2, "positive numbers", |value| {
                        value.as_f64().filter(|&number| number > 0.0)
                    })?;
                    list.ok_or_else(|| rope.refuse(name, "but longrope needs it"))
                });
                let usual = (1.0 + stretch()?.max(1.0).ln() / original_context.ln()).sqrt();
                own.amplitude = rope.positive("attention_factor", Some(usual))?;
                RopeScaling::Long { short: short?, long: long?, original_context: original_context as usize }
            }
            _ => {
                let problem = "but only default, dynamic, linear, llama3, longrope, proportional and yarn are supported";
                return Err(rope.refuse(name, problem));
            }
        };
        Ok(own)
    }

    /// The length past which a sequence has other frequencies, and so must be read again.
    pub(crate) fn long_past(&self) -> Option<usize> {
        self.ropes.iter().find_map(|rope| match rope.scaling {
            RopeScaling::Long { original_context, .. } => Some(original_context),
            _ => None,
        })
    }
}

impl Rope {
    fn yarn(&mut self, rope: &Fields, factor: f64, original_context: f64) -> Result<RopeScaling> {
        let (own, of_all) = (rope.non_negative("mscale", 0.0)?, rope.non_negative("mscale_all_dim", 0.0)?);
        let usual = if own > 0.0 && of_all > 0.0 {
            warmth(factor, own) / warmth(factor, of_all)
        } else {
            warmth(factor, 1.0)
        };
        self.amplitude = rope.positive("attention_factor", Some(usual))?;
        let rope = rope.or(json!({"truncate": true}));
        // The number of the frequency that turns so many times in the original context.
        let number = |name, default| -> Result<f64> {
            let turns = Some(rope.non_negative(name, 0.0)?).filter(|&turns| turns > 0.0).unwrap_or(default);
            Ok(self.size as f64 * (original_context / (turns * TAU)).ln() / (2.0 * self.theta.ln()))
        };
        let (mut first, mut last) = (number("beta_fast", 32.0)?, number("beta_slow", 1.0)?);
        if rope.flag("truncate", false)? {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(self.size as f64 - 1.0));
        Ok(RopeScaling::Yarn { factor, first, last: if first == last { last + 0.001 } else { last } })
    }
}

/// What YaRN multiplies queries and keys by, in a context that is stretched by `factor`.
pub(crate) fn warmth(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}
