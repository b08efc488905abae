//! What to generate, and how its prompts form batches.

use std::ops::Range;

use super::sampling::Sampling;
use crate::{Result, config::Config};

/// More prompts than this run as several batches, one after the other.
const MAX_ROWS: usize = 128;

/// Prompts to continue. [`Request::new`] makes one, whose fields you can then set.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The token ids of each prompt.
    pub prompts: Vec<Vec<u32>>,
    /// The most tokens to add to each.
    pub max_new_tokens: usize,
    /// The tokens that end a text, such as those of [`Pretrained::end_ids`](crate::pretrained::Pretrained::end_ids).
    pub end_ids: Vec<u32>,
    /// What the logits are divided by. At 0, the likeliest token is chosen.
    pub temperature: f32,
    /// Keeps only the fewest of the likeliest tokens that together have this probability.
    pub top_p: Option<f32>,
    /// The same seed gives the same tokens, on any mesh.
    pub seed: u64,
}

/// Why a text ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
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
    /// Greedy, and with no token that ends a text.
    pub fn new(prompts: Vec<Vec<u32>>, max_new_tokens: usize) -> Self {
        Request { prompts, max_new_tokens, end_ids: Vec::new(), temperature: 0.0, top_p: None, seed: 0 }
    }

    pub(super) fn sampling(&self) -> Result<Sampling> {
        let &Request { temperature, top_p, .. } = self;
        if !(0.0..f32::INFINITY).contains(&temperature) {
            return Err(format!("the temperature is {temperature}, but must be 0 or more").into());
        }
        match top_p.filter(|&top_p| !(top_p > 0.0 && top_p <= 1.0)) {
            Some(top_p) => Err(format!("top_p is {top_p}, but must be above 0 and at most 1").into()),
            None => Ok(Sampling { temperature, top_p }),
        }
    }

    /// The random key of the first position of a prompt. Those of later positions count up from it.
    pub(super) fn first_key(&self, prompt: usize) -> i64 {
        const SCRAMBLE: u64 = 0xd6e8_feb8_6659_fd93;
        self.seed.wrapping_mul(SCRAMBLE).wrapping_add((prompt as u64) << 32) as i64
    }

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
        let (length, &Config { vocab, context, .. }) = (ids.len(), self);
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
