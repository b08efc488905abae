//! Granite: Llama with four multipliers.

use super::{Family, family, llama};
use crate::{
    Result,
    config::{Config, Fields},
};

pub(super) const FAMILY: Family = family("granite", read);

fn read(fields: &Fields) -> Result<Config> {
    let (mut config, factor) = (llama::read(fields)?, |name| fields.positive(name, Some(1.0)));
    let scale = factor("attention_multiplier")?;
    config.pattern.iter_mut().for_each(|layer| layer.scale = Some(scale));
    config.embedding_scale = factor("embedding_multiplier")?;
    config.block_scale = factor("residual_multiplier")?;
    config.logit_scale = factor("logits_scaling")?.recip();
    Ok(config)
}
