//! Splits the ops that make a whole tensor of which their users take only one shard.

use super::{Candidate, Origin, Solver, holdings::LayoutId};
use crate::{Move, rule::Use};

impl Solver<'_> {
    /// Sweeps backward, so that a split reaches the start of a chain of such ops.
    pub(super) fn narrow(&mut self, chosen: &mut [Candidate]) {
        let mut uses = vec![0; chosen.len()];
        self.values.iter().flat_map(|value| &value.operands).for_each(|&operand| uses[operand] += 1);
        let mut demands = vec![Vec::new(); chosen.len()];
        for id in (0..chosen.len()).rev() {
            let operands = &self.values[id].operands;
            if let [wanted, ref others @ ..] = demands[id][..]
                && wanted != chosen[id].result
                && others.iter().all(|&other| other == wanted)
                && let Some(narrowed) = self.narrowed(id, &chosen[id], wanted)
                // A collective that other users share must stay as it is.
                && (operands.iter().zip(&narrowed.operands))
                    .all(|(&operand, &wanted)| uses[operand] == 1 || self.is_local(chosen[operand].result, wanted))
            {
                chosen[id] = narrowed;
            }
            operands
                .iter()
                .zip(&chosen[id].operands)
                .for_each(|(&operand, &wanted)| demands[operand].push(wanted));
        }
    }

    /// The candidate that makes just `wanted`, if that is a slice of what `current` makes.
    fn narrowed(&mut self, id: usize, current: &Candidate, wanted: LayoutId) -> Option<Candidate> {
        let Origin::Computed(rule) = &self.values[id].origin else { return None };
        let mut strategy = current.strategy.clone();
        for step in self.holdings.route(current.result, wanted) {
            let (Move::Slice(dim), axis) = (step.action, step.axes[0]) else { return None };
            if rule.pin.is_some_and(|pin| pin.axis == axis) {
                return None;
            }
            strategy.push((axis, Use::Split(rule.result[dim]?)));
        }
        rule.allows(&strategy, &self.shapes(id), self.mesh).then(|| self.candidate(id, strategy))
    }

    fn is_local(&self, from: LayoutId, to: LayoutId) -> bool {
        self.holdings.route(from, to).iter().all(|step| step.action.collective().is_none())
    }
}
