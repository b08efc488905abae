//! The tokens of a document to train on, which may arrive in parts.

use super::{Tokenizer, windows::Windows};
use crate::Result;

/// The last ids wait until the end is known. An end-of-text token is looked for among this many.
const HELD: usize = 16;

/// Gives the ids of [`Tokenizer::encode`], and then an end-of-text token, unless the text ends with one or is empty.
pub struct Document<'a> {
    tokenizer: &'a Tokenizer,
    end_ids: &'a [u32],
    windows: Windows<'a>,
    held: Vec<u32>,
    has_begun: bool,
}

impl<'a> Document<'a> {
    /// Any of `end_ids` ends a text, and the first is the one to add.
    pub(super) fn new(tokenizer: &'a Tokenizer, end_ids: &'a [u32]) -> Self {
        Document {
            tokenizer,
            end_ids,
            windows: Windows::new(&tokenizer.inner),
            held: Vec::new(),
            has_begun: false,
        }
    }

    /// Adds text, and gives the ids that are settled by now.
    pub fn push(&mut self, text: &str) -> Result<Vec<u32>> {
        let mut ids = std::mem::take(&mut self.held);
        ids.extend(self.windows.push(text)?);
        if ids.len() > HELD && !std::mem::replace(&mut self.has_begun, true) {
            ids.splice(..0, self.tokenizer.missing_opening(&ids).iter().copied());
        }
        self.held = ids.split_off(ids.len().saturating_sub(HELD));
        Ok(ids)
    }

    /// Gives the remaining ids.
    pub fn finish(self) -> Result<Vec<u32>> {
        let Document { tokenizer, end_ids, windows, held: mut ids, has_begun } = self;
        ids.extend(windows.finish()?);
        if ids.is_empty() {
            return Ok(ids);
        }
        if !has_begun {
            ids.splice(..0, tokenizer.missing_opening(&ids).iter().copied());
        }
        ids.extend(tokenizer.missing_closing(&ids));
        // An editor leaves a line end after the last token.
        let is_blank = |ids| tokenizer.inner.decode(ids, false).is_ok_and(|text| text.trim().is_empty());
        let end = (ids.len().saturating_sub(HELD)..ids.len()).rfind(|&at| end_ids.contains(&ids[at]));
        if !end.is_some_and(|at| is_blank(&ids[at + 1..])) {
            ids.extend(end_ids.first());
        }
        Ok(ids)
    }
}
