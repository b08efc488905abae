//! OLMo 3: norms after the blocks and over all heads, and a window in three layers of four.

use serde_json::json;

use super::{Family, family};
use crate::{
    Result,
    config::{
        Config, Fields,
        layer::{HeadNorms, Norms},
        window::window,
    },
};

pub(super) const FAMILY: Family = family("olmo3", read);

fn read(fields: &Fields) -> Result<Config> {
    let fields = &fields.or(json!({"rms_norm_eps": 1e-5, "sliding_window": 4096}));
    let mut config = Config { norms: Norms::After, ..Config::usual(fields)? };
    config.change_heads(|heads| heads.norms = HeadNorms::OfAllHeads);
    let are_sliding = config.slide(fields, window(fields)?, |index| (index + 1) % 4 != 0)?;
    config
        .add_ropes_by_type(fields, &are_sliding, [fields.positive("rope_theta", Some(5e5))?; 2])
        .map(|()| config)
}
