//! Token ids back to text, as they arrive.

use crate::Result;

/// Turns tokens into text piece by piece, holding back the bytes of an unfinished character.
pub struct TextStream<'a> {
    tokenizer: &'a tokenizers::Tokenizer,
    ids: Vec<u32>,
    /// This many of `ids` are only context: a token's text, such as a leading space, depends on what precedes it.
    decoded: usize,
}

impl<'a> TextStream<'a> {
    pub(super) fn new(tokenizer: &'a tokenizers::Tokenizer, prompt: &[u32]) -> Self {
        TextStream { tokenizer, ids: prompt.to_vec(), decoded: prompt.len() }
    }

    /// Adds a token, and returns the text that is now complete.
    pub fn push(&mut self, id: u32) -> Result<String> {
        self.ids.push(id);
        let text = self.pending()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.ids.drain(..self.decoded);
        self.decoded = self.ids.len();
        Ok(text)
    }

    /// The text held back so far, with U+FFFD for an unfinished character.
    pub fn pending(&self) -> Result<String> {
        let before = self.tokenizer.decode(&self.ids[..self.decoded], false)?;
        let after = self.tokenizer.decode(&self.ids, false)?;
        let shared = before.chars().zip(after.chars()).take_while(|(a, b)| a == b).count();
        Ok(after.chars().skip(shared).collect())
    }
}
