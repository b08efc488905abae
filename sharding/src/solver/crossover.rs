//! Finds where the range of a size should be cut, because no one plan serves all of it well.

use super::{Crossover, SizeRange, SolvedPlan, outline::Outline, prices::Prices};
use crate::{Cost, Costs, SECOND};

/// A plan serves well where it costs at most a tenth more than the best, or only this much more.
const NEGLIGIBLE: Cost = SECOND / 200_000;

fn serves(cost: Cost, best: Cost) -> bool {
    cost <= best + NEGLIGIBLE.max(best / 10)
}

/// The crossover of the first size that needs one, given the `plans` that are best somewhere. The other sizes are as `usual`.
pub(super) fn find(
    plans: &[SolvedPlan],
    outline: &Outline,
    costs: &Costs,
    ranges: &[SizeRange],
    usual: &[usize],
) -> Option<Crossover> {
    let along = |(size, range): (usize, &SizeRange)| {
        let prices = |value: usize, plans: &[&SolvedPlan]| {
            let mut point = usual.to_vec();
            point[size] = value;
            let prices = Prices::new(outline, costs, &point);
            Vec::from_iter(plans.iter().map(|plan| prices.cost(&plan.choices)))
        };
        let (mut low, mut high) = (range.min.max(1), range.end());
        let ends = [low, high].map(|end| prices(end, &Vec::from_iter(plans)));
        let best = ends.each_ref().map(|costs| (0..plans.len()).min_by_key(|&at| costs[at]).unwrap_or(0));
        if (0..plans.len()).any(|at| (0..2).all(|end| serves(ends[end][at], ends[end][best[end]]))) {
            return None;
        }
        // Costs are nearly linear in a size, so those two plans cross once. It need not be known to within a tenth.
        while high - low > 1.max(low / 10) {
            let middle = (low * high).isqrt().max(low + 1);
            let both = prices(middle, &best.map(|at| &plans[at]));
            if both[0] <= both[1] { low = middle } else { high = middle }
        }
        Some(Crossover { size, at: high })
    };
    let divisible =
        ranges.iter().enumerate().filter(|(_, range)| range.is_divisible && range.min.max(1) < range.end());
    divisible.filter(|_| plans.len() > 1).find_map(along)
}
