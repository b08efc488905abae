//! Finds the cheapest strategies at given sizes.
//!
//! A small graph is solved over all mesh axes at once. A large one is solved for one axis after another, each
//! time over the whole graph, and then once more for each axis now that the others are known.

use super::{Origin, Value, eliminate::Effort, improve::Assignment, outline::SMALL_VALUES, prices::Prices};
use crate::Placement;

/// For all axes of a small graph at once.
pub(super) const THOROUGH: Effort = Effort { entries: 1 << 20, neighbours: usize::MAX };
/// For one axis at a time.
const BRISK: Effort = Effort { entries: 1 << 15, neighbours: 12 };

impl Prices<'_> {
    pub(super) fn search(&mut self) -> Assignment {
        let mut axes = self.outline.axes();
        // The user's axes go first, in their order. Of the others, the fastest gets the first pick.
        let is_used = |value: &Value, axis: usize| match &value.origin {
            Origin::Computed(rules) if !value.operands.is_empty() => {
                rules[0].pins.iter().any(|pin| pin.axis == axis && pin.factor.is_some())
            }
            _ => value.argument().is_some_and(|layout| layout.placement(axis) != Placement::Replicate),
        };
        let is_free = |axis: usize| !self.outline.values.iter().any(|value| is_used(value, axis));
        axes.sort_by_cached_key(|&axis| is_free(axis).then(|| self.costs.links[axis].byte));
        let mut best = Assignment::default();
        if let Some(menus) = self.full_menus() {
            let exact;
            (best, exact) = self.improve(&menus, None, THOROUGH);
            if exact {
                return best;
            }
        } else {
            for count in 1..=axes.len() {
                let menus = self.menus(&best, axes[count - 1], &axes[..count]);
                best = self.improve(&menus, None, BRISK).0;
            }
        }
        let first = best.clone();
        for (position, &axis) in axes.iter().enumerate() {
            let is_changed = |id: usize| {
                let [old, new] =
                    [&first, &best].map(|assignment| &assignment.candidates[self.outline.producer(id)]);
                old.made != new.made || old.results != new.results || old.needs != new.needs
            };
            // The last axis was solved with the others known, so only what they have since changed needs it again.
            let is_open = |id: usize| {
                let users = self.outline.results(id).flat_map(|result| &self.outline.users[result]);
                let around = self.outline.values[id].operands.iter().chain(users);
                position + 1 < axes.len() || around.copied().chain([id]).any(is_changed)
            };
            let is_open: Vec<_> = (0..best.candidates.len()).map(is_open).collect();
            if is_open.contains(&true) {
                let mut menus = self.menus(&best, axis, &axes);
                for id in (0..menus.len()).filter(|&id| !is_open[id] && is_open.len() > SMALL_VALUES) {
                    menus[id] = vec![best.candidates[id].clone()];
                }
                best = self.improve(&menus, Some(&best), BRISK).0;
            }
        }
        best
    }
}
