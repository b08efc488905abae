//! JSON Lines, with a document on each line.

use std::io::{BufRead, Read};

use rayon::prelude::*;
use serde_json::{Map, Value};

use super::Source;
use crate::Result;

pub(super) const MOST_LINE_BYTES: u64 = 64 << 20;
const BYTES_AT_ONCE: usize = 4 << 20;

pub(super) fn is_row(line: &[u8]) -> bool {
    let first = lines_in(line).find(|line| !line.trim_ascii().is_empty());
    first.is_some_and(|line| serde_json::from_slice::<Map<String, Value>>(line).is_ok())
}

/// The lines of what was read up to a line feed. There are several where carriage returns alone end them.
fn lines_in(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.strip_suffix(b"\r\n").unwrap_or(bytes).split(|&byte| byte == b'\r')
}

pub(super) fn read(source: &mut Source, input: &mut dyn BufRead) -> Result {
    let (mut number, mut is_over) = (0, false);
    while !is_over && !(source.reading.is_cancelled)() {
        let (mut lines, mut total) = (Vec::new(), 0);
        while !is_over && total < BYTES_AT_ONCE {
            let mut line = Vec::new();
            let read = input.take(MOST_LINE_BYTES + 1).read_until(b'\n', &mut line);
            is_over = read.map_err(|error| source.unreadable(error))? == 0;
            if line.len() as u64 > MOST_LINE_BYTES {
                return Err(
                    source.refuse(number + 1, format_args!("is longer than {} MiB", MOST_LINE_BYTES >> 20))
                );
            }
            total += line.len();
            for line in lines_in(&line) {
                number += 1;
                lines.push((number, line.to_vec()));
            }
        }
        let documents: Vec<_> =
            lines.par_iter().map(|(number, line)| document(source, *number, line)).collect();
        for ((number, _), ids) in lines.iter().zip(documents) {
            if let Some(ids) = ids? {
                source.push(*number, &ids)?;
                source.rows.end_document()?;
            }
        }
    }
    Ok(())
}

/// The ids of a line, unless it is blank.
fn document(source: &Source, number: usize, line: &[u8]) -> Result<Option<Vec<u32>>> {
    let line = source.text(number, line)?.trim_start_matches('\u{feff}').trim();
    if line.is_empty() {
        return Ok(None);
    }
    let row = match serde_json::from_str(line) {
        Ok(Value::Object(row)) => row,
        Ok(_) => return Err(source.refuse(number, "is not a JSON object; each row needs a line of its own")),
        Err(error) => {
            let cause = error.to_string().replace(" at line 1 ", " at ");
            return Err(source.refuse(number, format_args!("is not a whole JSON object: {cause}")));
        }
    };
    let field = |name: &str| row.get(name).filter(|value| !value.is_null());
    Ok(Some(match (field("input_ids"), field("text")) {
        (Some(ids), _) => kept_ids(ids, field("attention_mask"), field("labels"))
            .map_err(|why| source.refuse(number, why))?,
        (None, Some(Value::String(text))) => source.encode(number, text, true)?,
        (None, Some(_)) => return Err(source.refuse(number, "has a `text` that is not a string")),
        (None, None) => return Err(source.refuse(number, "has neither `text` nor `input_ids`")),
    }))
}

/// The ids without the padding that a mask marks.
fn kept_ids(ids: &Value, mask: Option<&Value>, labels: Option<&Value>) -> Result<Vec<u32>, String> {
    let ids = ids.as_array().ok_or("has `input_ids` that are not a list")?;
    let beside = |name: &str, list: &'_ Value| match list.as_array() {
        Some(list) if list.len() == ids.len() => Ok(list.clone()),
        _ => Err(format!("has a `{name}` field that is not a list as long as `input_ids`")),
    };
    let mask = mask.map(|mask| beside("attention_mask", mask)).transpose()?;
    let labels = labels.map(|labels| beside("labels", labels)).transpose()?;
    let mut kept = Vec::with_capacity(ids.len());
    for (at, id) in ids.iter().enumerate() {
        if mask.as_ref().is_some_and(|mask| mask[at].as_f64() == Some(0.0) || mask[at] == false) {
            continue;
        }
        if labels.as_ref().is_some_and(|labels| labels[at] != *id) {
            return Err("has `labels` that differ from its `input_ids`, which is not supported".into());
        }
        let whole = id.as_f64().filter(|id| id.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(id));
        kept.push(whole.ok_or_else(|| {
            format!("has {:.40} among its `input_ids`, which is no token id", id.to_string())
        })? as u32);
    }
    Ok(kept)
}
