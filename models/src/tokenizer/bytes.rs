//! The bytes of one token, which may be only a part of a character.

use super::Tokenizer;
use crate::Result;

impl Tokenizer {
    /// The bytes that a token adds in the middle of a text. They need not be whole characters of UTF-8.
    pub fn token_bytes(&self, id: u32) -> Result<Vec<u8>> {
        // Decoders drop a leading space, so the token follows a copy of itself.
        let (once, twice) = (self.inner.decode(&[id], false)?, self.inner.decode(&[id, id], false)?);
        let text = twice.strip_prefix(&once).unwrap_or(&once);
        let spelling = self.inner.id_to_token(id).filter(|_| once.contains(char::REPLACEMENT_CHARACTER));
        let bytes = spelling.and_then(|spelling| match spelling.strip_prefix("<0x") {
            Some(rest) => Some(vec![u8::from_str_radix(rest.strip_suffix('>')?, 16).ok()?]),
            None => spelling.chars().map(byte_level).collect(),
        });
        Ok(bytes.unwrap_or_else(|| text.into()))
    }
}

/// The byte that a character stands for in byte-level BPE. Those that do not print are numbered from U+0100.
fn byte_level(character: char) -> Option<u8> {
    let mut unprintable = (0..=u8::MAX).filter(|byte| matches!(byte, 0..=b' ' | 0x7f..=0xa0 | 0xad));
    u8::try_from(character).ok().or_else(|| unprintable.nth(character as usize - 0x100))
}
