//! Decides one mesh axis, by dynamic programming along the order of the values.
//!
//! A state says in which layouts each live value is at hand, so a reshard is paid for once. A state is
//! dropped when a cheaper one could reshard its way to it and still cost no more, which leaves only a few.

use super::{Candidate, Origin, Solver, holdings::Held};
use crate::{Cost, Placement, rule::Use};

/// The most states that are kept after each value.
const BEAM: usize = 32;

/// How a state came about.
#[derive(Clone, Copy)]
struct Link {
    /// The position of the state before it.
    state: usize,
    /// The position of the candidate that was chosen there.
    candidate: usize,
}

struct State {
    /// One for each of the beam's open values.
    held: Vec<Held>,
    cost: Cost,
    link: Link,
}

/// The surviving states, cheapest first. What they agree on is stored once, so that the time for one
/// value does not grow with the number of live values.
struct Beam {
    states: Vec<State>,
    /// The values on which the states may differ.
    open: Vec<usize>,
    /// What is at hand of each value that is not open.
    agreed: Vec<Option<Held>>,
}

impl Beam {
    /// Lets the states differ on `value`, and gives its position in them.
    fn open(&mut self, value: usize) -> usize {
        if let Some(held) = self.agreed[value].take() {
            self.open.push(value);
            self.states.iter_mut().for_each(|state| state.held.push(held));
        }
        self.open.iter().position(|&other| other == value).expect("an operand is live")
    }

    /// Takes out of the states each open value that passes `test`, given its position.
    fn close(&mut self, test: impl Fn(&Beam, usize) -> bool) {
        for at in (0..self.open.len()).rev() {
            if test(self, at) {
                self.agreed[self.open.swap_remove(at)] = Some(self.states[0].held[at]);
                for state in &mut self.states {
                    state.held.swap_remove(at);
                }
            }
        }
    }
}

