//! The price of each strategy for a value, and of each move, at given sizes. Layers repeat, so all is remembered.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::{Choice, Life, Origin, Value, outline::Outline};
use crate::{
    Cargo, Cost, Costs, Expr, Layout, Number, Placement, ReshardStep, Route, Rule, route,
    rule::{Strategy, splitters},
};

/// Short-lived tensors share their memory, so each is charged for this fraction of its bytes.
const SHORT_LIVES: u128 = 16;

/// Stands for a layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct LayoutId(u32);

/// What a result needs: any layout without a pending reduction.
pub(super) const SETTLED: LayoutId = LayoutId(u32::MAX);
/// What a result needs if it may stay as it is.
pub(super) const ANY: LayoutId = LayoutId(u32::MAX - 1);

/// One strategy for a value, with the layouts that follow from it and its cost.
#[derive(Debug)]
pub(super) struct Candidate {
    /// A position among the value's rules.
    pub rule: usize,
    pub strategy: Strategy,
    /// The layout of each operand.
    pub needs: Vec<LayoutId>,
    pub made: LayoutId,
    /// The layout of each of several results.
    pub results: Vec<LayoutId>,
    pub cost: Cost,
}

impl Outline<'_> {
    /// The layout of value `id`, if its decider takes `candidate`.
    pub fn made(&self, id: usize, candidate: &Candidate) -> LayoutId {
        match self.values[self.model(id)].origin {
            Origin::Projection { result, .. } if !candidate.results.is_empty() => candidate.results[result],
            _ => candidate.made,
        }
    }
}

pub(super) struct Prices<'a> {
    pub outline: &'a Outline<'a>,
    pub costs: &'a Costs,
    sizes: &'a [usize],
    /// Only for values that are the first of their kind.
    shapes: Vec<Vec<i128>>,
    layouts: Vec<Layout>,
    ids: FxHashMap<Layout, LayoutId>,
    moves: FxHashMap<(usize, LayoutId, LayoutId), Cost>,
    candidates: FxHashMap<(usize, usize, Strategy), Rc<Candidate>>,
    /// Those of values without a rule: by what they need, of how many operands, and what they make.
    given: FxHashMap<(LayoutId, usize, LayoutId), Rc<Candidate>>,
}

impl<'a> Prices<'a> {
    pub fn new(outline: &'a Outline<'a>, costs: &'a Costs, sizes: &'a [usize]) -> Self {
        let shape = |(id, value): (usize, &Value)| {
            let extents = value.shape.iter().filter(|_| outline.alike[id] == id);
            extents.map(|extent| extent.on_first_rank(sizes).clamp(0, 1 << 48)).collect()
        };
        let (layouts, ids, moves, candidates, given) = Default::default();
        let shapes = outline.values.iter().enumerate().map(shape).collect();
        Prices { outline, costs, sizes, shapes, layouts, ids, moves, candidates, given }
    }

    pub fn id(&mut self, layout: Layout) -> LayoutId {
        *self.ids.entry(layout).or_insert_with_key(|layout| {
            self.layouts.push(layout.clone());
            LayoutId(self.layouts.len() as u32 - 1)
        })
    }

    pub fn layout(&self, id: LayoutId) -> &Layout {
        &self.layouts[id.0 as usize]
    }

