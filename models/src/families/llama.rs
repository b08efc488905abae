//! Llama, and the many models in its form.

use super::{Family, family};
use crate::{
    Result,
    config::{Config, Fields, rope::Turns},
};

pub(super) const FAMILY: Family = family("llama", read);

pub(super) fn read(fields: &Fields) -> Result<Config> {
    let (mut config, mlp_bias) = (Config::usual(fields)?, fields.flag("mlp_bias", false)?);
    config.pattern.iter_mut().for_each(|layer| layer.mlp_bias = mlp_bias);
    config.add_rope(fields, 1e4, Turns::Whole)?;
    config.refuse_windows(fields).map(|()| config)
}
