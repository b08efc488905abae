//! Minimises a sum of tables over discrete variables, by eliminating one variable at a time.
//!
//! That is exact, and takes linear time on graphs that are long and narrow, as models are. Where a table
//! would grow too large, a variable keeps the value that it has.

use std::{cmp::Reverse, collections::BinaryHeap, rc::Rc};

use smallvec::SmallVec;

use super::tables::{Minimum, Summand, TableId, Tables};
use crate::Cost;

/// A few variables or tables.
type List = SmallVec<[usize; 4]>;

/// How far around a variable that had to keep its value the second pass looks.
const REACH: usize = 3;

/// How much work a search may do before variables keep their values.
#[derive(Clone, Copy)]
pub(super) struct Effort {
    /// The size of the largest table.
    pub entries: usize,
    /// A variable with more neighbours ties many layers together, and is fixed at once.
    pub neighbours: usize,
}

/// What a search does with a variable.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    Free,
    /// It keeps its value.
    Fixed,
    /// The tables that it is in do not count.
    Ignored,
}

/// A cost for each combination of some variables. The last variable runs fastest.
#[derive(Clone)]
struct Table {
    variables: List,
    costs: TableId,
}

/// A sum of tables.
pub(super) struct Problem {
    /// How many values each variable has.
    domains: Vec<usize>,
    tables: Vec<Table>,
    known: Tables,
}

impl Problem {
    pub fn new(domains: Vec<usize>) -> Self {
        Problem { domains, tables: Vec::new(), known: Tables::default() }
    }

    /// Adds a term, given its cost for each combination of `variables`, which must differ.
    /// Gives its table, unless that favours no choice.
    pub fn add<const N: usize>(
        &mut self,
        variables: [usize; N],
        mut cost: impl FnMut([usize; N]) -> Cost,
    ) -> Option<TableId> {
        let sizes = variables.map(|variable| self.domains[variable]);
        let entry = |mut number: usize| {
            let mut values = [0; N];
            for at in (0..N).rev() {
                (number, values[at]) = (number / sizes[at], number % sizes[at]);
            }
            cost(values)
        };
        let table = self.known.add((0..sizes.iter().product()).map(entry).collect());
        let table = Some(table).filter(|&table| !self.known.is_flat(table));
        table.inspect(|&table| self.add_again(&variables, table))
    }

    /// Adds a term with the table of an earlier one, whose variables had as many values.
    pub fn add_again(&mut self, variables: &[usize], costs: TableId) {
        let variables = variables.iter().copied().filter(|&variable| self.domains[variable] > 1).collect();
        self.tables.push(Table { variables, costs });
    }

    /// Improves `values` and tells whether they are now the best.
    /// Among equals, a variable takes its first value.
    pub fn minimise(&mut self, values: &mut [usize], effort: Effort) -> bool {
        self.minimise_part(values, effort, &|_| Part::Free)
    }

    /// As [`Problem::minimise`], for the variables that are free.
    pub fn minimise_part(
        &mut self,
        values: &mut [usize],
        effort: Effort,
        part: &dyn Fn(usize) -> Part,
    ) -> bool {
        let is_free: Vec<_> = (0..values.len()).map(|variable| part(variable) == Part::Free).collect();
        let counts = |table: &&Table| {
            table.variables.iter().any(|&v| is_free[v])
                && table.variables.iter().all(|&v| part(v) != Part::Ignored)
        };
        let (domains, tables) = (&self.domains[..], Vec::from_iter(self.tables.iter().filter(counts)));
        let mut pass = Pass::new(&tables, &is_free, effort);
        let is_crowded: Vec<_> = pass.neighbours.iter().map(|list| list.len() > effort.neighbours).collect();
        let is_fixed: Vec<_> =
            is_crowded.iter().zip(&is_free).map(|(&crowded, &free)| crowded || !free).collect();
        let stuck = pass.run(domains, &tables, &is_fixed, values, &mut self.known);
        if !stuck.is_empty() {
            // With all that lies further away fixed, these variables are likely to get their turn.
            let (mut pass, mut is_far) = (Pass::new(&tables, &is_free, effort), vec![true; values.len()]);
            let mut ring = stuck.clone();
            for _ in 0..=REACH {
                ring.retain(|&variable| !is_crowded[variable] && std::mem::take(&mut is_far[variable]));
                ring = ring.iter().flat_map(|&variable| &pass.neighbours[variable]).copied().collect();
            }
            pass.run(domains, &tables, &is_far, values, &mut self.known);
        }
        stuck.is_empty() && !is_crowded.contains(&true)
    }
}

struct Pass {
    effort: Effort,
    /// The tables that each variable is in, with some that are used up.
    tables_of: Vec<List>,
    /// Sorted, and only those that remain.
    neighbours: Vec<List>,
    /// Whether a variable is eliminated or fixed.
    gone: Vec<bool>,
    queue: BinaryHeap<Reverse<(usize, usize)>>,
}

