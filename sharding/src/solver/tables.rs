//! Tables of costs, each distinct one kept once, and the sums of them that have been minimised.
//!
//! A block that repeats, such as a layer, has equal tables each time. Since only the differences within a table count,
//! so do its sums. Each step of a search is therefore worked out for the first few blocks, and looked up for the others.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::Cost;

/// Stands for a list of costs, whose least is 0.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct TableId(u32);

/// A table as a term of a sum over some variables.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Summand {
    pub table: TableId,
    /// Its entry for the first value of each.
    pub start: usize,
    /// For each, its number of values, and the stride of those in the table.
    pub steps: SmallVec<[(usize, usize); 4]>,
}

/// For each combination of a sum's other variables, its least value over the last one, and where that is.
#[derive(Clone)]
pub(super) struct Minimum {
    pub costs: TableId,
    pub choices: Rc<[u32]>,
}

#[derive(Default)]
pub(super) struct Tables {
    all: Vec<Rc<[Cost]>>,
    ids: FxHashMap<Rc<[Cost]>, TableId>,
    minima: FxHashMap<Vec<Summand>, Minimum>,
}

impl Tables {
    pub fn add(&mut self, mut costs: Vec<Cost>) -> TableId {
        let least = costs.iter().copied().min().unwrap_or(0);
        costs.iter_mut().for_each(|cost| *cost -= least);
        *self.ids.entry(costs.into()).or_insert_with_key(|costs| {
            self.all.push(costs.clone());
            TableId(self.all.len() as u32 - 1)
        })
    }

    /// Whether a table favours no choice.
    pub fn is_flat(&self, id: TableId) -> bool {
        self.all[id.0 as usize].iter().all(|&cost| cost == 0)
    }

    /// Minimises the sum of `terms`, whose variables have these numbers of values.
    pub fn minimise(&mut self, terms: Vec<Summand>, domains: &[usize]) -> Minimum {
        if let Some(known) = self.minima.get(&terms) {
            return known.clone();
        }
        let mut sums = vec![0; domains.iter().product()];
        for Summand { table, start, steps } in &terms {
            add_strided(&mut sums, &self.all[table.0 as usize][*start..], steps);
        }
        let least = |row: &[Cost]| row.iter().copied().zip(0..).min().unwrap_or_default();
        let (costs, choices): (Vec<_>, Vec<u32>) = sums.chunks(domains[domains.len() - 1]).map(least).unzip();
        let minimum = Minimum { costs: self.add(costs), choices: choices.into() };
        // Without a term, the key would not tell the domains.
        self.minima.extend((!terms.is_empty()).then(|| (terms, minimum.clone())));
        minimum
    }
}

/// Each of `steps` is the size of a dimension of `sums`, and its stride in `costs`.
fn add_strided(sums: &mut [Cost], costs: &[Cost], steps: &[(usize, usize)]) {
    match *steps {
        [] => {}
        [(_, stride)] => sums.iter_mut().enumerate().for_each(|(at, sum)| *sum += costs[at * stride]),
        [(_, outer), (size, stride)] => {
            for (row, sums) in sums.chunks_mut(size).enumerate() {
                sums.iter_mut().enumerate().for_each(|(at, sum)| *sum += costs[row * outer + at * stride]);
            }
        }
        [(size, stride), ref inner @ ..] => {
            for (at, part) in sums.chunks_mut(sums.len() / size).enumerate() {
                add_strided(part, &costs[at * stride..], inner);
            }
        }
    }
}
