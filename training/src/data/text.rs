//! Plain text, as one document.

use std::io::Read;

use shardstep_models::models::Document;

use super::{DataSource, Writer};
use crate::Result;

const PIECE_BYTES: usize = 64 << 10;

pub(super) fn read(
    source: &DataSource,
    input: &mut dyn Read,
    rows: &mut Writer,
    mut document: Document,
) -> Result {
    let mut from = 1;
    for_each_piece(source, input, last_character, |line, text| {
        let ids = document.push(&text).map_err(|error| source.untokenizable(from, error))?;
        source.push(rows, from, &ids)?;
        from = if ids.is_empty() { from } else { line };
        Ok(())
    })?;
    source.push(rows, from, &document.finish().map_err(|error| source.untokenizable(from, error))?)?;
    rows.end_document()
}

/// Passes on the text in pieces, each with its first line. `cut` says where in 64 KiB a piece may end.
pub(super) fn for_each_piece(
    source: &DataSource,
    input: &mut dyn Read,
    cut: fn(&[u8]) -> Option<usize>,
    mut take: impl FnMut(usize, String) -> Result,
) -> Result {
    let (mut bytes, mut line, mut is_over) = (Vec::new(), 1, false);
    while !is_over && !(source.reading.is_cancelled)() {
        let wanted = PIECE_BYTES - bytes.len();
        is_over =
            input.take(wanted as u64).read_to_end(&mut bytes).map_err(|e| source.unreadable(e))? < wanted;
        let rest = bytes.split_off(cut(&bytes).filter(|_| !is_over).unwrap_or(bytes.len()));
        // Files that were joined have a byte order mark at the start of each part.
        let text =
            source.text(line, &bytes)?.replace("\r\n", "\n").replace('\r', "\n").replace('\u{feff}', "");
        let lines = text.matches('\n').count();
        take(line, text)?;
        (bytes, line) = (rest, line + lines);
    }
    Ok(())
}

/// The last place between two bytes that `fits`.
pub(super) fn last_place(bytes: &[u8], fits: fn(u8, u8) -> bool) -> Option<usize> {
    bytes.windows(2).rposition(|pair| fits(pair[0], pair[1])).map(|at| at + 1)
}

/// The last place that is not within a character or a CRLF.
pub(super) fn last_character(bytes: &[u8]) -> Option<usize> {
    last_place(bytes, |a, b| a != b'\r' && b & 0xc0 != 0x80)
}
