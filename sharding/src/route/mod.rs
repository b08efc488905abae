//! The steps that take a tensor from one layout to another.

#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::{Cargo, Cost, Layout, Mesh, Number, Placement, Reduction, Transfer};

/// Positions of mesh axes. Routes are priced by the thousand, so these are not on the heap.
pub type Axes = SmallVec<[usize; 3]>;

/// What a step does. Except in an exchange, a dimension gains or loses its innermost cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Move {
    /// Each rank keeps its own chunk of this dimension.
    Slice(usize),
    /// Makes a replicated tensor a pending reduction, in which it counts once.
    Unreduce(Reduction),
    /// Joins the chunks of this dimension.
    AllGather(usize),
    /// Completes a reduction on every rank.
    AllReduce(Reduction),
    /// Completes a reduction, of which each rank gets its chunk of this dimension.
    ReduceScatter(Reduction, usize),
    /// Joins the chunks of one dimension while cutting another.
    AllToAll {
        /// The dimension that is joined.
        join: usize,
        /// The dimension that is cut.
        cut: usize,
    },
    /// A [`Transfer`] between any two layouts that have the same reductions pending.
    Exchange,
}

impl Move {
    fn leaves(self) -> Placement {
        match self {
            Move::Slice(dim) | Move::ReduceScatter(_, dim) | Move::AllToAll { cut: dim, .. } => {
                Placement::Shard(dim)
            }
            Move::Unreduce(op) => Placement::Partial(op),
            Move::AllGather(_) | Move::AllReduce(_) | Move::Exchange => Placement::Replicate,
        }
    }
}

/// One step of a route.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReshardStep {
    /// What it does.
    pub action: Move,
    /// The mesh axes that it works along, in rising order. Only an all-reduce or an exchange has several.
    pub axes: Axes,
    /// The layout before it.
    pub from: Layout,
    /// The layout after it.
    pub to: Layout,
}

impl ReshardStep {
    /// The name of the collective, or `None` if no data travels.
    pub fn collective(&self) -> Option<&'static str> {
        match self.action {
            Move::Slice(_) | Move::Unreduce(_) => None,
            Move::AllGather(_) => Some("all-gather"),
            Move::AllReduce(_) => Some("all-reduce"),
            Move::ReduceScatter(..) => Some("reduce-scatter"),
            Move::AllToAll { .. } => Some("all-to-all"),
            Move::Exchange => Some("exchange").filter(|_| !self.axes.is_empty()),
        }
    }

    /// Whether it is a collective.
    pub fn travels(&self) -> bool {
        self.collective().is_some()
    }

    /// How many elements the rank with the largest shard passes to a named collective, with its pieces
    /// padded to one size.
    pub fn elements<N: Number>(&self, shape: &[N], mesh: &Mesh) -> N {
        let extent = |(dim, extent): (usize, &N)| {
            let shard =
                self.from.axes(dim).fold(extent.clone(), |extent, axis| extent.chunk(mesh.sizes()[axis]));
            match self.action {
                Move::ReduceScatter(_, cut) | Move::AllToAll { cut, .. } if cut == dim => {
                    let ranks = mesh.group_size(&self.axes);
                    shard.chunk(ranks) * (ranks as i64).into()
                }
                _ => shard,
            }
        };
        shape.iter().enumerate().map(extent).fold(1.into(), |product: N, extent| product * extent)
    }
}

/// The steps from one layout to another, and their cost.
#[derive(Clone, Debug, Default)]
pub struct Route {
    /// In order.
    pub steps: Vec<ReshardStep>,
    /// At the sizes for which it was chosen.
    pub cost: Cost,
}

impl Route {
    /// Whether any step is a collective.
    pub fn travels(&self) -> bool {
        self.steps.iter().any(ReshardStep::travels)
    }
}

