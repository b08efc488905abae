//! Chooses a strategy for every op of a graph, so that the whole costs least.
//!
//! The mesh axes are decided one after another. Each pass keeps what the earlier ones chose, ignores the
//! later axes, and searches the whole graph. Splits spread forward from the given layouts in that search;
//! a last sweep spreads them backward, to ops that made more than their users need.

mod holdings;
mod narrow;
mod search;
#[cfg(test)]
mod tests;

use holdings::{Holdings, LayoutId};

use crate::{
    Cost, Costs, Expr, Layout, Mesh, Rule, Step,
    rule::{Strategy, splitters},
};

/// How a tensor comes to be.
#[derive(Clone, Debug)]
pub enum Origin {
    /// It has this layout. With an operand, it is that operand, moved there.
    Fixed(Layout),
    /// An op makes it from its operands.
    Computed(Rule),
}

/// A tensor of the graph to be planned.
#[derive(Clone, Debug)]
pub struct Value {
    /// How it comes to be.
    pub origin: Origin,
    /// The positions of earlier values.
    pub operands: Vec<usize>,
    /// The global shape.
    pub shape: Vec<Expr>,
    /// The size of one element.
    pub element_bytes: usize,
}

/// How an operand reaches the layout that its op needs.
#[derive(Clone, Debug)]
pub struct Reshard {
    /// The layout that the operand was made in, or one that an earlier reshard ended in.
    pub from: Layout,
    /// The steps from there; none if that layout is the one needed.
    pub steps: Vec<Step>,
}

/// How one value is made.
#[derive(Clone, Debug)]
pub struct Choice {
    /// One for each operand, to be run in order.
    pub operands: Vec<Reshard>,
    /// The value's layout.
    pub layout: Layout,
}

/// A way to run a graph. Its layouts leave out the axes of size 1.
#[derive(Clone, Debug)]
pub struct Plan {
    /// One for each value.
    pub choices: Vec<Choice>,
    /// The cost of all reshards and ops.
    pub cost: Cost,
}

/// Plans `values`, each of which follows its operands.
pub fn solve(values: &[Value], mesh: &Mesh, costs: &Costs) -> Plan {
    let mut solver =
        Solver { values, mesh, costs, holdings: Holdings::new(values, mesh, costs), last_axis: 0 };
    let mut chosen: Vec<_> = (0..values.len()).map(|id| solver.candidate(id, Strategy::new())).collect();
    for axis in (0..mesh.sizes().len()).filter(|&axis| mesh.sizes()[axis] > 1) {
        solver.last_axis = axis;
        chosen = solver.search(&chosen);
    }
    solver.narrow(&mut chosen);
    solver.plan(&chosen)
}

/// A strategy for one value, with all that follows from it.
#[derive(Clone)]
struct Candidate {
    strategy: Strategy,
    operands: Vec<LayoutId>,
    result: LayoutId,
    work: Cost,
}

struct Solver<'a> {
    values: &'a [Value],
    mesh: &'a Mesh,
    costs: &'a Costs,
    holdings: Holdings<'a>,
    /// The axis being decided. Everything counts as replicated on those after it.
    last_axis: usize,
}

impl<'a> Solver<'a> {
    fn candidate(&mut self, id: usize, strategy: Strategy) -> Candidate {
        let value = &self.values[id];
        match &value.origin {
            Origin::Fixed(layout) => {
                let layout = layout.only(|axis| axis <= self.last_axis && self.mesh.sizes()[axis] > 1);
                let result = self.holdings.id(layout);
                Candidate { strategy, operands: vec![result; value.operands.len()], result, work: 0 }
            }
            Origin::Computed(rule) => {
                let layouts =
                    (0..value.operands.len()).map(|operand| rule.operand_layout(operand, &strategy));
                let operands = layouts.map(|layout| self.holdings.id(layout)).collect();
                let result = rule.result_layout(&strategy);
                // Other things being equal, complete a reduction early: rounding then matches one rank's best.
                let work = self.work(id, rule, &strategy) + Cost::from(result.pending().is_some());
                Candidate { strategy, operands, result: self.holdings.id(result), work }
            }
        }
    }

    /// The cost of the op on the rank with the largest share of each factor.
    fn work(&self, id: usize, rule: &Rule, strategy: &Strategy) -> Cost {
        let shapes = self.shapes(id);
        let share = |work: u128, factor: usize| {
            let size = rule.size(factor, &shapes).map_or(1, |size| self.costs.count(size).max(1));
            let ranks = splitters(strategy, factor).map(|axis| self.mesh.sizes()[axis] as u128);
            work * ranks.fold(size, u128::div_ceil) / size
        };
        let split = (0..rule.factors.len()).filter(|&factor| splitters(strategy, factor).next().is_some());
        split.fold(self.costs.count(&rule.work), share) * self.costs.operation
    }

    /// The shapes of a value's operands, and then its own.
    fn shapes(&self, id: usize) -> Vec<&'a [Expr]> {
        let values = self.values;
        values[id].operands.iter().chain([&id]).map(|&id| &values[id].shape[..]).collect()
    }

    /// Works out the reshards that `chosen` needs, just as the search priced them.
    fn plan(&mut self, chosen: &[Candidate]) -> Plan {
        let mut plan = Plan { choices: Vec::new(), cost: 0 };
        let mut held = Vec::new();
        for (value, candidate) in self.values.iter().zip(chosen) {
            let mut operands = Vec::new();
            for (&operand, &wanted) in value.operands.iter().zip(&candidate.operands) {
                let fetch = self.holdings.fetch(operand, held[operand], wanted);
                held[operand] = fetch.held;
                plan.cost += fetch.cost;
                let from = self.holdings.layout(fetch.from).clone();
                operands.push(Reshard { from, steps: self.holdings.route(fetch.from, wanted) });
            }
            held.push(self.holdings.only(candidate.result));
            plan.cost += candidate.work;
            plan.choices.push(Choice { operands, layout: self.holdings.layout(candidate.result).clone() });
        }
        plan
    }
}
