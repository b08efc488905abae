//! The sizes that an engine's steps are compiled for.

use shardstep::{DType, Job};

use super::request::Limits;
use crate::{
    Result,
    config::{Config, layer::Mixer},
    decoder::paged::PAGE,
    placement,
};

/// A step takes so many tokens in each lane, which bounds the scratch memory and the wait of those that decode.
const CHUNK: usize = 4096;
/// An answer that was preempted may have to be read again, however short its prompt.
const LEAST_CHUNK: usize = 512;
const MOST_RUNNING: usize = 1 << 16;
/// The matmuls of so many tokens are best done by different kernels, so each bound gets a program of its own.
const DECODING_BOUNDS: [usize; 4] = [1, 8, 32, 128];
const READING_BOUNDS: [usize; 2] = [128, 512];

#[derive(Clone, PartialEq)]
pub(super) struct Workload {
    pub config: Config,
    pub dtype: DType,
    pub memory_limit: Option<usize>,
    pub limits: Limits,
    /// The groups of ranks that have requests of their own. The next four sizes are those of each.
    pub lanes: usize,
    /// The most sequences that run together.
    pub seats: usize,
    /// The most tokens of a sequence.
    pub length: usize,
    /// The tokens that the cache holds for a layer without a window, in whole pages.
    pub capacity: usize,
    /// The most tokens of a step.
    pub chunk: usize,
}

/// The bounds of one program.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tier {
    /// The tokens that decode.
    pub decoding: usize,
    /// Those and the tokens of prompts.
    pub tokens: usize,
}

impl Tier {
    pub fn reads(self) -> bool {
        self.tokens > self.decoding
    }

    pub fn mixes(self) -> bool {
        self.reads() && self.decoding > 0
    }
}

impl Workload {
    /// What the `limits` ask for, however much memory that takes.
    pub fn of(
        job: &Job,
        limits: &Limits,
        config: &Config,
        dtype: DType,
        memory_limit: Option<usize>,
    ) -> Result<Self> {
        if !(1..=MOST_RUNNING).contains(&limits.running) {
            return Err(
                format!("from 1 to {MOST_RUNNING} answers can run at once, not {}", limits.running).into()
            );
        }
        let lanes = placement::lanes(job, config);
        let (seats, share) = (
            limits.running.div_ceil(lanes),
            limits.cache_tokens.map_or(usize::MAX, |tokens| tokens.div_ceil(lanes)),
        );
        let length = limits.length.unwrap_or(share).clamp(1, config.context);
        let pages = length.div_ceil(PAGE);
        let capacity = share.div_ceil(PAGE).clamp(pages, seats * pages) * PAGE;
        let work = Workload {
            config: config.clone(),
            dtype,
            memory_limit,
            limits: limits.clone(),
            lanes,
            seats,
            length,
            capacity,
            chunk: 0,
        };
        // A step is quickest at its bound, so that is all the prompts' tokens if one step can take those.
        let prompts = limits.prompt_tokens.map_or(CHUNK, |tokens| tokens.div_ceil(lanes.min(limits.running)));
        Ok(work.with_chunk(prompts.clamp(LEAST_CHUNK, CHUNK)))
    }

    /// The same with steps of so many tokens, as far as that leaves room for those that decode, and is of any use.
    pub fn with_chunk(self, chunk: usize) -> Self {
        Workload { chunk: chunk.min(self.capacity).max(self.decoding_beside_prompts() + 1), ..self }
    }

    /// Those that the graph of its decode step depends on.
    pub fn sizes(&self) -> [usize; 3] {
        [self.seats, self.length, self.capacity]
    }

    /// Whether steps for this one also serve `other`.
    pub fn covers(&self, other: &Workload) -> bool {
        (&self.config, self.dtype, self.limits.length.is_some())
            == (&other.config, other.dtype, other.limits.length.is_some())
            && other.seats <= self.seats
            && other.length <= self.length
            && other.capacity <= self.capacity
            && other.chunk <= self.chunk
    }

    /// The same with room to spare, so that requests which keep growing compile only now and then.
    pub fn with_room(self) -> Self {
        if self.memory_limit.is_some() {
            return self;
        }
        let length = (self.length + self.length / 2).min(self.config.context);
        let capacity = (self.capacity + self.capacity / 2).max(length).next_multiple_of(PAGE);
        Workload { length, capacity, ..self }.with_chunk(CHUNK)
    }

    /// The windows that layers have. The layers with each share a pool of pages.
    pub fn windows(&self) -> Vec<Option<usize>> {
        let layers = (0..self.config.layers).map(|index| self.config.layer(index));
        let mut windows = Vec::from_iter(
            layers.filter(|layer| !matches!(layer.mixer, Mixer::Delta(_))).map(|layer| layer.window),
        );
        windows.sort_unstable();
        windows.dedup();
        windows
    }

    pub fn is_recurrent(&self) -> bool {
        (0..self.config.layers).any(|index| matches!(self.config.layer(index).mixer, Mixer::Delta(_)))
    }

    /// Those in the pool for this `window`, besides page 0, which padding writes to.
    pub fn pages(&self, window: Option<usize>) -> usize {
        let needed = window.map_or(usize::MAX, |window| {
            self.seats * (window.div_ceil(PAGE) + 1) + self.chunk.div_ceil(PAGE)
        });
        needed.min(self.capacity / PAGE)
    }

    /// The most keys that the prompts of one step see together.
    pub fn read_keys(&self, window: Option<usize>) -> usize {
        window.map_or(self.length, |window| window.min(self.length)) + self.chunk
    }

    /// Whether the program takes just one token over all lanes.
    pub fn is_lone(&self, tier: Tier) -> bool {
        tier.tokens * self.lanes == 1
    }

    fn decoding_beside_prompts(&self) -> usize {
        if self.seats * self.lanes == 1 { 0 } else { self.seats }
    }

    /// The program that only decodes, for all seats.
    pub fn decoding(&self) -> Tier {
        Tier { decoding: self.seats, tokens: self.seats }
    }

    /// The program that also reads prompts, with so many `tokens` in all.
    pub fn reading(&self, tokens: usize) -> Tier {
        Tier { decoding: self.decoding_beside_prompts().min(tokens - 1), tokens }
    }

    /// Of each kind, the smaller ones come first. Under a memory limit there are only the two that were planned.
    pub fn tiers(&self) -> Vec<Tier> {
        let below = |most: usize| move |&bound: &usize| bound < most && self.memory_limit.is_none();
        let decoding = DECODING_BOUNDS
            .into_iter()
            .filter(below(self.seats))
            .map(|rows| Tier { decoding: rows, tokens: rows });
        let reading = READING_BOUNDS.into_iter().filter(below(self.chunk)).chain([self.chunk]);
        decoding.chain([self.decoding()]).chain(reading.map(|tokens| self.reading(tokens))).collect()
    }
}