    pub fn cargo(&self, value: usize) -> Cargo<'_> {
        let (shape, element_bytes) =
            (&self.shapes[self.outline.alike[value]], self.outline.values[value].element_bytes);
        Cargo { shape, element_bytes, mesh: self.outline.mesh, costs: self.costs }
    }

    /// How often a value is made.
    pub fn trips(&self, value: usize) -> Cost {
        trips(&self.outline.values[value].loops, self.sizes)
    }

    fn bytes(&self, value: usize, layout: &Layout) -> u128 {
        let Cargo { shape, element_bytes, mesh, .. } = self.cargo(value);
        layout.largest_shape(shape, mesh).into_iter().product::<i128>() as u128 * element_bytes as u128
    }

    fn rent(&self, value: usize, layout: &Layout, life: Life) -> Cost {
        match life {
            _ if self.costs.held_byte == 0 => 0,
            Life::None => 0,
            Life::Short => self.bytes(value, layout) * self.costs.held_byte / SHORT_LIVES,
            Life::Long => self.bytes(value, layout) * self.costs.held_byte,
        }
    }

    /// The charge on all the memory that `choices` hold.
    pub fn rents(&self, choices: &[Choice]) -> Cost {
        let values = self.outline.values.iter().zip(choices).enumerate();
        let rents = values.map(|(id, (value, choice))| {
            let moved = value
                .operands
                .iter()
                .zip(&choice.operands)
                .filter(|(_, candidate)| candidate.steps.iter().any(ReshardStep::travels));
            let moved: Cost =
                moved.map(|(&operand, candidate)| self.rent(operand, candidate.to(), Life::Short)).sum();
            moved + self.rent(id, &choice.layout, value.life)
        });
        rents.sum()
    }

    /// The candidate of a value that has no rule. Of the mesh, only the `known` axes count.
    pub fn given_candidate(&mut self, id: usize, known: &[usize]) -> Rc<Candidate> {
        let value = &self.outline.values[id];
        let mut id_of = |layout: &Layout| self.id(layout.only(|axis| known.contains(&axis)));
        let (need, made) = match &value.origin {
            Origin::Fixed { operand, result } => (id_of(operand), id_of(result)),
            Origin::Result { may_be_partial: false } => (SETTLED, ANY),
            _ => (ANY, ANY),
        };
        let new = || {
            let needs = vec![need; value.operands.len()];
            Rc::new(Candidate { rule: 0, strategy: Vec::new(), needs, made, results: Vec::new(), cost: 0 })
        };
        self.given.entry((need, value.operands.len(), made)).or_insert_with(new).clone()
    }

    /// The candidate for `strategy` of the value's rule number `number`.
    pub fn candidate(&mut self, id: usize, number: usize, rule: &Rule, strategy: Strategy) -> Rc<Candidate> {
        let key = (self.outline.twin[id], number, strategy);
        if let Some(candidate) = self.candidates.get(&key) {
            return candidate.clone();
        }
        let (value, strategy) = (&self.outline.values[id], key.2.clone());
        let needs = (0..value.operands.len()).map(|at| self.id(rule.operand_layout(at, &strategy))).collect();
        let made = self.id(rule.result_layout(&strategy));
        let results = rule.result_layouts(&strategy).map(|layout| self.id(layout)).collect();
        let cost = self.op(id, rule, &strategy);
        let mut candidate = Candidate { rule: number, strategy, needs, made, results, cost };
        candidate.cost +=
            self.outline.results(id).map(|result| self.steering(result, &candidate)).sum::<Cost>();
        let candidate = Rc::new(candidate);
        self.candidates.insert(key, candidate.clone());
        candidate
    }

    /// The rent of a value that `candidate` makes, and the little that breaks ties.
    fn steering(&self, id: usize, candidate: &Candidate) -> Cost {
        let (life, made) = (self.outline.values[id].life, self.layout(self.outline.made(id, candidate)));
        // Other things being equal, complete a reduction early: rounding then matches one rank's best.
        let pending = Cost::from(made.partial().is_some());
        // And split an argument, rather than slice it.
        let unsplit =
            if life == Life::Long { self.outline.mesh.sizes().len() - candidate.strategy.len() } else { 0 };
        self.rent(id, made, life) + pending + unsplit as Cost
    }

    /// The cost of an op on the rank with the largest share of each factor.
    pub fn op(&self, id: usize, rule: &Rule, strategy: &Strategy) -> Cost {
        let (operands, mesh) = (&self.outline.values[id].operands, self.outline.mesh);
        let of_result = |result: usize| match self.outline.values[result].origin {
            Origin::Projection { result: at, .. } => (&rule.results[at], result),
            _ => (&rule.result, result),
        };
        let share = |work: u128, factor: usize| {
            let tensors = rule.operands.iter().zip(operands.iter().copied());
            let sizes =
                tensors.chain(self.outline.results(id).map(of_result)).filter_map(|(dims, tensor)| {
                    Some(self.cargo(tensor).shape[dims.iter().position(|&other| other == Some(factor))?])
                });
            let size = sizes.last().unwrap_or(1).max(1) as u128;
            let ranks = splitters(strategy, factor).map(|axis| mesh.sizes()[axis] as u128);
            work * ranks.fold(size, u128::div_ceil) / size
        };
        let work = (0..rule.factors.len()).fold(rule.work.on_first_rank(self.sizes).max(0) as u128, share);
        let streamed = operands.iter().enumerate().filter(|_| rule.streams);
        let streamed: u128 =
            streamed.map(|(at, &v)| self.streamed(v, &rule.operand_layout(at, strategy))).sum();
        let exchange = rule.transfer(strategy, mesh).map_or(0, |transfer| {
            let transfer = transfer.evaluate(&|expr| expr.on_first_rank(self.sizes));
            self.costs.exchange(&transfer.axes, self.cargo(id).transfer_bytes(&transfer))
        });
        let swaps = rule.sorted.map_or(0, |factor| {
            let axes = Vec::from_iter(splitters(strategy, factor));
            let swap = |_| self.costs.exchange(&axes, self.bytes(id, &rule.result_layout(strategy)));
            crate::network::stages(mesh.group_size(&axes)).map(swap).sum()
        });
        let arithmetic = work * self.costs.arithmetic(rule.uses_tensor_cores);
        (arithmetic + streamed * self.costs.streamed_byte + exchange + swaps) * self.trips(id)
    }

    /// The bytes that an op reads of `value` in `layout`. Slicing an argument that the user left replicated
    /// gains nothing here, so that replicas which can work alone do not exchange data just to read less.
    fn streamed(&self, value: usize, layout: &Layout) -> u128 {
        let given = self.outline.values[value].argument();
        self.bytes(
            value,
            &layout.only(|axis| given.is_none_or(|given| given.placement(axis) != Placement::Replicate)),
        )
    }

    /// What it costs to get a value that lies in one layout in another.
    pub fn fetch(&mut self, value: usize, from: LayoutId, to: LayoutId) -> Cost {
        if from == to {
            return 0;
        }
        let key = (self.outline.alike[value], from, to);
        if let Some(&cost) = self.moves.get(&key) {
            return cost;
        }
        let cost = self.find(value, from, to).0;
        self.moves.insert(key, cost);
        cost
    }

    /// The cost of getting a value in the layout `need`, and the layout that it comes from.
    pub fn take(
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

    /// The route behind [`Prices::fetch`].
    pub fn route(&self, value: usize, from: LayoutId, to: LayoutId) -> Route {
        self.find(value, from, to).1
    }

    fn find(&self, value: usize, from: LayoutId, to: LayoutId) -> (Cost, Route) {
        let (from, cargo) = (self.layout(from), self.cargo(value));
        let goals = match to {
            ANY => return (0, Route::default()),
            SETTLED => settlements(from, cargo),
            _ => {
                let route = route(from, self.layout(to), cargo);
                let life = if route.travels() { Life::Short } else { Life::None };
                return (route.cost * self.trips(value) + self.rent(value, self.layout(to), life), route);
            }
        };
        let offers = goals.iter().map(|goal| {
            let route = route(from, goal, cargo);
            (route.cost * self.trips(value) + self.reading(goal) + self.rent(value, goal, Life::Long), route)
        });
        offers.min_by_key(|offer| offer.0).unwrap_or_default()
    }

    /// The charge on a result that is split, as reading it takes a collective. It is too little to pay for
    /// a gather within the step.
    pub fn reading(&self, layout: &Layout) -> Cost {
        layout
            .placements()
            .iter()
            .map(|entry| self.costs.links[entry.1].reading(self.outline.mesh.sizes()[entry.1]))
            .sum()
    }
}

