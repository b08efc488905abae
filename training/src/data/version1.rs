//! The tokens that a run with `shardstep_train` = 1 was given, which it needs again to resume. Nothing here may change.
//!
//! Such a run knew only `tokenizer.json`. It told the format by the name or the first line, tokenized each piece of a
//! text by itself, put the tokenizer's own tokens around the first piece whatever that held, added no end-of-text
//! token, and ignored masks of the loss.

use std::io::BufRead;

use rayon::prelude::*;

use serde_json::Value;

use super::{
    DataFormat, DataSource, Writer,
    fields::{self, Object, Tokens},
    json,
    records::Records,
    source::NO_TOKENIZER,
    text,
};
use crate::Result;

const PIECES_AT_ONCE: usize = 64;

/// Reads `input`, which starts with `head`, into `rows`.
pub(super) fn read(
    source: &DataSource,
    head: &[u8],
    input: &mut dyn BufRead,
    rows: &mut Writer,
) -> Result<DataFormat> {
    let path = source.reading.tokenizer.map(|tokenizer| tokenizer.folder().join("tokenizer.json"));
    let mut tokenizer = path.map(tokenizers::Tokenizer::from_file).transpose()?;
    if let Some(tokenizer) = &mut tokenizer {
        tokenizer.with_padding(None).with_truncation(None)?;
    }
    let encode = |line: usize, text: &str, is_first: bool| -> Result<Vec<u32>> {
        let encoding = source.tokenizer(line, tokenizer.as_ref())?.encode_fast(text, is_first);
        Ok(encoding.map_err(|error| source.untokenizable(line, error))?.get_ids().to_vec())
    };
    if is_json(source, head) {
        let tokenize = |row: &Object| Ok(Tokens { ids: ids(row, tokenizer.as_ref())?, answers: None });
        let mut records = Records::new(source, rows, &tokenize);
        json::read_lines(source, input, &mut records)?;
        return records.flush().map(|()| DataFormat::JsonLines);
    }

    let (mut pieces, mut is_first) = (Vec::new(), true);
    let mut add = |pieces: Vec<(usize, String, bool)>| {
        let encoded: Vec<_> =
            pieces.par_iter().map(|(line, text, first)| encode(*line, text, *first)).collect();
        pieces.iter().zip(encoded).try_for_each(|((line, ..), ids)| source.push(rows, *line, &ids?))
    };
    text::for_each_piece(source, input, cut, |line, text| {
        pieces.push((line, text, std::mem::take(&mut is_first)));
        if pieces.len() < PIECES_AT_ONCE { Ok(()) } else { add(std::mem::take(&mut pieces)) }
    })?;
    add(pieces)?;
    rows.end_document().map(|()| DataFormat::Text)
}

/// A row's `input_ids` without their padding, or else those of its `text`.
fn ids(row: &Object, tokenizer: Option<&tokenizers::Tokenizer>) -> Result<Vec<u32>, String> {
    let is_padding = |at: &usize| {
        let mark = row.get("attention_mask").and_then(|mask| mask.get(at));
        mark.is_some_and(|mark| mark.as_f64() == Some(0.0) || *mark == false)
    };
    match (row.get("input_ids"), row.get("text")) {
        (Some(Value::Array(ids)), _) => {
            (0..ids.len()).filter(|at| !is_padding(at)).map(|at| fields::token_id(&ids[at])).collect()
        }
        (_, Some(Value::String(text))) => {
            let encoding = tokenizer.ok_or(NO_TOKENIZER)?.encode_fast(text.as_str(), true);
            Ok(encoding.map_err(|error| format!("cannot be tokenized: {error}"))?.get_ids().to_vec())
        }
        _ => Err("has neither `text` nor `input_ids`".into()),
    }
}

fn is_json(source: &DataSource, head: &[u8]) -> bool {
    let extension = source.path.extension().unwrap_or_default().to_ascii_lowercase();
    let blank = head.len() - head.trim_ascii_start().len();
    let end = blank + head[blank..].iter().take_while(|&&byte| byte != b'\n').count();
    let first = head[..end].split(|&byte| byte == b'\r').find(|line| !line.trim_ascii().is_empty());
    ["jsonl", "ndjson", "json"].iter().any(|known| extension == *known)
        || first.is_some_and(|line| serde_json::from_slice::<Object>(line).is_ok())
}

/// After the last word, or else the last line, or else anywhere.
fn cut(bytes: &[u8]) -> Option<usize> {
    text::last_place(bytes, |a, b| a.is_ascii_alphanumeric() && b == b' ')
        .or_else(|| text::last_place(bytes, |a, b| a == b'\n' && !b.is_ascii_whitespace()))
        .or_else(|| text::last_character(bytes))
}
