//! Chooses from given menus, by minimising the sum of their [terms](super::terms).

use std::rc::Rc;

use super::{
    Value,
    eliminate::{Effort, Part, Problem},
    menus::Menus,
    outline::SMALL_VALUES,
    prices::{ANY, Candidate, LayoutId, Prices, SETTLED},
};
use crate::{Cost, Layout};

/// A first plan counts the moves of arguments this many times. What else an op moves, its neighbours often need too.
const RELUCTANCE: Cost = 64;

/// A strategy for each value, and the layout that its users share, if any.
#[derive(Clone, Default)]
pub(super) struct Assignment {
    pub candidates: Vec<Rc<Candidate>>,
    pub shared: Vec<Option<LayoutId>>,
}

impl Prices<'_> {
    /// The distinct layouts in which `user` needs `value`, if its decider takes `candidate`.
    pub(super) fn needs<'w>(
        &self,
        value: usize,
        user: usize,
        candidate: &'w Candidate,
    ) -> impl Iterator<Item = LayoutId> + use<'w, '_> {
        let operands = &self.outline.values[user].operands;
        let like = (self.outline.decider(user) != user).then(|| self.outline.made(user, candidate));
        let need = move |at: usize| like.unwrap_or_else(|| candidate.needs[at]);
        let is_first = move |&at: &usize| !(0..at).any(|b| operands[b] == value && need(b) == need(at));
        (0..operands.len()).filter(move |&at| operands[at] == value).filter(is_first).map(need)
    }

    /// The layouts that the users of `value` might share.
    fn shareable(&mut self, value: usize, menus: &Menus) -> Vec<Option<LayoutId>> {
        let (outline, mut all) = (self.outline, vec![None]);
        let whole = self.id(Layout::default());
        for &user in outline.users[value].iter().filter(|_| outline.users[value].len() > 1) {
            for need in
                menus[outline.decider(user)].iter().flat_map(|candidate| self.needs(value, user, candidate))
            {
                let need = Some(if need == SETTLED { whole } else { need });
                if need != Some(ANY) && !all.contains(&need) {
                    all.push(need);
                }
            }
        }
        all
    }

    /// The best choice from `menus`, and whether that is certain. The search starts from `start`.
    pub(super) fn improve(
        &mut self,
        menus: &Menus,
        start: Option<&Assignment>,
        effort: Effort,
    ) -> (Assignment, bool) {
        let count = menus.len();
        let mut shareable: Vec<_> = (0..count).map(|value| self.shareable(value, menus)).collect();
        let mut values = match start {
            Some(start) => positions(start, menus, &mut shareable),
            None => self.follow_operands(menus, &shareable, vec![0; 2 * count], |_| true),
        };
        let mut problem = self.problem(menus, &shareable);
        let is_staged = count > SMALL_VALUES && self.outline.values.iter().any(|value| value.is_backward);
        if is_staged {
            // Saved values tie the two passes together in a graph too wide to solve, though each alone is narrow. A
            // first plan of the forward pass knows nothing of the backward pass, whose costs mirror its own.
            let backward = if start.is_none() { Part::Ignored } else { Part::Fixed };
            self.minimise_pass(&mut problem, &mut values, effort, [Part::Free, backward]);
            if start.is_none() {
                // A variable that ties many others may keep its first value, so that must suit the saved values.
                values = self.follow_operands(menus, &shareable, values, |value| value.is_backward);
            }
            self.minimise_pass(&mut problem, &mut values, effort, [Part::Fixed, Part::Free]);
        }
        let exact = !is_staged && problem.minimise(&mut values, effort);
        let candidates = (0..count).map(|id| menus[id][values[id]].clone()).collect();
        (
            Assignment {
                candidates,
                shared: (0..count).map(|id| shareable[id][values[count + id]]).collect(),
            },
            exact,
        )
    }

    /// Improves `values`, given the parts that the strategies of the forward and of the backward pass play.
    fn minimise_pass(&self, problem: &mut Problem, values: &mut [usize], effort: Effort, parts: [Part; 2]) {
        let part = |variable: usize| {
            self.outline
                .values
                .get(variable)
                .map_or(Part::Free, |value| parts[usize::from(value.is_backward)])
        };
        problem.minimise_part(values, effort, &part);
    }

    /// The `variables`, with a first plan for the `chosen` values, in which each op moves its operands as little as
    /// it can.
    fn follow_operands(
        &mut self,
        menus: &Menus,
        shareable: &[Vec<Option<LayoutId>>],
        mut variables: Vec<usize>,
        chosen: fn(&Value) -> bool,
    ) -> Vec<usize> {
        let (outline, (candidates, shared)) = (self.outline, variables.split_at_mut(menus.len()));
        let latency = self.costs.links.iter().map(|link| link.latency).min().unwrap_or(0);
        for (id, value) in outline.values.iter().enumerate().filter(|(_, value)| chosen(value)) {
            let moving = |&candidate: &usize| -> Cost {
                let operands =
                    value.operands.iter().zip(&menus[id][candidate].needs).filter(|_| menus[id].len() > 1);
                let made =
                    |v: usize| outline.made(v, &menus[outline.decider(v)][candidates[outline.decider(v)]]);
                let weight = |v: usize| if self.outline.is_resident[v] { RELUCTANCE } else { 1 };
                let moves: Cost = operands.map(|(&v, &need)| weight(v) * self.fetch(v, made(v), need)).sum();
                // A reduce-scatter is cheaper than an all-reduce, but is likely to need a gather later.
                let cuts = menus[id][candidate].strategy.len() as Cost;
                moves + moves.min(1) * cuts * latency / 2
            };
            candidates[id] = (0..menus[id].len()).min_by_key(moving).unwrap_or(0);
            let made = outline.made(id, &menus[outline.producer(id)][candidates[outline.producer(id)]]);
            let made = Some(made).filter(|&made| made != ANY).map(|made| self.layout(made));
            let complete = made.filter(|made| made.partial().is_some()).map(Layout::completed);
            let complete = complete.map(|layout| self.id(layout));
            shared[id] = shareable[id].iter().position(|&layout| layout == complete).unwrap_or(0);
        }
        variables
    }
}

/// The variables that stand for `assignment`. Its shared layouts join those that are on offer.
fn positions(assignment: &Assignment, menus: &Menus, shareable: &mut [Vec<Option<LayoutId>>]) -> Vec<usize> {
    let candidate = |(menu, candidate): (&Vec<_>, _)| {
        menu.iter().position(|other| Rc::ptr_eq(other, candidate)).unwrap_or(0)
    };
    let shared = shareable.iter_mut().zip(&assignment.shared).map(|(offered, shared)| {
        offered.iter().position(|other| other == shared).unwrap_or_else(|| {
            offered.push(*shared);
            offered.len() - 1
        })
    });
    menus.iter().zip(&assignment.candidates).map(candidate).chain(shared).collect()
}