impl Solver<'_> {
    /// Extends the strategies of `earlier` to the axis being decided.
    pub(super) fn search(&mut self, earlier: &[Candidate]) -> Vec<Candidate> {
        let mut last_use = vec![0; self.values.len()];
        for (id, value) in self.values.iter().enumerate() {
            value.operands.iter().for_each(|&operand| last_use[operand] = id);
        }
        let start = State { held: Vec::new(), cost: 0, link: Link { state: 0, candidate: 0 } };
        let mut beam = Beam { states: vec![start], open: Vec::new(), agreed: vec![None; self.values.len()] };
        let mut history = Vec::new();
        for (id, earlier) in earlier.iter().enumerate() {
            let candidates = self.advance(&mut beam, id, earlier);
            beam.close(|beam, at| last_use[beam.open[at]] <= id);
            self.prune(&mut beam);
            beam.close(|beam, at| beam.states.iter().all(|state| state.held[at] == beam.states[0].held[at]));
            let steps =
                beam.states.iter().map(|state| (state.link.state, candidates[state.link.candidate].clone()));
            history.push(steps.collect::<Vec<_>>());
        }
        let mut state = 0;
        let trace_back = |mut steps: Vec<(usize, Candidate)>| {
            let (before, candidate) = steps.swap_remove(state);
            state = before;
            candidate
        };
        let mut chosen: Vec<_> = history.into_iter().rev().map(trace_back).collect();
        chosen.reverse();
        chosen
    }

    /// Replaces the states by all that can follow once value `id` is made, and gives its candidates.
    fn advance(&mut self, beam: &mut Beam, id: usize, earlier: &Candidate) -> Vec<Candidate> {
        let operands = &self.values[id].operands;
        let places: Vec<_> = operands.iter().map(|&operand| beam.open(operand)).collect();
        let candidates = self.candidates(id, earlier, beam, &places);
        let must_move =
            |state| !candidates.iter().any(|candidate| self.is_at_hand(candidate, state, &places));
        let moving: Vec<_> = beam.states.iter().map(must_move).collect();
        let mut next = Vec::new();
        for (position, candidate) in candidates.iter().enumerate() {
            let made = self.holdings.only(candidate.result);
            for (before, state) in beam.states.iter().enumerate() {
                if !self.is_pinned(id) && !self.has_reason(candidate, state, &places, moving[before]) {
                    continue;
                }
                let (mut held, mut cost) = ([&state.held[..], &[made]].concat(), state.cost + candidate.work);
                for ((&operand, &at), &wanted) in operands.iter().zip(&places).zip(&candidate.operands) {
                    let fetch = self.holdings.fetch(operand, held[at], wanted);
                    held[at] = fetch.held;
                    cost += fetch.cost;
                }
                next.push(State { held, cost, link: Link { state: before, candidate: position } });
            }
        }
        beam.states = next;
        beam.open.push(id);
        candidates
    }

    fn candidates(
        &mut self,
        id: usize,
        earlier: &Candidate,
        beam: &Beam,
        places: &[usize],
    ) -> Vec<Candidate> {
        let Origin::Computed(rule) = &self.values[id].origin else {
            return vec![self.candidate(id, Vec::new())];
        };
        let mut held = beam.states.iter().flat_map(|state| places.iter().map(|&at| state.held[at]));
        if !self.is_pinned(id) && held.all(|held| self.placements(held).all(|p| p == Placement::Replicate)) {
            return vec![earlier.clone()];
        }
        let shapes = self.shapes(id);
        let mut strategies = rule.extend(&earlier.strategy, self.last_axis);
        strategies.retain(|strategy| rule.allows(strategy, &shapes, self.mesh));
        strategies.into_iter().map(|strategy| self.candidate(id, strategy)).collect()
    }

    /// Whether `candidate` needs no collective along the axis being decided.
    fn is_at_hand(&self, candidate: &Candidate, state: &State, places: &[usize]) -> bool {
        places.iter().zip(&candidate.operands).all(|(&at, &wanted)| {
            let wanted = self.holdings.layout(wanted).placement(self.last_axis);
            self.placements(state.held[at]).any(|held| held == wanted || held == Placement::Replicate)
        })
    }

    /// Whether an operand gives a reason for `candidate`: it already lies as the candidate needs it, or it
    /// is split and something is `moving` whatever is chosen. Splitting without a reason would fill the beam
    /// with states that have not yet paid for a gather, and would trade the user's kind of parallelism for
    /// one that gathers the weights as soon as a batch outweighs them.
    fn has_reason(&self, candidate: &Candidate, state: &State, places: &[usize], moving: bool) -> bool {
        let Some(&(_, used)) = candidate.strategy.iter().find(|entry| entry.0 == self.last_axis) else {
            return true;
        };
        places.iter().zip(&candidate.operands).any(|(&at, &wanted)| {
            let (held, wanted) = (state.held[at], self.holdings.layout(wanted).placement(self.last_axis));
            let fits = wanted != Placement::Replicate && self.placements(held).any(|p| p == wanted);
            let is_split = self.placements(held).all(|p| matches!(p, Placement::Shard(_)));
            fits || moving && is_split && matches!(used, Use::Split(_))
        })
    }

    fn is_pinned(&self, id: usize) -> bool {
        let Origin::Computed(rule) = &self.values[id].origin else { return false };
        rule.pin.is_some_and(|pin| pin.axis == self.last_axis)
    }

    fn placements(&self, held: Held) -> impl Iterator<Item = Placement> {
        self.holdings.members(held).map(|layout| layout.placement(self.last_axis))
    }

    fn prune(&mut self, beam: &mut Beam) {
        beam.states.sort_by_key(|state| state.cost);
        let mut kept: Vec<State> = Vec::new();
        for state in beam.states.drain(..) {
            if kept.len() < BEAM && !kept.iter().any(|cheaper| self.dominates(cheaper, &state, &beam.open)) {
                kept.push(state);
            }
        }
        beam.states = kept;
    }

    fn dominates(&mut self, cheaper: &State, other: &State, open: &[usize]) -> bool {
        let mut cost = cheaper.cost;
        open.iter().enumerate().all(|(at, &value)| {
            cost += self.holdings.catch_up(value, cheaper.held[at], other.held[at]);
            cost <= other.cost
        })
    }
}
