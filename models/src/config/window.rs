//! The fields of `config.json` that keep a token from attending to some of those before it.

use super::{Config, Fields, common::MAX_INDEX};
use crate::Result;

pub(crate) const FULL: &str = "full_attention";
pub(crate) const SLIDING: &str = "sliding_attention";
const TYPES: &str = "layer_types";

/// For each layer, whether it has the type `special` and not full attention. Without a list, `usually` tells.
pub(crate) fn layer_types(
    fields: &Fields,
    layers: usize,
    special: &str,
    usually: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let Some(types) = fields.list(TYPES, layers, "strings", |value| value.as_str().map(str::to_owned))?
    else {
        return Ok((0..layers).map(usually).collect());
    };
    match types.iter().all(|own| [FULL, "attention", special].contains(&own.as_str())) {
        true => Ok(types.iter().map(|own| own == special).collect()),
        false => Err(fields.refuse(TYPES, "which is not supported")),
    }
}

/// That of `sliding_window`. One that no sequence can pass is cut down to that.
pub(crate) fn window(fields: &Fields) -> Result<Option<usize>> {
    fields.optional("sliding_window", |name| Ok(fields.count(name, None, usize::MAX)?.min(MAX_INDEX)))
}

impl Config {
    /// Gives the `window` to the layers whose type is sliding, and tells which those are.
    pub(crate) fn slide(
        &mut self,
        fields: &Fields,
        window: Option<usize>,
        usually: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        let are_sliding =
            layer_types(fields, self.layers, SLIDING, |index| window.is_some() && usually(index))?;
        if window.is_none() && are_sliding.contains(&true) {
            return Err(fields.refuse(TYPES, "but there is no sliding_window, or it is turned off"));
        }
        self.set_windows(window, &are_sliding);
        Ok(are_sliding)
    }

    /// The same for the layers that `are_sliding`.
    pub(crate) fn set_windows(&mut self, window: Option<usize>, are_sliding: &[bool]) {
        for (layer, &slides) in self.pattern.iter_mut().zip(are_sliding) {
            layer.window = window.filter(|&window| slides && window < self.context);
        }
    }

    /// For a family whose attention has no window. Transformers would still shorten its cache by these fields.
    pub(crate) fn refuse_windows(&self, fields: &Fields) -> Result {
        let name = fields.spelling("sliding_window", "attention_chunk_size");
        let kind = if name == "sliding_window" { SLIDING } else { "chunked_attention" };
        let span = fields.optional(name, |name| fields.whole(name, 0, usize::MAX))?;
        let is_limited = layer_types(fields, self.layers, kind, |_| span.is_some())?.contains(&true);
        match span {
            Some(span) if is_limited && span < self.context => Err(fields.refuse(
                name,
                format_args!(
                    "so a layer sees only {span} of the context's {} tokens, which is not supported",
                    self.context
                ),
            )),
            None if is_limited => Err(fields.refuse(TYPES, "which is not supported")),
            _ => Ok(()),
        }
    }
}
