//! Gemma 3: a norm of each query and key, and a rotary embedding of their own for the many layers with a window.

use serde_json::json;

use super::{Family, family, gemma2};
use crate::{
    Result,
    config::{Config, Fields, common::MAX_LAYERS, layer::HeadNorms, window::window},
};

pub(super) const FAMILY: Family = Family { may_be_wrapped: true, ..family("gemma3", read) };

fn read(fields: &Fields) -> Result<Config> {
    let (mut config, fields) = gemma2::usual(&fields.or(json!({"vocab_size": 262_208})))?;
    fields.unsupported_unless("attn_logit_softcapping", ())?;
    config.change_heads(|heads| heads.norms = HeadNorms::OfEachHead);
    let period = fields.count("sliding_window_pattern", Some(6), MAX_LAYERS)?;
    let are_sliding = config.slide(&fields, window(&fields)?, |index| (index + 1) % period != 0)?;
    let thetas =
        [fields.positive("rope_theta", Some(1e6))?, fields.positive("rope_local_base_freq", Some(1e4))?];
    config.add_ropes_by_type(&fields, &are_sliding, thetas).map(|()| config)
}
