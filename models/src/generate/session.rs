//! The cache and the two steps that serve a workload, and the run of one request on them.

use std::time::{Duration, Instant};

use shardstep::{
    Array, Data, Job, Plan, Step,
    ndarray::{Array1, Array2},
};

use super::{
    planning::{Decode, Prefill, Workload},
    request::{Batch, Request, Stop},
    state::{Rows, State},
};
use crate::{Result, model::Model, placement};

/// News of one prompt's continuation.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Event {
    /// The prompt's position in the request.
    pub prompt: usize,
    /// Its next token. There is none only if the request asks for none.
    pub token: Option<u32>,
    /// Why this is its last event, if it is.
    pub stop: Option<Stop>,
}

/// Where the time and the memory of a request went.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Statistics {
    /// Reading the prompts, with the compilation of that step.
    pub prefill: Duration,
    /// The first decode step, with its compilation.
    pub first_step: Option<Duration>,
    /// All later decode steps.
    pub later_steps: Duration,
    /// The tokens that those gave.
    pub later_tokens: usize,
    /// The size of this rank's part of the cache.
    pub cache_bytes: usize,
}

pub(super) struct Session {
    pub work: Workload,
    chunk: usize,
    state: State<Array>,
    prefill: Prefill,
    decode: Decode,
}

impl Session {
    /// The cache lies as `plan` says, if there is one.
    pub fn new(job: &Job, model: &Model<Array>, work: Workload, plan: Option<&Plan>) -> Result<Self> {
        let mut state = match plan {
            Some(plan) => work.state(job).follow(plan, "state").init(0)?,
            None => placement::state(job, &work.config, work.rows, work.state(job)).init(0)?,
        };
        let (chunk, _) = work.chunk(job, model, &mut state)?;
        let decode = plan.into_iter().fold(work.step(job), Step::follow);
        Ok(Session { prefill: work.prefill(job, chunk), work, chunk, state, decode })
    }

    pub fn run(
        &mut self,
        model: &Model<Array>,
        request: &Request,
        emit: &mut dyn FnMut(Event) -> Result,
    ) -> Result<Statistics> {
        let bytes = |array: &Array| array.local_shape().iter().product::<usize>() * array.dtype().bytes();
        let cache_bytes = self.state.cache.named_arrays().into_iter().map(|(_, array)| bytes(array)).sum();
        let mut run =
            Run { steps: self, model, request, timing: Statistics { cache_bytes, ..Statistics::default() } };
        for batch in request.batches(&model.config)? {
            if batch.steps == 0 {
                let mut prompts = batch.prompts;
                prompts
                    .try_for_each(|prompt| emit(Event { prompt, token: None, stop: Some(Stop::Length) }))?;
            } else {
                run.run_batch(&batch, emit)?;
            }
        }
        Ok(run.timing)
    }
}

struct Run<'a> {
    steps: &'a mut Session,
    model: &'a Model<Array>,
    request: &'a Request,
    timing: Statistics,
}

impl Run<'_> {
    fn run_batch(&mut self, batch: &Batch, emit: &mut dyn FnMut(Event) -> Result) -> Result {
        let mut clock = Instant::now();
        let mut lap = || std::mem::replace(&mut clock, Instant::now()).elapsed();
        let mut unfinished: Vec<_> = batch.prompts.clone().collect();
        let mut texts = self.request.prompts[batch.prompts.clone()].to_vec();
        // A text that passes this length gets other frequencies, so all are read again.
        let (long_past, lengths) =
            (self.model.config.long_past(), Vec::from_iter(texts.iter().map(Vec::len)));
        let rereads = |count: usize| {
            count == 1
                || long_past.is_some_and(|past| lengths.iter().any(|length| length + count == past + 2))
        };
        let mut started = None;
        for count in 1..=batch.steps {
            let tokens = match started.take() {
                Some(tokens) => tokens,
                None if rereads(count) => self.read(batch, &texts, count - 1)?,
                None => self.start_token(batch, count)?,
            };
            // The next step starts before this one's tokens are read, so the device never waits for the host.
            let compiled = self.timing.first_step.is_some();
            if compiled && 1 < count && count < batch.steps && !rereads(count + 1) {
                started = Some(self.start_token(batch, count + 1)?);
            }
            let tokens = tokens.gather::<i64>()?;
            match count {
                1 => self.timing.prefill += lap(),
                _ if !compiled => self.timing.first_step = Some(lap()),
                _ => {
                    self.timing.later_steps += lap();
                    self.timing.later_tokens += unfinished.len();
                }
            }
            texts
                .iter_mut()
                .zip(&tokens)
                .for_each(|(text, &token)| text.push(u32::try_from(token).unwrap_or(0)));
            for prompt in std::mem::take(&mut unfinished) {
                let event = self.event(prompt, tokens[[prompt - batch.prompts.start]], count)?;
                unfinished.extend(event.stop.is_none().then_some(prompt));
                emit(event)?;
            }
            if unfinished.is_empty() {
                break;
            }
        }
        Ok(())
    }

    /// Fills the cache from the `texts`, which are the prompts with so many `new` tokens, and gives the next ones.
    fn read(&mut self, batch: &Batch, texts: &[Vec<u32>], new: usize) -> Result<Array> {
        // The rows that a short batch leaves over repeat its last prompt.
        let (own, total) = (|row: usize| row.min(texts.len() - 1), batch.length + new);
        let ids = |row: usize| &texts[own(row)];
        let length = Array1::from_shape_fn(self.steps.work.rows, |row| ids(row).len() as i64);
        let padding = total as i64 - &length;
        let key = Array1::from_shape_fn(length.len(), |row| {
            self.request.first_key(batch.prompts.start + own(row)).wrapping_add(new as i64)
        });
        let mut past = 0;
        loop {
            let count = self.steps.chunk.min(total - past);
            let chunk = Array2::from_shape_fn((self.steps.work.rows, count), |(row, offset)| {
                let position = (past + offset).checked_sub(padding[row] as usize);
                position.map_or(0, |position| i64::from(ids(row)[position]))
            });
            let rows = Rows { padding: &padding, key: &key, length: &length };
            let tokens = self.steps.prefill.run(self.model, &mut self.steps.state, &chunk, rows, past)?;
            past += count;
            if past == total {
                return Ok(tokens);
            }
        }
    }

    /// Starts the decode step that gives new token number `count`, which is at least 2.
    fn start_token(&mut self, batch: &Batch, count: usize) -> Result<Array> {
        Ok(self.steps.decode.run(self.model, &mut self.steps.state, batch.length + count - 2)?)
    }

    fn event(&self, prompt: usize, token: i64, count: usize) -> Result<Event> {
        let token = u32::try_from(token).map_err(|_| {
            let (number, dtype) = (prompt + 1, self.model.dtype());
            format!("the model gives NaN or infinity for prompt {number}: its weights are damaged, or overflow {dtype}")
        })?;
        Ok(Event {
            prompt,
            token: Some(token),
            stop: self.request.stop(&self.model.config, prompt, token, count),
        })
    }
}
