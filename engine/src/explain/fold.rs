//! Folding the rows of a report that repeat, as those of a model's layers do.

use std::{collections::HashMap, hash::Hash};

/// The first of each kind of item, and how many there are of it.
pub(super) fn grouped<'a, T, K: Eq + Hash>(
    items: impl IntoIterator<Item = &'a T>,
    key: impl Fn(&'a T) -> K,
) -> Vec<(&'a T, usize)> {
    let (mut groups, mut positions) = (Vec::<(&T, usize)>::new(), HashMap::new());
    for item in items {
        let at = *positions.entry(key(item)).or_insert(groups.len());
        groups.resize(groups.len().max(at + 1), (item, 0));
        groups[at].1 += 1;
    }
    groups
}

/// A path with `*` for each position in a list, so that layers look alike.
pub(super) fn pattern(path: &str) -> String {
    let parts = path.split('.').enumerate();
    Vec::from_iter(parts.map(|(at, part)| if at > 0 && part.parse::<usize>().is_ok() { "*" } else { part }))
        .join(".")
}

/// The `most` heaviest of `items` in their order, and the others.
pub(super) fn heaviest<T>(items: Vec<T>, most: usize, weight: impl Fn(&T) -> f64) -> [Vec<T>; 2] {
    let mut order = Vec::from_iter(0..items.len());
    order.sort_by(|&a, &b| weight(&items[b]).total_cmp(&weight(&items[a])));
    order.truncate(most);
    let mut parts = [Vec::new(), Vec::new()];
    items.into_iter().enumerate().for_each(|(at, item)| parts[usize::from(!order.contains(&at))].push(item));
    parts
}
