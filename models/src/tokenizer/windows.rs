//! Tokenizing a long text in bounded memory, with the result that the whole text would give.
//!
//! A tokenizer treats the two ends of a text specially, and may merge across any cut. So the text is tokenized in
//! windows that overlap, and one window takes over from another in the middle of their overlap, which is far from
//! the end of either. Both must have the same tokens there.

use std::ops::Range;

use rayon::prelude::*;

use crate::Result;

/// The new text in a window.
pub(super) const STRIDE: usize = 64 << 10;
const WINDOWS_AT_ONCE: usize = 32;
/// A third of an overlap. The middle third is the seam.
const SEAM: usize = 512;
/// How many other starts a window may try.
const SHIFTS: usize = 256;
const LONGEST_WINDOW: usize = 1 << 20;

/// Part of the text, and its tokens. Places are bytes from the start of the whole text.
#[derive(Default)]
struct Window {
    span: Range<usize>,
    /// The place and the id of each.
    tokens: Vec<(usize, u32)>,
}

impl Window {
    /// The tokens that start within `span`.
    fn within(&self, span: Range<usize>) -> &[(usize, u32)] {
        let index = |place| self.tokens.partition_point(|token| token.0 < place);
        &self.tokens[index(span.start)..index(span.end)]
    }
}

/// A text that arrives in parts.
pub(super) struct Windows<'a> {
    tokenizer: &'a tokenizers::Tokenizer,
    /// The text from the place `dropped` on.
    text: String,
    dropped: usize,
    last: Window,
    /// The tokens that start before this place have been given out.
    given: usize,
}

impl<'a> Windows<'a> {
    pub fn new(tokenizer: &'a tokenizers::Tokenizer) -> Self {
        Windows { tokenizer, text: String::new(), dropped: 0, last: Window::default(), given: 0 }
    }

    /// Adds text, and gives the ids that are settled by now.
    pub fn push(&mut self, mut text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        while !text.is_empty() {
            let part;
            (part, text) = text.split_at(text.floor_char_boundary(STRIDE));
            self.text += part;
            if self.end() - self.last.span.end >= WINDOWS_AT_ONCE * STRIDE {
                self.advance(&mut ids)?;
            }
        }
        Ok(ids)
    }

    /// Gives the remaining ids.
    pub fn finish(mut self) -> Result<Vec<u32>> {
        if self.end() <= STRIDE {
            return Ok(self.tokenizer.encode_fast(self.text, false)?.get_ids().to_vec());
        }
        let mut ids = Vec::new();
        self.advance(&mut ids)?;
        ids.extend(self.last.within(self.given..usize::MAX).iter().map(|token| token.1));
        Ok(ids)
    }

    fn end(&self) -> usize {
        self.dropped + self.text.len()
    }

    /// Tokenizes all the text that has arrived.
    fn advance(&mut self, ids: &mut Vec<u32>) -> Result {
        let starts = (self.last.span.end..self.end()).step_by(STRIDE);
        let spans = Vec::from_iter(starts.map(|start| start.saturating_sub(3 * SEAM)..start + STRIDE));
        let windows: Result<Vec<_>> = spans.into_par_iter().map(|span| self.window(span)).collect();
        for window in windows? {
            self.last = if self.last.span.is_empty() { window } else { self.take_over(window, ids)? };
        }
        self.text.drain(..self.last.span.start - self.dropped);
        self.dropped = self.last.span.start;
        Ok(())
    }

    /// The window on `span`, as far as that is whole characters of the text that is held.
    fn window(&self, span: Range<usize>) -> Result<Window> {
        let [start, end] = [span.start, span.end]
            .map(|place| self.text.floor_char_boundary(place.saturating_sub(self.dropped)));
        let encoding = self.tokenizer.encode(&self.text[start..end], false)?;
        let span = self.dropped + start..self.dropped + end;
        let places = encoding.get_offsets().iter().map(|offsets| span.start + offsets.0);
        Ok(Window { tokens: places.zip(encoding.get_ids().iter().copied()).collect(), span })
    }

    /// Gives out the last window's ids up to its seam, and returns the window that goes on to the end of `next`.
    fn take_over(&mut self, next: Window, ids: &mut Vec<u32>) -> Result<Window> {
        let Range { start, end } = self.last.span;
        let seam = end - 2 * SEAM..end - SEAM;
        let expected = self.last.within(seam.clone());
        let agrees = |window: &Window| !expected.is_empty() && window.within(seam.clone()) == expected;
        let whole = start..next.span.end;
        // In a run such as `=====`, the tokens depend on where the run starts, so another start may be needed.
        let shift = |span: Range<usize>| {
            let fits = |&start: &usize| self.window(start..end).is_ok_and(|overlap| agrees(&overlap));
            let start = span.clone().take(if expected.is_empty() { 0 } else { SHIFTS }).find(fits)?;
            self.window(start..span.end).ok().filter(agrees)
        };
        match if agrees(&next) { Some(next) } else { shift(next.span) } {
            Some(next) => {
                ids.extend(self.last.within(self.given..seam.start).iter().map(|token| token.1));
                self.given = seam.start;
                Ok(next)
            }
            None if whole.len() <= LONGEST_WINDOW => self.window(whole),
            None => {
                Err(format!("it has a word or a gap of about {} MiB or more", LONGEST_WINDOW >> 20).into())
            }
        }
    }
}
