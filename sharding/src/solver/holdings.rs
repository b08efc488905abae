//! The layouts in which a value is at hand, and the price of one more. Layers repeat, so all is remembered.

use std::{collections::HashMap, hash::Hash};

use super::Value;
use crate::{Cost, Costs, Layout, Mesh, Step, route};

/// Stands for a layout.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct LayoutId(usize);

/// Stands for the set of layouts in which a value is at hand.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Held(usize);

/// The cheapest way to get a value in some layout.
#[derive(Clone, Copy)]
pub(super) struct Fetch {
    pub from: LayoutId,
    pub cost: Cost,
    /// What is at hand afterwards.
    pub held: Held,
}

/// Numbers items in the order in which they are first seen.
#[derive(Default)]
struct Numbering<T> {
    items: Vec<T>,
    numbers: HashMap<T, usize>,
}

impl<T: Clone + Eq + Hash> Numbering<T> {
    fn number(&mut self, item: T) -> usize {
        *self.numbers.entry(item).or_insert_with_key(|item| {
            self.items.push(item.clone());
            self.items.len() - 1
        })
    }
}

pub(super) struct Holdings<'a> {
    values: &'a [Value],
    mesh: &'a Mesh,
    costs: &'a Costs,
    /// For each value, the first one with the same shape and element size.
    alike: Vec<usize>,
    layouts: Numbering<Layout>,
    sets: Numbering<Vec<LayoutId>>,
    fetches: HashMap<(usize, Held, LayoutId), Fetch>,
}

impl<'a> Holdings<'a> {
    pub fn new(values: &'a [Value], mesh: &'a Mesh, costs: &'a Costs) -> Self {
        let mut first = HashMap::new();
        let alike =
            values.iter().enumerate().map(|(id, v)| *first.entry((&v.shape, v.element_bytes)).or_insert(id));
        let (layouts, sets, fetches) = Default::default();
        Holdings { values, mesh, costs, alike: alike.collect(), layouts, sets, fetches }
    }

    pub fn id(&mut self, layout: Layout) -> LayoutId {
        LayoutId(self.layouts.number(layout))
    }

    pub fn layout(&self, id: LayoutId) -> &Layout {
        &self.layouts.items[id.0]
    }

    pub fn only(&mut self, layout: LayoutId) -> Held {
        Held(self.sets.number(vec![layout]))
    }

    pub fn members(&self, held: Held) -> impl Iterator<Item = &Layout> {
        self.sets.items[held.0].iter().map(|&id| self.layout(id))
    }

    pub fn route(&self, from: LayoutId, to: LayoutId) -> Vec<Step> {
        route(self.layout(from), self.layout(to), self.mesh)
    }

    pub fn fetch(&mut self, value: usize, held: Held, wanted: LayoutId) -> Fetch {
        if self.sets.items[held.0].contains(&wanted) {
            return Fetch { from: wanted, cost: 0, held };
        }
        let key = (self.alike[value], held, wanted);
        if let Some(&fetch) = self.fetches.get(&key) {
            return fetch;
        }
        let fetch = self.find_fetch(&self.values[value], held, wanted);
        self.fetches.insert(key, fetch);
        fetch
    }

    /// The most that it costs to get all of `wanted` from `held`.
    pub fn catch_up(&mut self, value: usize, held: Held, wanted: Held) -> Cost {
        let count = self.sets.items[wanted.0].len();
        (0..count).map(|at| self.fetch(value, held, self.sets.items[wanted.0][at]).cost).sum()
    }

    fn find_fetch(&mut self, value: &Value, held: Held, wanted: LayoutId) -> Fetch {
        let mut set = self.sets.items[held.0].clone();
        let price = |step: &Step| self.costs.step(step, &value.shape, value.element_bytes, self.mesh);
        let offers = set.iter().map(|&from| (self.route(from, wanted).iter().map(price).sum(), from));
        let (cost, from) = offers.min().expect("a value is at hand in some layout");
        // A layout that needs no collective is as good as at hand, and recording it would only split states.
        if self.route(from, wanted).iter().any(|step| step.action.collective().is_some()) {
            if self.layout(wanted).pending().is_none() {
                set.retain(|&id| self.layout(id).pending().is_none());
            }
            set.push(wanted);
            set.sort();
        }
        Fetch { from, cost, held: Held(self.sets.number(set)) }
    }
}