/// The cheaper of two routes, both of which are right at any sizes: named collectives an axis at a time, or
/// the reductions followed by one exchange. Axes of size 1 need no steps, and the steps' layouts leave them out.
pub fn route(from: &Layout, to: &Layout, cargo: Cargo) -> Route {
    let [from, goal] = [from, to].map(|layout| layout.only(|axis| cargo.mesh.sizes()[axis] > 1));
    let priced = |steps: Vec<ReshardStep>| Route { cost: cargo.cost(&steps), steps };
    if from.is_confined() || goal.is_confined() {
        return priced(by_exchange(from, &goal, cargo));
    }
    let named = priced(Walk::from(from.clone()).follow(&goal, |now, goal| next_move(now, goal, cargo)).steps);
    // One collective at the end moves nothing in vain, apart from the padding of uneven shards.
    let mut moves = named.steps.iter().filter(|step| !matches!(step.action, Move::Unreduce(_))).rev().skip(1);
    let joins = |step: &ReshardStep| matches!(step.action, Move::AllGather(_) | Move::AllToAll { .. });
    let is_wasteful =
        moves.any(ReshardStep::travels) && (named.steps.iter().any(joins) || !is_greedy(&named.steps));
    let is_padded = |step: &ReshardStep| {
        let ranks =
            |dim: usize| goal.axes(dim).map(|axis| cargo.mesh.sizes()[axis] as i128).product::<i128>();
        let uneven = || cargo.shape.iter().enumerate().any(|(dim, extent)| extent % ranks(dim) != 0);
        matches!(step.action, Move::AllToAll { .. }) && uneven()
    };
    if !is_wasteful && !named.steps.iter().any(is_padded) {
        return named;
    }
    let direct = priced(by_exchange(from, &goal, cargo));
    if direct.cost < named.cost || direct.cost == named.cost && is_wasteful { direct } else { named }
}

/// Whether all slices precede the collectives, so that those carry as little as they can.
fn is_greedy(steps: &[ReshardStep]) -> bool {
    steps.iter().skip_while(|step| !step.travels()).all(|step| !matches!(step.action, Move::Slice(_)))
}

/// Shrinks the shard, completes the reductions, and then sends each rank what it still lacks.
fn by_exchange(from: Layout, goal: &Layout, cargo: Cargo) -> Vec<ReshardStep> {
    let reduce = |now: &Layout, goal: &Layout| {
        let stays = |&(placement, axis): &(Placement, usize)| goal.placement(axis) == placement;
        now.placements().iter().find(|entry| matches!(entry.0, Placement::Partial(_)) && !stays(entry))?;
        let cuts = goal.shards().filter_map(|(dim, axis)| match now.placement(axis) {
            Placement::Replicate => Some((0, Move::Slice(dim), axis)),
            Placement::Partial(op) => Some((1, Move::ReduceScatter(op, dim), axis)),
            _ => None,
        });
        let cut = cuts.min_by_key(|cut| cut.0).map(|(_, action, axis)| (action, smallvec![axis]));
        cut.or_else(|| all_reduce(now, goal))
    };
    let mut walk = Walk::from(from).follow(goal, reduce);
    let is_new = |axis: usize| {
        matches!(goal.placement(axis), Placement::Partial(_))
            && walk.now.placement(axis) != goal.placement(axis)
    };
    let to = goal.only(|axis| !is_new(axis));
    if to != walk.now {
        let axes = Transfer::between(&walk.now, &to, cargo.shape).axes.into();
        walk.push(Move::Exchange, axes, to);
    }
    walk.follow(goal, |now, goal| unreduce(now, goal).map(|(action, axis)| (action, smallvec![axis]))).steps
}

/// The steps so far, and the layout after them.
struct Walk {
    steps: Vec<ReshardStep>,
    now: Layout,
}

impl Walk {
    fn from(now: Layout) -> Self {
        Walk { steps: Vec::new(), now }
    }

    fn push(&mut self, action: Move, axes: Axes, to: Layout) {
        self.steps.push(ReshardStep { action, axes, from: std::mem::replace(&mut self.now, to.clone()), to });
    }

    fn follow(mut self, goal: &Layout, next: impl Fn(&Layout, &Layout) -> Option<(Move, Axes)>) -> Self {
        while let Some((action, axes)) = next(&self.now, goal) {
            let to = axes.iter().fold(self.now.clone(), |layout, &axis| layout.with(axis, action.leaves()));
            self.push(action, axes, to);
        }
        self
    }
}