/// An eliminated variable, and its best value for each combination of its neighbours.
struct Best {
    variable: usize,
    neighbours: List,
    values: Rc<[u32]>,
}

impl Pass {
    fn new(tables: &[&Table], is_free: &[bool], effort: Effort) -> Self {
        let count = is_free.len();
        let (mut tables_of, mut neighbours) = (vec![List::new(); count], vec![List::new(); count]);
        for (id, table) in tables.iter().enumerate() {
            let free = || table.variables.iter().copied().filter(|&variable| is_free[variable]);
            for variable in free() {
                tables_of[variable].push(id);
                neighbours[variable].extend(free().filter(|&other| other != variable));
            }
        }
        for list in &mut neighbours {
            list.sort_unstable();
            list.dedup();
        }
        Pass { effort, tables_of, neighbours, gone: vec![false; count], queue: BinaryHeap::new() }
    }

    /// Improves the variables that are not `fixed`, and gives those that had to keep their values too.
    fn run(
        &mut self,
        domains: &[usize],
        tables: &[&Table],
        fixed: &[bool],
        values: &mut [usize],
        known: &mut Tables,
    ) -> Vec<usize> {
        let (mut stuck, mut eliminated) = (Vec::new(), Vec::new());
        let mut tables: Vec<_> = tables.iter().map(|&table| Some(table.clone())).collect();
        self.gone.copy_from_slice(fixed);
        self.neighbours.iter_mut().for_each(|list| list.retain(|variable| !fixed[*variable]));
        (0..domains.len())
            .filter(|&v| domains[v] > 1 && !fixed[v])
            .for_each(|variable| self.enqueue(variable, domains));
        while let Some(Reverse((entries, variable))) = self.queue.pop() {
            if self.gone[variable] || entries != self.entries(variable, domains) {
                continue;
            }
            let changed = if entries <= self.effort.entries || self.neighbours[variable].is_empty() {
                let best = self.eliminate(variable, domains, &mut tables, values, known);
                let changed = best.neighbours.clone();
                eliminated.push(best);
                changed
            } else {
                let busiest = self.neighbours[variable].iter().max_by_key(|&&v| self.neighbours[v].len());
                let busiest = busiest.copied().unwrap_or(variable);
                stuck.push(busiest);
                self.remove(busiest)
            };
            changed.into_iter().for_each(|variable| self.enqueue(variable, domains));
        }
        for Best { variable, neighbours, values: best } in eliminated.iter().rev() {
            values[*variable] =
                best[neighbours.iter().fold(0, |at, &v| at * domains[v] + values[v])] as usize;
        }
        stuck
    }

    fn entries(&self, variable: usize, domains: &[usize]) -> usize {
        self.neighbours[variable].iter().map(|&v| domains[v]).fold(domains[variable], usize::saturating_mul)
    }

    fn enqueue(&mut self, variable: usize, domains: &[usize]) {
        self.queue.push(Reverse((self.entries(variable, domains), variable)));
    }

    /// Takes a variable out of the graph, and gives its neighbours.
    fn remove(&mut self, variable: usize) -> List {
        self.gone[variable] = true;
        let neighbours = std::mem::take(&mut self.neighbours[variable]);
        neighbours.iter().for_each(|&other| self.neighbours[other].retain(|v| *v != variable));
        neighbours
    }

    /// Replaces a variable's tables by one over its neighbours.
    fn eliminate(
        &mut self,
        variable: usize,
        domains: &[usize],
        tables: &mut Vec<Option<Table>>,
        values: &[usize],
        known: &mut Tables,
    ) -> Best {
        let neighbours = self.remove(variable);
        let scope: List = neighbours.iter().copied().chain([variable]).collect();
        let own =
            std::mem::take(&mut self.tables_of[variable]).into_iter().filter_map(|id| tables[id].take());
        let terms = own.map(|table| table.term(&scope, domains, values)).collect();
        let Minimum { costs, choices } =
            known.minimise(terms, &scope.iter().map(|&v| domains[v]).collect::<List>());
        for &other in &neighbours {
            self.tables_of[other].push(tables.len());
            let list = &mut self.neighbours[other];
            list.extend(neighbours.iter().copied().filter(|&v| v != other));
            list.sort_unstable();
            list.dedup();
        }
        tables.push(Some(Table { variables: neighbours.clone(), costs }));
        Best { variable, neighbours, values: choices }
    }
}

impl Table {
    /// This as a term of a sum over `scope`. Its variables outside that are fixed at their `values`.
    fn term(&self, scope: &[usize], domains: &[usize], values: &[usize]) -> Summand {
        let mut steps: SmallVec<[_; 4]> = scope.iter().map(|&v| (domains[v], 0)).collect();
        let (mut start, mut stride) = (0, 1);
        for &variable in self.variables.iter().rev() {
            match scope.iter().position(|&other| other == variable) {
                Some(at) => steps[at].1 = stride,
                None => start += values[variable] * stride,
            }
            stride *= domains[variable];
        }
        Summand { table: self.costs, start, steps }
    }
}
