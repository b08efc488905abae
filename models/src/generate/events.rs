//! Reading the tokens that a step has chosen, and what an engine reports of them.

use std::time::{Duration, Instant};

use shardstep::Array;

use super::{
    request::Stop,
    sampling::Choice,
    scheduler::{Scheduler, Ticket},
};
use crate::Result;

/// News of one prompt's answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Event {
    /// The id that the prompt was added with, or its position in a request.
    pub prompt: usize,
    /// Its next token. There is none if it asks for none, or if the logits are [not finite](Stop::NotFinite).
    pub token: Option<u32>,
    /// Why this is its last event, if it is.
    pub stop: Option<Stop>,
    /// They are there if the prompt asks for them.
    pub logprobs: Option<Logprobs>,
    /// How many of the prompt's tokens were in the cache already.
    pub cached_tokens: usize,
}

/// Log-probabilities as the model gives them, before any penalty or temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// That of the event's token.
    pub chosen: f32,
    /// The likeliest tokens with theirs, in falling order.
    pub top: Vec<(u32, f32)>,
}

/// What an engine holds, and where its time has gone.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Statistics {
    /// The steps that read prompts, with their compilation.
    pub prefill: Duration,
    /// The first step that only decoded, with its compilation.
    pub first_step: Option<Duration>,
    /// All later steps that only decoded.
    pub later_steps: Duration,
    /// The tokens that those gave.
    pub later_tokens: usize,
    /// The size of this rank's part of the cache.
    pub cache_bytes: usize,
    /// The answers that are under way.
    pub running: usize,
    /// Those that wait for a seat or for memory.
    pub waiting: usize,
    /// The tokens that the cache can hold.
    pub cache_tokens: usize,
    /// The part of that which running answers hold.
    pub used_cache_tokens: usize,
    /// The steps so far.
    pub steps: u64,
    /// The tokens of prompts that were computed.
    pub prompt_tokens: u64,
    /// Those that were found in the cache instead.
    pub cached_tokens: u64,
    /// The tokens of all answers.
    pub new_tokens: u64,
    /// How often an answer gave up its memory, to be read again later.
    pub preemptions: u64,
}

/// A step whose tokens the host has yet to read.
pub(super) struct Flight {
    pub choice: Choice<Array>,
    pub answers: Vec<Vec<Ticket>>,
    pub reads_prompts: bool,
}

pub(super) struct Ledger {
    /// Those that the caller has yet to get.
    pub events: Vec<Event>,
    pub statistics: Statistics,
    /// The time up to which steps have been charged.
    pub clock: Instant,
}

impl Ledger {
    pub fn new(statistics: Statistics) -> Self {
        Ledger { events: Vec::new(), statistics, clock: Instant::now() }
    }

    /// Waits for a step, and gives its tokens to the sequences that have not ended meanwhile.
    pub fn land(
        &mut self,
        Flight { choice, answers, reads_prompts }: &Flight,
        scheduler: &mut Scheduler,
    ) -> Result {
        let (tokens, logprobs) =
            (choice.tokens.gather::<i64>()?, choice.logprobs.as_ref().map(Array::gather::<f32>).transpose()?);
        let likeliest = match &choice.likeliest {
            Some((values, tokens)) => Some((values.gather::<f32>()?, tokens.gather::<i64>()?)),
            None => None,
        };
        let rows = answers
            .iter()
            .enumerate()
            .flat_map(|(lane, own)| own.iter().enumerate().map(move |(row, &ticket)| (lane, row, ticket)));
        let before = self.events.len();
        for (lane, row, ticket) in rows {
            let Some(sequence) = scheduler.sequences.get_mut(&ticket) else { continue };
            let token = u32::try_from(tokens[[lane, row]]).ok();
            token.into_iter().for_each(|token| sequence.push(token));
            let (prompt, length) = (&sequence.prompt, sequence.prompt.ids.len());
            let stop = match token {
                None => Some(Stop::NotFinite),
                Some(token) if prompt.end_ids.contains(&token) => Some(Stop::EndOfText),
                _ if length - sequence.prompt_length == prompt.max_new_tokens => Some(Stop::Length),
                _ => (length == sequence.last_length).then_some(Stop::Context),
            };
            let logprobs = token.and(prompt.sampling.logprobs).zip(logprobs.as_ref()).map(|(count, all)| {
                let top = likeliest.iter().flat_map(|(values, tokens)| {
                    (0..count.min(tokens.shape()[2]))
                        .map(|at| (tokens[[lane, row, at]] as u32, values[[lane, row, at]]))
                });
                Logprobs { chosen: all[[lane, row]], top: top.collect() }
            });
            self.events.push(Event {
                prompt: sequence.id,
                token,
                stop,
                logprobs,
                cached_tokens: sequence.cached.unwrap_or(0),
            });
            if stop == Some(Stop::NotFinite) {
                scheduler.forget_prefixes();
            }
            if stop.is_some() {
                scheduler.remove(ticket);
            }
        }
        let (own, count) = (&mut self.statistics, self.events.len() - before);
        let time = std::mem::replace(&mut self.clock, Instant::now()).elapsed();
        own.new_tokens += count as u64;
        match own.first_step {
            _ if *reads_prompts => own.prefill += time,
            None => own.first_step = Some(time),
            Some(_) => {
                (own.later_steps, own.later_tokens) = (own.later_steps + time, own.later_tokens + count)
            }
        }
        Ok(())
    }
}
