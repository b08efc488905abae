//! The plan that an assignment stands for: its routes, its cost at any sizes, and what each move beat.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::{
    Origin,
    improve::Assignment,
    prices::{ANY, Candidate, LayoutId, Prices, SETTLED},
};
use crate::{
    Cost, Layout, ReshardStep, Transfer,
    rule::{Strategy, Use},
};

/// The cheapest other way to run one of the two ops around a move, with all the rest as it is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunnerUp {
    /// The position of that op's value.
    pub value: usize,
    /// The layouts in which it would take its operands.
    pub operands: Vec<Layout>,
    /// The layout that it would make.
    pub result: Layout,
    /// How much more the plan would cost.
    pub extra: Cost,
}

/// How an operand reaches the layout that its op needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reshard {
    /// The layout that the operand was made in, or one that an earlier reshard passed through.
    pub from: Layout,
    /// The steps from there; none if that layout is the one needed.
    pub steps: Vec<ReshardStep>,
    /// What they beat, if any of them is a collective and there was a choice.
    pub runner_up: Option<RunnerUp>,
}

impl Reshard {
    /// The layout in which the operand arrives.
    pub fn to(&self) -> &Layout {
        self.steps.last().map_or(&self.from, |step| &step.to)
    }
}

/// How one value is made. By default, whole on every rank.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Choice {
    /// One for each operand, to be run in order.
    pub operands: Vec<Reshard>,
    /// The value's layout.
    pub layout: Layout,
    /// A position among the value's rules.
    pub rule: usize,
    /// The exchange of edges within the op, if it needs one.
    pub transfer: Option<Transfer>,
    /// What that exchange beat.
    pub runner_up: Option<RunnerUp>,
    strategy: Strategy,
}

/// A strategy for each op of a graph. Its layouts leave out the axes of size 1.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SolvedPlan {
    /// One for each value.
    pub choices: Vec<Choice>,
    /// The sizes at which costs are stated.
    pub sizes: Vec<usize>,
    /// The cost of all reshards and ops.
    pub cost: Cost,
    /// Where two plans would serve the ranges much better than any one.
    pub crossover: Option<Crossover>,
}

/// The point in the range of a size from which another plan is cheaper than below it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Crossover {
    /// The position of the size.
    pub size: usize,
    /// Its least value in the upper part.
    pub at: usize,
}

impl SolvedPlan {
    /// Whether any data travels.
    pub fn communicates(&self) -> bool {
        let travels = |reshard: &Reshard| reshard.steps.iter().any(ReshardStep::travels);
        self.choices.iter().any(|choice| choice.transfer.is_some() || choice.operands.iter().any(travels))
    }
}

