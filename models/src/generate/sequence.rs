//! A prompt with its answer so far, and the pages that it holds.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    ops::Range,
};

use super::{
    pages::{Pool, Prefix},
    request::Prompt,
};
use crate::decoder::paged::PAGE;

/// Makes prefixes. Its keys are random, so nobody can craft a prompt that passes for another.
#[derive(Default)]
pub(super) struct Hasher([RandomState; 2]);

pub(super) struct Sequence {
    pub id: usize,
    /// Its `ids` grow by the answer.
    pub prompt: Prompt,
    pub prompt_length: usize,
    /// The length at which it ends.
    pub last_length: usize,
    /// The tokens that steps have chosen, and that the host has yet to read.
    pub pending: usize,
    /// The tokens that the cache holds, once the steps that have started have ended.
    pub read: usize,
    /// The tokens of the prompt that were in the cache when it first ran.
    pub cached: Option<usize>,
    pub lane: usize,
    /// It is 0 unless the sequence is running.
    pub seat: usize,
    /// How often the answer has each token that occurs at all. It is kept only for penalties.
    pub counts: BTreeMap<u32, u32>,
    /// For each pool, the page of each run of positions. Those before a window are 0.
    tables: Vec<Vec<u32>>,
    /// Whether it is read with the rotary frequencies of long sequences.
    pub is_long: bool,
    /// Those of its first pages, of which so many are `published`.
    prefixes: Vec<Prefix>,
    published: usize,
}

impl Sequence {
    pub fn new(id: usize, prompt: Prompt, length: usize) -> Self {
        let prompt_length = prompt.ids.len();
        let repeated = prompt.ids.iter().filter(|_| prompt.sampling.repetition_penalty != 1.0);
        Sequence {
            id,
            prompt_length,
            last_length: prompt_length.saturating_add(prompt.max_new_tokens).min(length),
            counts: repeated.map(|&token| (token, 0)).collect(),
            prompt,
            pending: 0,
            read: 0,
            cached: None,
            lane: 0,
            seat: 0,
            tables: Vec::new(),
            is_long: false,
            prefixes: Vec::new(),
            published: 0,
        }
    }

    /// With the tokens that are pending.
    pub fn len(&self) -> usize {
        self.prompt.ids.len() + self.pending
    }

    /// The tokens to read before the next can be chosen.
    pub fn unread(&self) -> usize {
        if self.len() < self.last_length { self.len() - self.read } else { 0 }
    }

    pub fn push(&mut self, token: u32) {
        let own = &self.prompt.sampling;
        if (own.presence_penalty, own.frequency_penalty, own.repetition_penalty) != (0.0, 0.0, 1.0) {
            *self.counts.entry(token).or_default() += 1;
        }
        self.prompt.ids.push(token);
        self.pending -= 1;
    }

    /// The pages of `pool` that hold these `positions`.
    pub fn pages(&self, pool: usize, positions: Range<usize>) -> &[u32] {
        &self.tables[pool][positions.start / PAGE..positions.end.div_ceil(PAGE)]
    }

    pub fn slot(&self, pool: usize, position: usize) -> usize {
        self.tables[pool][position / PAGE] as usize * PAGE + position % PAGE
    }

    /// Brings its prefixes up to date with its tokens, which are to be read as those of a long sequence or not.
    pub fn hash(&mut self, hasher: Option<&Hasher>, is_long: bool) {
        if std::mem::replace(&mut self.is_long, is_long) != is_long {
            self.prefixes.clear();
        }
        let Some(hasher) = hasher else { return };
        for page in self.prompt.ids.chunks_exact(PAGE).skip(self.prefixes.len()) {
            let [high, low] =
                hasher.0.each_ref().map(|half| half.hash_one((is_long, self.prefixes.last(), page)));
            self.prefixes.push(Prefix::from(high) << 64 | Prefix::from(low));
        }
    }

    /// The most pages from its start that it need not read, as the `pools` have all that it would see of those.
    pub fn found(&self, pools: &[Pool]) -> usize {
        let (mut runs, mut found) = (vec![0; pools.len()], 0);
        for (count, &prefix) in (1..=(self.len() - 1) / PAGE).zip(&self.prefixes) {
            for (run, pool) in runs.iter_mut().zip(pools) {
                *run = pool.find(prefix).map_or(0, |_| *run + 1);
            }
            if runs.iter().zip(pools).all(|(run, pool)| count - run <= pool.first_seen(count * PAGE) / PAGE) {
                found = count;
            }
        }
        found
    }

    /// The table that it would begin with in `pool`, after so many pages that were `found`.
    pub fn shared<'a>(&'a self, pool: &'a Pool, found: usize) -> impl Iterator<Item = u32> + 'a {
        let first = pool.first_seen(found * PAGE) / PAGE;
        (0..found).map(move |at| pool.find(self.prefixes[at]).filter(|_| at >= first).unwrap_or(0))
    }

    pub fn start(&mut self, pools: &mut [Pool], found: usize) {
        self.tables = pools.iter().map(|pool| self.shared(pool, found).collect()).collect();
        for (table, pool) in self.tables.iter().zip(pools) {
            table.iter().filter(|&&page| page != 0).for_each(|&page| pool.share(page));
        }
        (self.read, self.published) = (found * PAGE, found);
        self.cached.get_or_insert(self.read);
    }

    /// Takes pages for up to `count` further tokens, and says for how many it has room.
    pub fn grow(&mut self, pools: &mut [Pool], count: usize) -> usize {
        let room = self
            .tables
            .iter()
            .zip(&*pools)
            .map(|(table, pool)| (table.len() + pool.free()) * PAGE - self.read);
        let count = room.fold(count, usize::min);
        for (table, pool) in self.tables.iter_mut().zip(pools) {
            table.extend((table.len()..(self.read + count).div_ceil(PAGE)).map_while(|_| pool.take()));
        }
        count
    }

    /// Lets others find the pages that it has filled.
    pub fn publish(&mut self, pools: &mut [Pool]) {
        for at in self.published..self.prefixes.len().min(self.read / PAGE) {
            self.tables
                .iter()
                .zip(&mut *pools)
                .for_each(|(table, pool)| pool.publish(table[at], self.prefixes[at]));
            self.published = at + 1;
        }
    }

    /// Gives back the pages that have left a window.
    pub fn slide(&mut self, pools: &mut [Pool]) {
        for (table, pool) in self.tables.iter_mut().zip(pools) {
            let passed = &mut table[..pool.first_seen(self.read) / PAGE];
            let first = passed.iter().rposition(|&page| page == 0).map_or(0, |at| at + 1);
            passed[first..].iter_mut().for_each(|page| pool.release(std::mem::take(page)));
        }
    }

    /// Gives back all pages. The last go first, as those are the least likely to be wanted again.
    pub fn stop(&mut self, pools: &mut [Pool]) {
        self.publish(pools);
        for (table, pool) in self.tables.drain(..).zip(pools) {
            table.into_iter().rev().for_each(|page| pool.release(page));
        }
        (self.read, self.seat) = (0, 0);
    }

    /// Keeps its pages from being published.
    pub fn withhold(&mut self) {
        self.published = usize::MAX;
    }
}
