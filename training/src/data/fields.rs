//! What the fields of a row mean.

use serde_json::{Map, Value};

use super::DataSource;
use crate::Result;

pub(super) type Object = Map<String, Value>;

/// The label of a token that is no target.
const IGNORED: f64 = -100.0;

fn field<'a>(row: &'a Object, name: &str) -> Option<&'a Value> {
    row.get(name).filter(|value| !value.is_null())
}

fn is_off(mark: &Value) -> bool {
    mark.as_f64() == Some(0.0) || *mark == false
}

/// The ids of the row on `line`: its `input_ids`, or else what `encode` makes of its `text`.
pub(super) fn ids(
    source: &DataSource,
    line: usize,
    row: &Object,
    encode: impl FnOnce(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    match (field(row, "input_ids"), field(row, "text")) {
        (Some(ids), _) => kept_ids(ids, row).map_err(|why| source.refuse(line, why)),
        (None, Some(Value::String(text))) => encode(text),
        (None, Some(_)) => Err(source.refuse(line, "has a `text` that is not a string")),
        (None, None) => {
            let names = row.keys().filter(|name| field(row, name).is_some()).take(8);
            let names =
                Vec::from_iter(names.map(|name| format!("`{:.40}`", name.escape_debug().to_string())));
            let only = if names.is_empty() { String::new() } else { format!(", only {}", names.join(", ")) };
            Err(source.refuse(line, format_args!("has neither `text` nor `input_ids`{only}")))
        }
    }
}

/// The ids without the padding that a mask marks.
fn kept_ids(ids: &Value, row: &Object) -> Result<Vec<u32>, String> {
    let ids = ids.as_array().ok_or("has `input_ids` that are not a list")?;
    let beside = |name: &str| {
        let list = field(row, name).map(|list| list.as_array().filter(|list| list.len() == ids.len()));
        let wrong = || format!("has a `{name}` field that is not a list as long as `input_ids`");
        list.map(|list| list.ok_or_else(wrong)).transpose()
    };
    let (mask, labels) = (beside("attention_mask")?, beside("labels")?);
    let mut kept = Vec::with_capacity(ids.len());
    for (at, id) in ids.iter().enumerate() {
        if mask.is_some_and(|mask| is_off(&mask[at])) {
            continue;
        }
        if labels.is_some_and(|labels| labels[at] != *id) {
            return Err("has `labels` that differ from its `input_ids`, which is not supported".into());
        }
        let whole = id.as_f64().filter(|id| id.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(id));
        kept.push(whole.ok_or_else(|| {
            format!("has {:.40} among its `input_ids`, which is no token id", id.to_string())
        })? as u32);
    }
    Ok(kept)
}

/// Refuses a row that asks for anything but a loss on all its tokens, as one document.
pub(super) fn check_all_is_learnt(row: &Object) -> Result<(), String> {
    let has = |name| field(row, name).is_some();
    let padding = field(row, "attention_mask");
    let is_kept = |at: usize| !padding.and_then(|mask| mask.get(at)).is_some_and(is_off);
    for (name, value) in row {
        let list = value.as_array().map_or(&[][..], Vec::as_slice);
        let mut kept = list.iter().enumerate().filter(|(at, _)| is_kept(*at)).map(|(_, item)| item);
        let is_mask = name.ends_with("_mask") || name.ends_with("_masks");
        let meaning = match name.as_str() {
            "attention_mask" | "special_tokens_mask" => continue,
            _ if is_mask && kept.any(is_off) => "keeps tokens out of the loss",
            "position_ids" if kept.clone().skip(1).any(is_off) => "packs several documents",
            "seq_lengths" if list.len() > 1 => "packs several documents",
            // Ids are what was made of the other fields.
            _ if has("input_ids") => continue,
            "labels" if kept.any(|label| label.as_f64() == Some(IGNORED)) => "keeps tokens out of the loss",
            "messages" | "conversations" if !list.is_empty() => "is a conversation",
            "completion" if has("completion") && has("prompt") => "keeps its `prompt` out of the loss",
            _ => continue,
        };
        let (name, remedy) = (name.escape_debug(), "give rows of `text` or `input_ids` without it");
        return Err(format!("has a `{name}` field that {meaning}, which is not supported; {remedy}"));
    }
    Ok(())
}