/// How often the body of nested loops with these `lengths` counts as running: at least once, and at most 2^32 times.
pub fn trips(lengths: &[Expr], sizes: &[usize]) -> Cost {
    let lengths = lengths.iter().map(|length| length.on_first_rank(sizes).max(1) as Cost);
    lengths.fold(1, Cost::saturating_mul).min(1 << 32)
}

/// The layouts in which the reductions of `layout` can end: each is completed everywhere, or scattered along
/// the first dimension that it pads least.
fn settlements(layout: &Layout, Cargo { shape, mesh, .. }: Cargo) -> Vec<Layout> {
    let pending = layout.placements().iter().filter(|entry| matches!(entry.0, Placement::Partial(_)));
    pending.fold(vec![layout.clone()], |all, &(_, axis)| {
        let ends = |layout: Layout| {
            let shard = layout.largest_shape(shape, mesh);
            let left = |&dim: &usize| {
                shard.iter().product::<i128>() / shard[dim].max(1) * shard[dim].chunk(mesh.sizes()[axis])
            };
            let ends = [Placement::Replicate]
                .into_iter()
                .chain((0..shard.len()).min_by_key(left).map(Placement::Shard));
            ends.map(move |end| layout.clone().with(axis, end))
        };
        all.into_iter().flat_map(ends).collect()
    })
}
