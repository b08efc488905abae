//! Text to token ids, and ids back to text as they arrive.

use std::path::Path;

use crate::{Result, config::read_text};

/// A checkpoint's `tokenizer.json`.
pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    /// Reads the tokenizer in a folder, if it has one.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join("tokenizer.json");
        let Some(text) = read_text(&path)? else { return Ok(None) };
        let mut tokenizer: tokenizers::Tokenizer =
            text.parse().map_err(|error| format!("{} is not a tokenizer: {error}", path.display()))?;
        // Settings left over from training would cut or pad a prompt in silence.
        tokenizer.with_padding(None).with_truncation(None)?;
        Ok(Some(Tokenizer(tokenizer)))
    }

    /// The ids of a text, with any that the tokenizer puts around a text, such as Llama's first token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode_fast(text, true)?.get_ids().to_vec())
    }

    /// The ids of a text that already spells out its special tokens, as a rendered chat does.
    pub fn encode_verbatim(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode_fast(text, false)?.get_ids().to_vec())
    }

    /// A decoder for the tokens that follow `prompt`.
    pub fn stream(&self, prompt: &[u32]) -> TextStream<'_> {
        TextStream { tokenizer: &self.0, ids: prompt.to_vec(), decoded: prompt.len() }
    }
}

/// Turns tokens into text piece by piece, holding back the bytes of an unfinished character.
pub struct TextStream<'a> {
    tokenizer: &'a tokenizers::Tokenizer,
    ids: Vec<u32>,
    /// This many of `ids` are only context: a token's text, such as a leading space, depends on what precedes it.
    decoded: usize,
}

impl TextStream<'_> {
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A SentencePiece tokenizer as Llama 2 has, saved with truncation on.
    fn sentencepiece() -> Tokenizer {
        let file = json!({
            "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
            "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            "decoder": {"type": "Sequence", "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ]},
            "model": {
                "type": "BPE", "byte_fallback": true, "merges": [["▁", "a"]],
                "vocab": {"▁": 0, "a": 1, "▁a": 2, "<0xE2>": 3, "<0x82>": 4, "<0xAC>": 5},
            },
        });
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
        Tokenizer::read(folder.path()).unwrap().unwrap()
    }

    #[test]
    fn a_prompt_is_never_truncated() {
        assert_eq!(sentencepiece().encode("a a€").unwrap(), [1, 2, 3, 4, 5]);
    }

    #[test]
    fn a_stream_keeps_spaces_and_whole_characters() {
        let tokenizer = sentencepiece();
        let mut stream = tokenizer.stream(&[1]);
        let pieces = [2, 3, 4, 5, 2, 3].map(|id| stream.push(id).unwrap());
        assert_eq!(pieces, [" a", "", "", "€", " a", ""]);
        assert_eq!(stream.pending().unwrap(), "\u{fffd}");
    }
}
