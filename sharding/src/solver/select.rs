//! Chooses one plan for all the values of the unbacked sizes.

use std::{panic::resume_unwind, thread};

use super::{
    Choice, Origin, SolvedPlan, Value, crossover,
    outline::{Outline, SMALL_VALUES},
    prices::Prices,
    search::THOROUGH,
};
use crate::{Cost, Costs, Mesh};

/// Planning takes a size without a bound to end here.
const DEFAULT_MAX: usize = 1 << 16;
/// With more sizes than this, only two corners of their ranges are looked at: all low, and all high.
const MOST_CROSSED: usize = 4;

/// What is known of an unbacked size.
#[derive(Clone, Copy, Debug, Hash)]
pub struct SizeRange {
    /// Its least value.
    pub min: usize,
    /// Its greatest value, if it has one.
    pub max: Option<usize>,
    /// Its usual value.
    pub hint: Option<usize>,
    /// Whether its value is known before a call, so that parts of its range may have plans of their own.
    pub is_divisible: bool,
}

impl SizeRange {
    /// The greatest value that planning looks at.
    pub fn end(&self) -> usize {
        self.max.unwrap_or(DEFAULT_MAX.max(self.min).max(self.hint.unwrap_or(0)))
    }

    fn at_hint(&self) -> SizeRange {
        self.hint.map_or(*self, |hint| SizeRange { min: hint, max: Some(hint), ..*self })
    }
}

/// Plans `values`, each of which follows its operands.
///
/// With unbacked sizes it takes a plan without communication, if there is one; else one that is cheapest
/// over the whole range; else the cheapest at the hints; else the one whose worst regret is least.
pub fn solve(values: &[Value], mesh: &Mesh, costs: &Costs, ranges: &[SizeRange]) -> SolvedPlan {
    let outline = Outline::new(values, mesh);
    let sizes: Vec<_> = ranges.iter().map(|range| range.at_hint().end()).collect();
    let mut prices = Prices::new(&outline, costs, &sizes);
    let varies = !outline.axes().is_empty() && ranges.iter().any(|range| range.min < range.end());
    let mut plans = thread::scope(|scope| {
        let find_rivals = || if varies { rivals(&outline, costs, ranges, &sizes) } else { Vec::new() };
        let is_long = varies && values.len() > SMALL_VALUES;
        let worker = is_long.then(|| thread::Builder::new().spawn_scoped(scope, find_rivals).ok()).flatten();
        let mut plans = vec![best_at(&mut prices)];
        plans.extend(
            worker.map_or_else(find_rivals, |worker| {
                worker.join().unwrap_or_else(|panic| resume_unwind(panic))
            }),
        );
        plans
    });
    if varies {
        if costs.held_byte == 0 && plans.iter().any(|plan| !plan.communicates()) {
            plans.retain(|plan| !plan.communicates());
        }
        let at_hints: Vec<_> = ranges.iter().map(SizeRange::at_hint).collect();
        let regrets = [ranges, &at_hints].map(|ranges| worst_regrets(&plans, &outline, costs, ranges));
        let best = (0..plans.len()).min_by_key(|&at| (regrets[0][at] > 0, regrets[1][at], regrets[0][at]));
        plans.swap(0, best.unwrap_or(0));
    }
    let crossover = crossover::find(&plans, &outline, costs, ranges, &sizes);
    let mut choices = plans.swap_remove(0).choices;
    prices.add_runners_up(&mut choices);
    SolvedPlan { cost: prices.cost(&choices), choices, sizes, crossover }
}

fn unpriced(choices: Vec<Choice>) -> SolvedPlan {
    SolvedPlan { choices, sizes: Vec::new(), cost: 0, crossover: None }
}

fn best_at(prices: &mut Prices) -> SolvedPlan {
    let assignment = prices.search();
    unpriced(prices.choices(&assignment))
}

/// The plans to compare with the one that is best at `usual`.
fn rivals(outline: &Outline, costs: &Costs, ranges: &[SizeRange], usual: &[usize]) -> Vec<SolvedPlan> {
    let is_small = outline.values.len() <= SMALL_VALUES;
    let mut points = corners(ranges, is_small);
    points.retain(|point| point != usual);
    let mut plans: Vec<_> =
        points.iter().map(|point| best_at(&mut Prices::new(outline, costs, point))).collect();
    if is_small {
        // Any collective outweighs all arithmetic, so this finds a plan without one if there is any.
        let links = vec![crate::Link::WITHIN_HOST; costs.links.len()];
        let quiet = Costs { links, operation: 0, tensor_core_operation: 0, streamed_byte: 0, ..*costs };
        plans.push(best_at(&mut Prices::new(outline, &quiet, usual)));
        plans.extend(every_candidate_of_one_op(&mut Prices::new(outline, costs, usual)));
    }
    plans
}

/// If the graph has a single op, a plan for each of its strategies, as the safest may be the best at no size.
fn every_candidate_of_one_op(prices: &mut Prices) -> Vec<SolvedPlan> {
    let values = prices.outline.values;
    let ops: Vec<_> =
        (0..values.len()).filter(|&id| matches!(values[id].origin, Origin::Computed(_))).collect();
    let (&[op], Some(mut menus)) = (&ops[..], prices.full_menus()) else { return Vec::new() };
    let candidates = std::mem::take(&mut menus[op]);
    let with_only = |candidate| {
        menus[op] = vec![candidate];
        let assignment = prices.improve(&menus, None, THOROUGH).0;
        unpriced(prices.choices(&assignment))
    };
    candidates.into_iter().map(with_only).collect()
}

/// The points at which each size is at an end of its range.
fn corners(ranges: &[SizeRange], crossed: bool) -> Vec<Vec<usize>> {
    let ends = |range: &SizeRange| [range.min, range.end()];
    let mut all = if crossed && ranges.len() <= MOST_CROSSED {
        let corner = |bits: usize| ranges.iter().enumerate().map(|(at, r)| ends(r)[bits >> at & 1]).collect();
        (0..1 << ranges.len()).map(corner).collect()
    } else {
        Vec::from([0, 1].map(|end| ranges.iter().map(|range| ends(range)[end]).collect::<Vec<_>>()))
    };
    all.sort();
    all.dedup();
    all
}

/// For each plan, the most by which another beats it anywhere in `ranges`. Apart from rounding, costs are
/// linear in each size, so that happens at a corner.
fn worst_regrets(plans: &[SolvedPlan], outline: &Outline, costs: &Costs, ranges: &[SizeRange]) -> Vec<Cost> {
    let mut worst = vec![0; plans.len()];
    for point in corners(ranges, true) {
        let prices = Prices::new(outline, costs, &point);
        let all: Vec<_> =
            plans.iter().map(|plan| prices.cost(&plan.choices) + prices.rents(&plan.choices)).collect();
        let least = all.iter().copied().min().unwrap_or(0);
        worst.iter_mut().zip(all).for_each(|(worst, cost)| *worst = (cost - least).max(*worst));
    }
    worst
}
