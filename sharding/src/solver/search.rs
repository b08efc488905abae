//! Finds the cheapest ways at given sizes.
//!
//! A small graph is solved over all mesh axes at once. A large one is solved for one axis after another, each
//! time over the whole graph, and then once more for each axis now that the others are known.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::{
    Origin, Value,
    eliminate::{Effort, Part, Problem},
    prices::{ANY, LayoutId, Prices, SETTLED, Way},
};
use crate::{
    Cost, Layout, Placement, Rule,
    rule::{Strategy, Use},
};

/// A graph is small if it has at most this many values, and this many pairs of ways along its edges.
pub(super) const SMALL_VALUES: usize = 64;
const SMALL_PAIRS: usize = 50_000;
/// For a small graph, and for one axis of a large one.
pub(super) const THOROUGH: Effort = Effort { entries: 1 << 20, neighbours: usize::MAX };
const BRISK: Effort = Effort { entries: 1 << 15, neighbours: 12 };

/// A first plan counts the moves of arguments this many times. What else an op moves, its neighbours often need too.
const RELUCTANCE: Cost = 64;

/// A way for each value, and the layout that its users share, if any.
#[derive(Clone, Default)]
pub(super) struct Assignment {
    pub ways: Vec<Rc<Way>>,
    pub shared: Vec<Option<LayoutId>>,
}

