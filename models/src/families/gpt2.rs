//! GPT-2.

use serde_json::json;

use super::{Family, family};
use crate::{
    Result,
    config::{
        Config, Fields,
        common::{MAX_HEADS, MAX_INDEX, MAX_LAYERS, MAX_WIDTH, activation},
        layer::{Heads, LayerConfig},
    },
};

pub(super) const FAMILY: Family = family("gpt2", read);

fn read(fields: &Fields) -> Result<Config> {
    fields.unsupported_unless("add_cross_attention", false)?;
    fields.unsupported_unless("pruned_heads", json!({}))?;
    // Transformers also takes Llama's names for these sizes.
    let aliases = [
        ("n_embd", "hidden_size"),
        ("n_head", "num_attention_heads"),
        ("n_layer", "num_hidden_layers"),
        ("n_positions", "max_position_embeddings"),
    ];
    let [n_embd, n_head, n_layer, n_positions] = aliases.map(|(name, alias)| fields.spelling(name, alias));
    let width = fields.count(n_embd, None, MAX_WIDTH)?;
    let heads = fields.count(n_head, None, MAX_HEADS)?;
    if width % heads != 0 {
        return Err(fields.refuse(n_head, format_args!("which does not divide {n_embd} ({width})")));
    }
    aliases.iter().try_for_each(|(name, alias)| fields.check_alias(name, alias))?;
    let (vocab, context) =
        (fields.count("vocab_size", None, MAX_INDEX)?, fields.count(n_positions, Some(1024), MAX_INDEX)?);
    let sizes = [vocab, context, fields.count(n_layer, None, MAX_LAYERS)?, width];
    let (size, hidden) = (width / heads, fields.count("n_inner", Some(4 * width), MAX_WIDTH)?);
    let layer =
        LayerConfig::new(Heads { key_heads: heads, group: 1, size, ..Heads::default() }, Some(hidden));
    let mut config = Config {
        epsilon: fields.positive("layer_norm_epsilon", Some(1e-5))?,
        activation: activation(fields, "activation_function", "gelu_new")?,
        tied: true,
        ..Config::plain(sizes, layer, fields)?
    };
    let scale = if fields.flag("scale_attn_weights", true)? { (size as f64).powf(-0.5) } else { 1.0 };
    let is_by_layer = fields.flag("scale_attn_by_inverse_layer_idx", false)?;
    for (layer, number) in config.pattern.iter_mut().zip(1..) {
        (layer.scale, layer.rope) = (Some(if is_by_layer { scale / f64::from(number) } else { scale }), None);
    }
    config.refuse_windows(fields).map(|()| config)
}
