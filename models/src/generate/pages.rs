//! A pool of pages, which sequences with a common prefix share.

use std::collections::{BTreeMap, HashMap};

/// Stands for all tokens from a sequence's start to the end of a page.
pub(super) type Prefix = u128;

#[derive(Clone, Copy, Default)]
struct Page {
    users: usize,
    prefix: Option<Prefix>,
    /// Its key among the free ones.
    turn: i64,
}

/// Page 0 is never given out. A free page keeps its prefix until it is needed for another.
pub(super) struct Pool {
    pub window: Option<usize>,
    pages: Vec<Page>,
    /// Those without a prefix come first, and then those that were left longest ago.
    free: BTreeMap<i64, u32>,
    clock: i64,
    by_prefix: HashMap<Prefix, u32>,
}

impl Pool {
    pub fn new(window: Option<usize>, count: usize) -> Self {
        let pages = Vec::from_iter((0..=count as i64).map(|turn| Page { turn, ..Page::default() }));
        let free = (1..=count as u32).map(|page| (page.into(), page)).collect();
        Pool { window, pages, free, clock: count as i64, by_prefix: HashMap::new() }
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn used(&self) -> usize {
        self.pages.len() - 1 - self.free()
    }

    /// The first position that the token at `position` sees.
    pub fn first_seen(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    pub fn take(&mut self) -> Option<u32> {
        let (_, number) = self.free.pop_first()?;
        let page = std::mem::replace(&mut self.pages[number as usize], Page { users: 1, ..Page::default() });
        page.prefix.map(|prefix| self.by_prefix.remove(&prefix));
        Some(number)
    }

    pub fn find(&self, prefix: Prefix) -> Option<u32> {
        self.by_prefix.get(&prefix).copied()
    }

    pub fn is_free(&self, number: u32) -> bool {
        self.pages[number as usize].users == 0
    }

    pub fn share(&mut self, number: u32) {
        if self.is_free(number) {
            self.free.remove(&self.pages[number as usize].turn);
        }
        self.pages[number as usize].users += 1;
    }

    /// Lets others find a page that is full, unless they can find an equal one.
    pub fn publish(&mut self, number: u32, prefix: Prefix) {
        if number != 0 && *self.by_prefix.entry(prefix).or_insert(number) == number {
            self.pages[number as usize].prefix = Some(prefix);
        }
    }

    pub fn release(&mut self, number: u32) {
        let page = &mut self.pages[number as usize];
        if number != 0 {
            page.users -= 1;
            if page.users == 0 {
                self.clock += 1;
                page.turn = if page.prefix.is_some() { self.clock } else { -self.clock };
                self.free.insert(page.turn, number);
            }
        }
    }

    pub fn forget_prefixes(&mut self) {
        self.by_prefix.clear();
        self.pages.iter_mut().for_each(|page| page.prefix = None);
    }
}