/// The ways among which each value may choose.
pub(super) type Menus = Vec<Vec<Rc<Way>>>;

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
                let (old, new) = (&first.ways[id], &best.ways[id]);
                old.made != new.made || old.needs != new.needs
            };
            // The last axis was solved with the others known, so only what they have since changed needs it again.
            let is_open = |id: usize| {
                let around = self.outline.values[id].operands.iter().chain(&self.outline.users[id]);
                position + 1 < axes.len() || around.copied().chain([id]).any(is_changed)
            };
            let is_open: Vec<_> = (0..best.ways.len()).map(is_open).collect();
            if is_open.contains(&true) {
                let mut menus = self.menus(&best, axis, &axes);
                for id in (0..menus.len()).filter(|&id| !is_open[id] && is_open.len() > SMALL_VALUES) {
                    menus[id] = vec![best.ways[id].clone()];
                }
                best = self.improve(&menus, Some(&best), BRISK).0;
            }
        }
        best
    }

    /// Every way of every value, if the graph is small or the mesh has one rank.
    pub(super) fn full_menus(&mut self) -> Option<Menus> {
        let (values, axes) = (self.outline.values, self.outline.axes());
        if values.len() > SMALL_VALUES && !axes.is_empty() {
            return None;
        }
        let (mut menus, mut pairs) = (Menus::new(), 0);
        for (id, value) in values.iter().enumerate() {
            let mut menu = Vec::new();
            for (number, rule) in self.rules(id).iter().enumerate() {
                let mut strategies = vec![Strategy::new()];
                for &axis in &axes {
                    strategies = strategies.iter().flat_map(|strategy| rule.extend(strategy, axis)).collect();
                    strategies.retain(|strategy| self.has_reason_to_defer(id, rule, strategy, axis, &menus));
                    if strategies.len().pow(2) > SMALL_PAIRS * SMALL_VALUES {
                        return None;
                    }
                }
                menu.extend(strategies.into_iter().map(|strategy| self.way(id, number, rule, strategy)));
            }
            if menu.is_empty() {
                menu.push(self.given_way(id, &axes));
            }
            let own = menus.get(self.outline.decider(id)).unwrap_or(&menu).len();
            pairs += value.operands.iter().map(|&operand| menus[operand].len() * own - 1).sum::<usize>();
            menus.push(menu);
        }
        (pairs <= SMALL_PAIRS).then_some(menus)
    }

    pub(super) fn rules<'r>(&self, id: usize) -> &'r [Rule]
    where
        Self: 'r,
    {
        if let Origin::Computed(rules) = &self.outline.values[id].origin { rules } else { &[] }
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
        let operands = rule.linear[linear].operands.iter().map(|&at| self.outline.values[id].operands[at]);
        let mut ways = operands.flat_map(|operand| &menus[self.outline.decider(operand)]);
        ways.any(|way| self.layout(way.made).placement(axis) == Placement::Partial(op))
    }

    /// The ways that differ from `current` only on `axis`. Of the mesh, only the `known` axes count.
    fn menus(&mut self, current: &Assignment, axis: usize, known: &[usize]) -> Menus {
        let splits_ones = self.splits_a_dimension_of_one(axis);
        let mut remembered = FxHashMap::default();
        let mut menus = Menus::new();
        for id in 0..self.outline.values.len() {
            let (rules, current) = (self.rules(id), current.ways.get(id));
            if rules.is_empty() {
                menus.push(vec![self.given_way(id, known)]);
                continue;
            }
            let key = (self.outline.twin[id], current.map(Rc::as_ptr));
            let all = remembered.entry(key).or_insert_with(|| {
                let mut all = self.variations(id, current.map(|way| &**way), axis);
                let is_idle = |way: &Way| self.cuts_a_one(id, way, axis);
                all.retain(|way| {
                    splits_ones || !is_idle(way) || current.is_some_and(|now| Rc::ptr_eq(now, way))
                });
                all
            });
            let keeps = |way: &&Rc<Way>| {
                current.is_some_and(|now| Rc::ptr_eq(now, way))
                    || self.has_reason_to_defer(id, &rules[way.rule], &way.strategy, axis, &menus)
            };
            menus.push(all.iter().filter(keeps).cloned().collect());
        }
        menus
    }

    /// The ways of a computed value that are like `current` apart from `axis`. Another rule starts afresh.
    pub(super) fn variations(&mut self, id: usize, current: Option<&Way>, axis: usize) -> Vec<Rc<Way>> {
        let mut all = Vec::new();
        for (number, rule) in self.rules(id).iter().enumerate() {
            let kept = current.filter(|way| way.rule == number).map_or(&[][..], |way| &way.strategy);
            let others = kept.iter().copied().filter(|entry| entry.0 != axis).collect();
            all.extend(
                rule.extend(&others, axis).into_iter().map(|strategy| self.way(id, number, rule, strategy)),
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
            Origin::Like(_) | Origin::Result { .. } => false,
        })
    }

    fn cuts_a_one(&self, id: usize, way: &Way, axis: usize) -> bool {
        let operands = self.outline.values[id].operands.iter().zip(&way.needs);
        operands
            .chain([(&id, &way.made)])
            .any(|(&value, &layout)| self.is_one(value, self.layout(layout), axis))
    }

    fn is_one(&self, id: usize, layout: &Layout, axis: usize) -> bool {
        matches!(layout.placement(axis), Placement::Shard(dim) if self.outline.values[id].shape[dim].known() == Some(1))
    }

    /// The distinct layouts in which `user` needs `value`, if its decider takes `way`.
    pub(super) fn needs<'w>(
        &self,
        value: usize,
        user: usize,
        way: &'w Way,
    ) -> impl Iterator<Item = LayoutId> + use<'w, '_> {
        let operands = &self.outline.values[user].operands;
        let needs =
            if self.outline.decider(user) == user { &way.needs[..] } else { std::slice::from_ref(&way.made) };
        let is_first = move |&at: &usize| !(0..at).any(|b| operands[b] == value && needs[b] == needs[at]);
        (0..operands.len()).filter(move |&at| operands[at] == value).filter(is_first).map(move |at| needs[at])
    }

    /// The layouts that the users of `value` might share.
    pub(super) fn shareable(&mut self, value: usize, menus: &Menus) -> Vec<Option<LayoutId>> {
        let (outline, mut all) = (self.outline, vec![None]);
        let whole = self.id(Layout::default());
        for &user in outline.users[value].iter().filter(|_| outline.users[value].len() > 1) {
            for need in menus[outline.decider(user)].iter().flat_map(|way| self.needs(value, user, way)) {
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
            None => self.follow_operands(menus, &shareable),
        };
        let mut problem =
            Problem::new(menus.iter().map(Vec::len).chain(shareable.iter().map(Vec::len)).collect());
        for value in 0..count {
            problem.add([value], |[way]| menus[value][way].cost);
            self.add_moves(&mut problem, value, menus, &shareable[value]);
        }
        let is_staged = count > SMALL_VALUES && self.outline.values.iter().any(|value| value.is_backward);
        if is_staged {
            self.minimise_in_turn(&problem, &mut values, effort, start.is_none());
        }
        let exact = !is_staged && problem.minimise(&mut values, effort);
        let ways = (0..count).map(|id| menus[id][values[id]].clone()).collect();
        (Assignment { ways, shared: (0..count).map(|id| shareable[id][values[count + id]]).collect() }, exact)
    }

    /// Saved values tie the two passes together in a graph too wide to solve, though each alone is narrow. A first plan
    /// of the forward pass knows nothing of the backward pass, whose costs mirror its own.
    fn minimise_in_turn(&self, problem: &Problem, values: &mut [usize], effort: Effort, is_first: bool) {
        let mut turn = |forward: Part, backward: Part| {
            let part = |variable: usize| match self.outline.values.get(variable) {
                Some(value) if value.is_backward => backward,
                Some(_) => forward,
                None => Part::Free,
            };
            problem.minimise_part(values, effort, &part);
        };
        turn(Part::Free, if is_first { Part::Ignored } else { Part::Fixed });
        turn(Part::Fixed, Part::Free);
    }

    /// Adds the cost of taking `value` to its users. Its shared layout is the variable `menus.len() + value`.
    fn add_moves(
        &mut self,
        problem: &mut Problem,
        value: usize,
        menus: &Menus,
        shareable: &[Option<LayoutId>],
    ) {
        let (outline, maker) = (self.outline, self.outline.decider(value));
        let (menu, shared) = (&menus[maker], menus.len() + value);
        problem.add([maker, shared], |[way, to]| {
            shareable[to].map_or(0, |to| self.fetch(value, menu[way].made, to))
        });
        let mut needs = Vec::new();
        for &user in &outline.users[value] {
            let decider = outline.decider(user);
            let mut cost = |[way, from, wanted]: [usize; 3]| {
                needs.clear();
                needs.extend(self.needs(value, user, &menus[decider][wanted]));
                needs.iter().map(|&need| self.take(value, menu[way].made, shareable[from], need).0).sum()
            };
            match decider == maker {
                true => problem.add([maker, shared], |[way, from]| cost([way, from, way])),
                false => problem.add([maker, shared, decider], cost),
            }
        }
    }

    /// The cost of getting a value in the layout `need`, and the layout that it comes from.
    pub(super) fn take(
        &mut self,
        value: usize,
        made: LayoutId,
        shared: Option<LayoutId>,
        need: LayoutId,
    ) -> (Cost, LayoutId) {
        let direct = (self.fetch(value, made, need), made);
        let other = shared.filter(|_| direct.0 > 0).map(|shared| (self.fetch(value, shared, need), shared));
        other.filter(|other| other.0 < direct.0).unwrap_or(direct)
    }

    /// The variables of a first plan, in which each op moves its operands as little as it can.
    fn follow_operands(&mut self, menus: &Menus, shareable: &[Vec<Option<LayoutId>>]) -> Vec<usize> {
        let (mut ways, mut shared) = (Vec::<usize>::new(), Vec::new());
        for (id, value) in self.outline.values.iter().enumerate() {
            let moving = |&way: &usize| -> Cost {
                let operands =
                    value.operands.iter().zip(&menus[id][way].needs).filter(|_| menus[id].len() > 1);
                let made = |maker: usize| menus[maker][ways[maker]].made;
                let weight = |v: usize| if self.outline.is_resident[v] { RELUCTANCE } else { 1 };
                let moves: Cost = operands
                    .map(|(&v, &need)| weight(v) * self.fetch(v, made(self.outline.decider(v)), need))
                    .sum();
                // A reduce-scatter is cheaper than an all-reduce, but is likely to need a gather later.
                let cuts = |way: &Rc<Way>| way.strategy.len() as Cost;
                moves
                    + moves.min(1)
                        * cuts(&menus[id][way])
                        * self.costs.links.iter().map(|link| link.latency).min().unwrap_or(0)
                        / 2
            };
            let way = (0..menus[id].len()).min_by_key(moving).unwrap_or(0);
            ways.push(way);
            let made = Some(menus[id][way].made).filter(|&made| made != ANY).map(|made| self.layout(made));
            let complete = made.filter(|made| made.pending().is_some()).map(Layout::completed);
            let complete = complete.map(|layout| self.id(layout));
            shared.push(shareable[id].iter().position(|&layout| layout == complete).unwrap_or(0));
        }
        [ways, shared].concat()
    }
}

/// The variables that stand for `assignment`. Its shared layouts join those that are on offer.
fn positions(assignment: &Assignment, menus: &Menus, shareable: &mut [Vec<Option<LayoutId>>]) -> Vec<usize> {
    let way = |(menu, way): (&Vec<_>, _)| menu.iter().position(|other| Rc::ptr_eq(other, way)).unwrap_or(0);
    let shared = shareable.iter_mut().zip(&assignment.shared).map(|(offered, shared)| {
        offered.iter().position(|other| other == shared).unwrap_or_else(|| {
            offered.push(*shared);
            offered.len() - 1
        })
    });
    menus.iter().zip(&assignment.ways).map(way).chain(shared).collect()
}
