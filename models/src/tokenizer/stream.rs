//! Token ids back to text, as they arrive.

use std::ops::Range;

use crate::Result;

/// So many of a prompt's last tokens are context enough, if they begin with a whole character.
const CONTEXT: Range<usize> = 8..16;

/// Turns tokens into text piece by piece. It holds back the bytes of an unfinished character, and text that may yet
/// become a stop string.
pub struct TextStream<'a> {
    tokenizer: &'a tokenizers::Tokenizer,
    ids: Vec<u32>,
    /// This many of `ids` are only context: a token's text, such as a leading space, depends on what precedes it.
    decoded: usize,
    stops: Vec<String>,
    /// The end of the text so far, with which a stop string begins.
    held: String,
    is_stopped: bool,
}

impl<'a> TextStream<'a> {
    pub(super) fn new(tokenizer: &'a tokenizers::Tokenizer, prompt: &[u32]) -> Self {
        let is_whole = |text: String| !text.is_empty() && !text.starts_with(char::REPLACEMENT_CHARACTER);
        let mut ends = CONTEXT.map(|count| &prompt[prompt.len().saturating_sub(count)..]);
        let ids =
            ends.find(|ids| tokenizer.decode(ids, false).is_ok_and(is_whole)).unwrap_or(prompt).to_vec();
        TextStream {
            tokenizer,
            decoded: ids.len(),
            ids,
            stops: Vec::new(),
            held: String::new(),
            is_stopped: false,
        }
    }

    /// Ends the text just before the first of these stop strings, which may span several tokens. Empty ones are ignored.
    #[must_use]
    pub fn stop_at(self, strings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        TextStream {
            stops: strings.into_iter().map(Into::into).filter(|stop| !stop.is_empty()).collect(),
            ..self
        }
    }

    /// Whether the text has met a stop string. Later tokens then add nothing.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// Adds a token, and returns the text that is now complete.
    pub fn push(&mut self, id: u32) -> Result<String> {
        if self.is_stopped {
            return Ok(String::new());
        }
        self.ids.push(id);
        let text = self.undecoded()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        let mut text = self.settle(&text);
        let may_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[at..]));
        if let Some(at) = text.char_indices().map(|(at, _)| at).find(may_stop).filter(|_| !self.is_stopped) {
            self.held = text.split_off(at);
        }
        Ok(text)
    }

    /// The text held back so far, with U+FFFD for an unfinished character.
    pub fn pending(&self) -> Result<String> {
        Ok(self.held.clone() + &self.undecoded()?)
    }

    /// Returns that text, up to any stop string in it. Call this after the last token.
    pub fn finish(&mut self) -> Result<String> {
        Ok(self.settle(&self.undecoded()?))
    }

    /// Takes `text` as that of all tokens so far, and returns it after what was held, up to any stop string.
    fn settle(&mut self, text: &str) -> String {
        self.ids.drain(..self.decoded);
        self.decoded = self.ids.len();
        let mut text = std::mem::take(&mut self.held) + text;
        if let Some(at) = self.stops.iter().filter_map(|stop| text.find(stop)).min() {
            text.truncate(at);
            self.is_stopped = true;
        }
        text
    }

    fn undecoded(&self) -> Result<String> {
        let before = self.tokenizer.decode(&self.ids[..self.decoded], false)?;
        let after = self.tokenizer.decode(&self.ids, false)?;
        let shared = before.chars().zip(after.chars()).take_while(|(a, b)| a == b).count();
        Ok(after.chars().skip(shared).collect())
    }
}
