//! The strategies that a search offers each value.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::{
    Origin,
    improve::Assignment,
    outline::SMALL_VALUES,
    prices::{Candidate, Prices},
};
use crate::{
    Layout, Placement, Rule,
    rule::{Strategy, Use},
};

/// A small graph has at most this many pairs of strategies along its edges.
const SMALL_PAIRS: usize = 50_000;

/// The strategies among which each value may choose.
pub(super) type Menus = Vec<Vec<Rc<Candidate>>>;

impl Prices<'_> {
    /// Every strategy of every value, if the graph is small or the mesh has one rank.
    pub(super) fn full_menus(&mut self) -> Option<Menus> {
        let (values, axes) = (self.outline.values, self.outline.axes());
        if values.len() > SMALL_VALUES && !axes.is_empty() {
            return None;
        }
        let (mut menus, mut pairs) = (Menus::new(), 0);
        for (id, value) in values.iter().enumerate() {
            let mut menu = Vec::new();
            for (number, rule) in self.outline.rules(id).iter().enumerate() {
                let mut strategies = vec![Strategy::new()];
                for &axis in &axes {
                    strategies = strategies.iter().flat_map(|strategy| rule.extend(strategy, axis)).collect();
                    strategies.retain(|strategy| self.has_reason_to_defer(id, rule, strategy, axis, &menus));
                    if strategies.len().pow(2) > SMALL_PAIRS * SMALL_VALUES {
                        return None;
                    }
                }
                menu.extend(
                    strategies.into_iter().map(|strategy| self.candidate(id, number, rule, strategy)),
                );
            }
            if menu.is_empty() {
                menu.push(self.given_candidate(id, &axes));
            }
            let own = menus.get(self.outline.decider(id)).unwrap_or(&menu).len();
            let producers = value.operands.iter().map(|&operand| self.outline.producer(operand));
            pairs += producers.map(|producer| menus[producer].len() * own - 1).sum::<usize>();
            menus.push(menu);
        }
        (pairs <= SMALL_PAIRS).then_some(menus)
    }

    /// Whether an operand can have the reduction pending that `strategy` passes on along `axis`, if it does.
    fn has_reason_to_defer(
        &self,
        id: usize,
        rule: &Rule,
        strategy: &Strategy,
        axis: usize,
        menus: &Menus,
    ) -> bool {
        let Some(&(_, Use::Defer(linear, op))) = strategy.iter().find(|entry| entry.0 == axis) else {
            return true;
        };
        let mut operands =
            rule.linear[linear].operands.iter().map(|&at| self.outline.values[id].operands[at]);
        operands.any(|operand| {
            let mut made = menus[self.outline.decider(operand)]
                .iter()
                .map(|candidate| self.outline.made(operand, candidate));
            made.any(|made| self.layout(made).placement(axis) == Placement::Partial(op))
        })
    }

    /// The strategies that differ from `current` only on `axis`. Of the mesh, only the `known` axes count.
    pub(super) fn menus(&mut self, current: &Assignment, axis: usize, known: &[usize]) -> Menus {
        let splits_ones = self.splits_a_dimension_of_one(axis);
        let mut remembered = FxHashMap::default();
        let mut menus = Menus::new();
        for id in 0..self.outline.values.len() {
            let (rules, current) = (self.outline.rules(id), current.candidates.get(id));
            if rules.is_empty() {
                menus.push(vec![self.given_candidate(id, known)]);
                continue;
            }
            let key = (self.outline.twin[id], current.map(Rc::as_ptr));
            let all = remembered.entry(key).or_insert_with(|| {
                let mut all = self.variations(id, current.map(|candidate| &**candidate), axis);
                let is_idle = |candidate: &Candidate| self.cuts_a_one(id, candidate, axis);
                all.retain(|candidate| {
                    splits_ones
                        || !is_idle(candidate)
                        || current.is_some_and(|now| Rc::ptr_eq(now, candidate))
                });
                all
            });
            let keeps = |candidate: &&Rc<Candidate>| {
                current.is_some_and(|now| Rc::ptr_eq(now, candidate))
                    || self.has_reason_to_defer(id, &rules[candidate.rule], &candidate.strategy, axis, &menus)
            };
            menus.push(all.iter().filter(keeps).cloned().collect());
        }
        menus
    }

    /// The strategies of a computed value that are like `current` apart from `axis`. Another rule starts afresh.
    pub(super) fn variations(
        &mut self,
        id: usize,
        current: Option<&Candidate>,
        axis: usize,
    ) -> Vec<Rc<Candidate>> {
        let mut all = Vec::new();
        for (number, rule) in self.outline.rules(id).iter().enumerate() {
            let kept = current
                .filter(|candidate| candidate.rule == number)
                .map_or(&[][..], |candidate| &candidate.strategy);
            let others = kept.iter().copied().filter(|entry| entry.0 != axis).collect();
            all.extend(
                rule.extend(&others, axis)
                    .into_iter()
                    .map(|strategy| self.candidate(id, number, rule, strategy)),
            );
        }
        all
    }

    /// Splitting a dimension of size 1 leaves all to one rank, so it is tried only if the user does it.
    fn splits_a_dimension_of_one(&self, axis: usize) -> bool {
        self.outline.values.iter().enumerate().any(|(id, value)| match &value.origin {
            Origin::Fixed { result, .. } => self.is_one(id, result, axis),
            Origin::Computed(rules) => {
                rules[0].pins.iter().filter(|pin| pin.axis == axis && pin.factor.is_some()).any(|pin| {
                    let mut dims = rules[0].result.iter().zip(&value.shape);
                    dims.any(|(&factor, extent)| factor == pin.factor && extent.known() == Some(1))
                })
            }
            Origin::Like(_) | Origin::Projection { .. } | Origin::Result { .. } => false,
        })
    }

    fn cuts_a_one(&self, id: usize, candidate: &Candidate, axis: usize) -> bool {
        let operands = self.outline.values[id].operands.iter().copied().zip(candidate.needs.iter().copied());
        let results = self.outline.results(id).map(|result| (result, self.outline.made(result, candidate)));
        operands.chain(results).any(|(value, layout)| self.is_one(value, self.layout(layout), axis))
    }

    fn is_one(&self, id: usize, layout: &Layout, axis: usize) -> bool {
        matches!(layout.placement(axis), Placement::Shard(dim) if self.outline.values[id].shape[dim].known() == Some(1))
    }
}