impl Prices<'_> {
    /// Works out the reshards that `assignment` needs, just as the search priced them.
    pub(super) fn choices(&mut self, assignment: &Assignment) -> Vec<Choice> {
        let outline = self.outline;
        let mut at_hand: Vec<Vec<LayoutId>> = Vec::new();
        let mut choices = Vec::new();
        for (id, value) in outline.values.iter().enumerate() {
            let (candidate, made) =
                (&assignment.candidates[id], outline.made(id, &assignment.candidates[outline.decider(id)]));
            let reshard = |(&operand, &need): (&usize, &LayoutId)| {
                let need = if outline.decider(id) == id { need } else { made };
                self.reshard(operand, need, assignment, &mut at_hand[operand])
            };
            let operands: Vec<_> = value.operands.iter().zip(&candidate.needs).map(reshard).collect();
            let layout = if made == ANY { operands[0].to() } else { self.layout(made) }.clone();
            let rule = self.outline.rules(id).get(candidate.rule);
            let transfer = rule.and_then(|rule| rule.transfer(&candidate.strategy, outline.mesh));
            at_hand.push(vec![made]);
            let strategy = candidate.strategy.clone();
            choices.push(Choice {
                operands,
                layout,
                rule: candidate.rule,
                transfer,
                runner_up: None,
                strategy,
            });
        }
        choices
    }

    fn reshard(
        &mut self,
        value: usize,
        need: LayoutId,
        assignment: &Assignment,
        at_hand: &mut Vec<LayoutId>,
    ) -> Reshard {
        let made = at_hand[0];
        let via = if at_hand.contains(&need) {
            need
        } else {
            self.take(value, made, assignment.shared[value], need).1
        };
        let from = if at_hand.contains(&via) { via } else { made };
        let mut steps = Vec::new();
        for (from, to) in [(from, via), (via, need)].into_iter().filter(|(from, to)| from != to) {
            steps.extend(self.route(value, from, to).steps);
            at_hand.extend(Some(to).filter(|to| ![ANY, SETTLED].contains(to)));
        }
        Reshard { from: self.layout(from).clone(), steps, runner_up: None }
    }

    /// What `choices` cost at these sizes.
    pub(super) fn cost(&self, choices: &[Choice]) -> Cost {
        let cost = |(id, choice): (usize, &Choice)| {
            let value = &self.outline.values[id];
            let moves = value
                .operands
                .iter()
                .zip(&choice.operands)
                .map(|(&v, candidate)| self.cargo(v).cost(&candidate.steps) * self.trips(v));
            let own = match &value.origin {
                Origin::Computed(rules) => self.op(id, &rules[choice.rule], &choice.strategy),
                Origin::Result { may_be_partial: false } => self.reading(&choice.layout),
                _ => 0,
            };
            own + moves.sum::<Cost>()
        };
        choices.iter().enumerate().map(cost).sum()
    }

    /// Gives each collective of `choices` its runner-up.
    pub(super) fn add_runners_up(&mut self, choices: &mut [Choice]) {
        let (outline, mut candidates) = (self.outline, Vec::new());
        for (id, choice) in choices.iter().enumerate() {
            candidates.push(match self.outline.rules(id).get(choice.rule) {
                Some(rule) => self.candidate(id, choice.rule, rule, choice.strategy.clone()),
                None => self.given_candidate(id, &self.outline.axes()),
            });
        }
        for (id, choice) in choices.iter_mut().enumerate() {
            for (at, reshard) in choice.operands.iter_mut().enumerate() {
                let mut axes: Vec<_> =
                    reshard.steps.iter().filter(|s| s.travels()).flat_map(|s| s.axes.clone()).collect();
                axes.dedup();
                let operand = self.outline.values[id].operands[at];
                let lies_otherwise = |old: &Candidate, new: &Candidate| {
                    outline.made(operand, old) != outline.made(operand, new)
                };
                let maker = self.rival(operand, &axes, &mut candidates, lies_otherwise);
                // Passing a reduction on only moves its collective to a later line.
                let defers = |candidate: &Candidate| {
                    candidate
                        .strategy
                        .iter()
                        .any(|&(axis, used)| matches!(used, Use::Defer(..)) && axes.contains(&axis))
                };
                let user = self.rival(id, &axes, &mut candidates, |old, new| {
                    old.needs[at] != new.needs[at] && !defers(new)
                });
                reshard.runner_up = maker.into_iter().chain(user).min_by_key(|rival| rival.extra);
            }
            if let Some(transfer) = &choice.transfer {
                choice.runner_up =
                    self.rival(id, &transfer.axes, &mut candidates, |old, new| old.made != new.made);
            }
        }
    }

    /// The cheapest strategy for `result` that `differs` from its own, on one of `axes`. For an op with several
    /// results, the first one stands.
    fn rival(
        &mut self,
        result: usize,
        axes: &[usize],
        candidates: &mut [Rc<Candidate>],
        differs: impl Fn(&Candidate, &Candidate) -> bool,
    ) -> Option<RunnerUp> {
        let value = self.outline.producer(result);
        let result = self.outline.projections[result].first().copied().unwrap_or(result);
        let own = candidates[value].clone();
        let mut rivals: Vec<_> =
            axes.iter().flat_map(|&axis| self.variations(value, Some(&own), axis)).collect();
        rivals.retain(|rival| differs(&own, rival));
        let cost_with = |candidate: Rc<Candidate>| {
            candidates[value] = candidate.clone();
            let cost = self.cost_around(value, candidates);
            candidates[value] = own.clone();
            (cost, candidate)
        };
        let (cost, candidate) = rivals.into_iter().map(cost_with).min_by_key(|rival| rival.0)?;
        Some(RunnerUp {
            value: result,
            operands: candidate.needs.iter().map(|&need| self.layout(need).clone()).collect(),
            result: self.layout(self.outline.made(result, &candidate)).clone(),
            extra: cost.saturating_sub(self.cost_around(value, candidates)),
        })
    }

    /// The part of the total that depends on the way of `value`.
    fn cost_around(&mut self, value: usize, candidates: &[Rc<Candidate>]) -> Cost {
        let mut moved = self.outline.values[value].operands.clone();
        moved.extend(self.outline.results(value));
        moved.sort_unstable();
        moved.dedup();
        candidates[value].cost
            + moved.into_iter().map(|moved| self.cost_of_moves(moved, candidates)).sum::<Cost>()
    }

    /// The least that it costs to take `value` to its users.
    fn cost_of_moves(&mut self, value: usize, candidates: &[Rc<Candidate>]) -> Cost {
        let (outline, made) =
            (self.outline, self.outline.made(value, &candidates[self.outline.decider(value)]));
        let users = outline.users[value].iter();
        let mut needs: Vec<_> =
            users.flat_map(|&user| self.needs(value, user, &candidates[outline.decider(user)])).collect();
        needs.sort_unstable();
        needs.dedup();
        let shareable = needs.iter().filter(|need| ![ANY, SETTLED].contains(need)).map(|&need| Some(need));
        let cost = |shared: Option<LayoutId>| {
            let onward: Cost = needs.iter().map(|&need| self.take(value, made, shared, need).0).sum();
            onward + shared.map_or(0, |shared| self.fetch(value, made, shared))
        };
        shareable.chain([None]).map(cost).min().unwrap_or(0)
    }
}
