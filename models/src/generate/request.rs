//! What to generate, and how its prompts form batches.

use std::ops::Range;

use super::Sampling;
use crate::{Config, Result};

/// More prompts than this run as several batches, one after the other.
const MAX_ROWS: usize = 128;

/// Prompts to continue.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The token ids of each prompt.
    pub prompts: Vec<Vec<u32>>,
    /// The most tokens to add to each.
    pub max_new_tokens: usize,
    /// The tokens that end a text.
    pub end_ids: Vec<u32>,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// The most bytes that a rank may hold.
    pub memory_limit: Option<usize>,
}

/// Why a text ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// Its last token is one of the request's `end_ids`.
    EndOfText,
    /// It has `max_new_tokens`.
    Length,
    /// With its prompt, it fills the model's context.
    Context,
}

/// Prompts that run together, padded on the left to one length.
#[derive(Clone)]
pub(super) struct Batch {
    pub prompts: Range<usize>,
    pub length: usize,
    /// The most tokens that any of them can get.
    pub steps: usize,
}

impl Request {
    /// As few batches as possible, of nearly equal size. The first is the largest.
    pub(super) fn batches(&self, config: &Config) -> Result<Vec<Batch>> {
        let count = self.prompts.len();
        if count == 0 {
            return Err("there is no prompt".into());
        }
        for (ids, number) in self.prompts.iter().zip(1..) {
            config.check_prompt(&format!("prompt {number}"), ids)?;
        }
        let rows = count.div_ceil(count.div_ceil(MAX_ROWS));
        let batch = |(prompts, index): (&[Vec<u32>], usize)| {
            let lengths = prompts.iter().map(Vec::len);
            let room = config.context - lengths.clone().min().unwrap_or(0);
            Batch {
                prompts: index * rows..index * rows + prompts.len(),
                length: lengths.max().unwrap_or(0),
                steps: self.max_new_tokens.min(room),
            }
        };
        Ok(self.prompts.chunks(rows).zip(0..).map(batch).collect())
    }

    /// Why `prompt` ends with `token`, the last of `count` new ones, if it does.
    pub(super) fn stop(&self, config: &Config, prompt: usize, token: u32, count: usize) -> Option<Stop> {
        if self.end_ids.contains(&token) {
            Some(Stop::EndOfText)
        } else if count == self.max_new_tokens {
            Some(Stop::Length)
        } else {
            (self.prompts[prompt].len() + count == config.context).then_some(Stop::Context)
        }
    }
}

impl Config {
    /// Refuses a prompt that this model cannot continue. `place` names the prompt in the message.
    pub fn check_prompt(&self, place: &str, ids: &[u32]) -> Result {
        let (length, Config { vocab, context, .. }) = (ids.len(), *self);
        let problem = if length == 0 {
            "is empty".to_owned()
        } else if length >= context {
            format!("has {length} tokens, which leaves no room in the model's context of {context}")
        } else if let Some(id) = ids.iter().find(|&&id| id as usize >= vocab) {
            format!("has the token id {id}, which is out of range for the model's vocabulary of {vocab}")
        } else {
            return Ok(());
        };
        Err(format!("{place} {problem}").into())
    }
}
