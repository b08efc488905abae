//! Plain text, as one document that is tokenized in pieces.

use std::io::Read;

use rayon::prelude::*;

use super::Source;
use crate::Result;

const PIECE_BYTES: usize = 64 << 10;
const PIECES_AT_ONCE: usize = 64;

pub(super) fn read(source: &mut Source, input: &mut dyn Read) -> Result {
    let (mut bytes, mut line, mut is_first, mut is_over) = (Vec::new(), 1, true, false);
    while !is_over && !(source.reading.is_cancelled)() {
        let mut pieces = Vec::new();
        while !is_over && pieces.len() < PIECES_AT_ONCE {
            let wanted = PIECE_BYTES - bytes.len();
            is_over =
                input.take(wanted as u64).read_to_end(&mut bytes).map_err(|e| source.unreadable(e))? < wanted;
            let rest = bytes.split_off(if is_over { bytes.len() } else { cut(&bytes) });
            // Files that were joined have a byte order mark at the start of each part.
            let text =
                source.text(line, &bytes)?.replace("\r\n", "\n").replace('\r', "\n").replace('\u{feff}', "");
            let lines = text.matches('\n').count();
            pieces.push((line, text, std::mem::take(&mut is_first)));
            (bytes, line) = (rest, line + lines);
        }
        let encode = |(line, text, is_first): &(usize, String, bool)| source.encode(*line, text, *is_first);
        let encoded: Vec<_> = pieces.par_iter().map(encode).collect();
        pieces.iter().zip(encoded).try_for_each(|((line, ..), ids)| source.push(*line, &ids?))?;
    }
    source.rows.end_document()
}

/// Where to end a piece: at best after a word, where tokenizers cut anyway, and never within a character or a CRLF.
fn cut(bytes: &[u8]) -> usize {
    let last = |fits: fn(u8, u8) -> bool| bytes.windows(2).rposition(|pair| fits(pair[0], pair[1]));
    let after_word = last(|a, b| a.is_ascii_alphanumeric() && b == b' ');
    let after_line = || last(|a, b| a == b'\n' && !b.is_ascii_whitespace());
    let anywhere = || last(|a, b| a != b'\r' && b & 0xc0 != 0x80);
    after_word.or_else(after_line).or_else(anywhere).map_or(bytes.len(), |at| at + 1)
}

#[cfg(test)]
mod tests {
    use super::cut;

    #[test]
    fn a_piece_ends_where_it_splits_least() {
        for (text, piece) in [
            ("one two, <|end|>\n\nx", "one"),
            ("一二\n\n三四", "一二\n\n"),
            ("一二三", "一二"),
            ("ab\r\n", "ab"),
        ] {
            assert_eq!(&text[..cut(text.as_bytes())], piece);
        }
    }
}
