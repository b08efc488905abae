//! JSON Lines, with a document on each line.

use std::io::{BufRead, Read};

use rayon::prelude::*;
use serde_json::Value;

use super::{DataSource, Writer, fields::Object};
use crate::Result;

pub(super) const MOST_LINE_BYTES: u64 = 64 << 20;
const BYTES_AT_ONCE: usize = 4 << 20;

/// Gives the ids of the row on a line.
type Ids<'a> = &'a (dyn Fn(usize, &Object) -> Result<Vec<u32>> + Sync);

/// The lines of what was read up to a line feed. There are several where carriage returns alone end them.
fn lines_in(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.strip_suffix(b"\r\n").unwrap_or(bytes).split(|&byte| byte == b'\r')
}

pub(super) fn read(source: &DataSource, input: &mut dyn BufRead, rows: &mut Writer, ids: Ids) -> Result {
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
            lines.par_iter().map(|(number, line)| document(source, *number, line, ids)).collect();
        for ((number, _), ids) in lines.iter().zip(documents) {
            if let Some(ids) = ids? {
                source.push(rows, *number, &ids)?;
                rows.end_document()?;
            }
        }
    }
    Ok(())
}

/// The ids of a line, unless it is blank.
fn document(source: &DataSource, number: usize, line: &[u8], ids: Ids) -> Result<Option<Vec<u32>>> {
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
    ids(number, &row).map(Some)
}