/// Steps that shrink the shard come as early as they can, and gathers as late.
fn next_move(now: &Layout, goal: &Layout, cargo: Cargo) -> Option<(Move, Axes)> {
    let alone = |(action, axis)| (action, smallvec![axis]);
    (cut(now, goal).map(alone))
        .or_else(|| all_reduce(now, goal))
        .or_else(|| all_gather(now, goal, cargo).map(alone))
        .or_else(|| unreduce(now, goal).map(alone))
}

/// The cheapest move that makes a cut which `goal` has, and whose outer cuts are already in place.
fn cut(now: &Layout, goal: &Layout) -> Option<(Move, usize)> {
    let moves = goal.shards().filter_map(|(dim, axis)| {
        let is_next = now.axes(dim).eq(goal.axes(dim).take_while(|&outer| outer != axis));
        let (order, action) = match now.placement(axis) {
            Placement::Replicate => (0, Move::Slice(dim)),
            Placement::Partial(op) => (1, Move::ReduceScatter(op, dim)),
            Placement::Shard(join) if now.axes(join).last() == Some(axis) => {
                (2, Move::AllToAll { join, cut: dim })
            }
            Placement::Shard(_) | Placement::Only(_) => return None,
        };
        is_next.then_some((order, action, axis))
    });
    moves.min_by_key(|found| found.0).map(|(_, action, axis)| (action, axis))
}

/// Completes at once all reductions that `goal` neither keeps pending nor scatters.
fn all_reduce(now: &Layout, goal: &Layout) -> Option<(Move, Axes)> {
    let op = now.partial()?;
    let is_due = |&&(placement, axis): &&(Placement, usize)| {
        let wanted = goal.placement(axis);
        placement == Placement::Partial(op) && wanted != placement && !matches!(wanted, Placement::Shard(_))
    };
    let axes: Axes = now.placements().iter().filter(is_due).map(|entry| entry.1).collect();
    (!axes.is_empty()).then_some((Move::AllReduce(op), axes))
}

/// Undoes an innermost cut that is in the way, by preference one whose axis `goal` has no use for.
/// Of those, the one that grows the shard least for its cost goes first: that of a slow axis, or of empty chunks.
fn all_gather(now: &Layout, goal: &Layout, cargo: Cargo) -> Option<(Move, usize)> {
    let in_the_way = |&(dim, axis): &(usize, usize)| {
        let on_course = now.axes(dim).eq(goal.axes(dim).take(now.axes(dim).count()));
        !on_course && now.axes(dim).last() == Some(axis)
    };
    let cuts_again = |&(_, axis): &(usize, usize)| matches!(goal.placement(axis), Placement::Shard(_));
    let growth_and_cost = |(dim, axis): (usize, usize)| {
        let sizes = cargo.mesh.sizes();
        let joined =
            now.axes(dim).filter(|&a| a != axis).fold(cargo.shape[dim], |len, a| len.chunk(sizes[a]));
        let chunk = joined.chunk(sizes[axis]);
        (
            (joined - chunk) as f64,
            chunk as f64 * (sizes[axis] - 1) as f64 * cargo.costs.links[axis].byte as f64,
        )
    };
    let earlier = |a: &(usize, usize), b: &(usize, usize)| {
        let ((growth_a, cost_a), (growth_b, cost_b)) = (growth_and_cost(*a), growth_and_cost(*b));
        cuts_again(a).cmp(&cuts_again(b)).then((growth_a * cost_b).total_cmp(&(growth_b * cost_a)))
    };
    now.shards().filter(in_the_way).min_by(earlier).map(|(dim, axis)| (Move::AllGather(dim), axis))
}

fn unreduce(now: &Layout, goal: &Layout) -> Option<(Move, usize)> {
    goal.placements().iter().find_map(|&(placement, axis)| match (now.placement(axis), placement) {
        (Placement::Replicate, Placement::Partial(op)) => Some((Move::Unreduce(op), axis)),
        _ => None,
    })
}
