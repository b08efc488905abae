//! The cost of choosing from given menus, as a sum of tables.
//!
//! Each value has two variables: its strategy, and the layout that its users share. A term is priced once for all values
//! that have the same options and neighbours.

use std::{hash::Hash, rc::Rc};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{
    Origin,
    eliminate::Problem,
    menus::Menus,
    prices::{LayoutId, Prices},
};

/// For each of `keys`, the position of the first that equals it.
fn firsts<K: Hash + Eq>(keys: impl Iterator<Item = K>) -> Vec<usize> {
    let mut seen = FxHashMap::default();
    keys.enumerate().map(|(at, key)| *seen.entry(key).or_insert(at)).collect()
}

/// All that a table depends on. Each number stands for the first value that is equal in that respect.
#[derive(PartialEq, Eq, Hash)]
enum TableKey {
    Own {
        menu: usize,
    },
    Shared {
        value: usize,
    },
    Use {
        value: usize,
        user: (usize, Option<usize>),
        is_like: bool,
        positions: SmallVec<[usize; 2]>,
        has_one_maker: bool,
    },
}

impl Prices<'_> {
    /// The variable `menus.len() + value` picks from what is `shareable` of a value.
    pub(super) fn problem(&mut self, menus: &Menus, shareable: &[Vec<Option<LayoutId>>]) -> Problem {
        let (outline, count) = (self.outline, menus.len());
        let menu = firsts(menus.iter().map(|menu| menu.iter().map(Rc::as_ptr).collect::<SmallVec<[_; 8]>>()));
        // What decides the layouts that a value can be made in.
        let making = |value: usize| match outline.values[outline.model(value)].origin {
            Origin::Projection { producer, result } => (menu[producer], Some(result)),
            _ => (menu[outline.model(value)], None),
        };
        let kind = firsts((0..count).map(|value| (outline.alike[value], making(value), &shareable[value])));

        let mut problem =
            Problem::new(menus.iter().map(Vec::len).chain(shareable.iter().map(Vec::len)).collect());
        let mut tables = FxHashMap::default();
        let mut add =
            |key, variables: &[usize], price: &mut dyn FnMut(&mut Problem) -> _| match tables.get(&key) {
                Some(&Some(table)) => problem.add_again(variables, table),
                Some(None) => {}
                None => _ = tables.insert(key, price(&mut problem)),
            };
        for value in 0..count {
            let (maker, shared, shareable) = (outline.decider(value), count + value, &shareable[value]);
            let made = |candidate: usize| outline.made(value, &menus[maker][candidate]);
            add(TableKey::Own { menu: menu[value] }, &[value], &mut |problem| {
                problem.add([value], |[candidate]| menus[value][candidate].cost)
            });
            add(TableKey::Shared { value: kind[value] }, &[maker, shared], &mut |problem| {
                let cost = |[candidate, to]: [usize; 2]| {
                    shareable[to].map_or(0, |to| self.fetch(value, made(candidate), to))
                };
                problem.add([maker, shared], cost)
            });
            for &user in &outline.users[value] {
                let (decider, operands) = (outline.decider(user), &outline.values[user].operands);
                let key = TableKey::Use {
                    value: kind[value],
                    user: making(user),
                    is_like: decider != user,
                    positions: (0..operands.len()).filter(|&at| operands[at] == value).collect(),
                    has_one_maker: decider == maker,
                };
                add(key, &[maker, shared, decider][..if decider == maker { 2 } else { 3 }], &mut |problem| {
                    let mut cost = |[candidate, from, wanted]: [usize; 3]| {
                        let needs: SmallVec<[_; 2]> =
                            self.needs(value, user, &menus[decider][wanted]).collect();
                        needs
                            .into_iter()
                            .map(|need| self.take(value, made(candidate), shareable[from], need).0)
                            .sum()
                    };
                    match decider == maker {
                        true => problem
                            .add([maker, shared], |[candidate, from]| cost([candidate, from, candidate])),
                        false => problem.add([maker, shared, decider], cost),
                    }
                });
            }
        }
        problem
    }
}
