//! The steps that take a tensor from one layout to another.

#[cfg(test)]
mod tests;

use crate::{Expr, Layout, Mesh, Placement, Reduction};

/// What a step does. A dimension gains or loses its innermost cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
}

impl Move {
    /// The name of the collective, or `None` if no data travels.
    pub fn collective(self) -> Option<&'static str> {
        match self {
            Move::Slice(_) | Move::Unreduce(_) => None,
            Move::AllGather(_) => Some("all-gather"),
            Move::AllReduce(_) => Some("all-reduce"),
            Move::ReduceScatter(..) => Some("reduce-scatter"),
            Move::AllToAll { .. } => Some("all-to-all"),
        }
    }

    fn leaves(self) -> Placement {
        match self {
            Move::Slice(dim) | Move::ReduceScatter(_, dim) | Move::AllToAll { cut: dim, .. } => {
                Placement::Shard(dim)
            }
            Move::Unreduce(op) => Placement::Partial(op),
            Move::AllGather(_) | Move::AllReduce(_) => Placement::Replicate,
        }
    }
}

/// One step of a route.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// What it does.
    pub action: Move,
    /// The mesh axes that it changes, in rising order. Only an all-reduce has more than one.
    pub axes: Vec<usize>,
    /// The layout before it.
    pub from: Layout,
    /// The layout after it.
    pub to: Layout,
}

impl Step {
    /// How many elements the rank with the largest shard passes in, with its pieces padded to one size.
    pub fn elements(&self, shape: &[Expr], mesh: &Mesh) -> Expr {
        let mut shape = self.from.largest_shape(shape, mesh);
        if let Move::ReduceScatter(_, dim) | Move::AllToAll { cut: dim, .. } = self.action {
            let ranks = mesh.group_size(&self.axes);
            shape[dim] = shape[dim].div_ceil(ranks) * ranks;
        }
        shape.iter().product()
    }
}

/// The steps from one layout to another, for any shape. Axes of size 1 need none, and the steps' layouts
/// leave them out. Steps that shrink the shard come as early as they can, and gathers as late.
pub fn route(from: &Layout, to: &Layout, mesh: &Mesh) -> Vec<Step> {
    let [mut now, goal] = [from, to].map(|layout| layout.only(|axis| mesh.sizes()[axis] > 1));
    let mut steps = Vec::new();
    while let Some((action, axes)) = next_move(&now, &goal) {
        let to = axes.iter().fold(now.clone(), |layout, &axis| layout.with(axis, action.leaves()));
        steps.push(Step { action, axes, from: now, to: to.clone() });
        now = to;
    }
    steps
}

fn next_move(now: &Layout, goal: &Layout) -> Option<(Move, Vec<usize>)> {
    let alone = |(action, axis)| (action, vec![axis]);
    (cut(now, goal).map(alone))
        .or_else(|| all_reduce(now, goal))
        .or_else(|| all_gather(now, goal).map(alone))
        .or_else(|| unreduce(now, goal).map(alone))
}

/// The cheapest move that makes a cut which `goal` has, and whose outer cuts are already in place.
fn cut(now: &Layout, goal: &Layout) -> Option<(Move, usize)> {
    let moves = shards(goal).filter_map(|(dim, axis)| {
        let is_next = now.axes(dim).eq(goal.axes(dim).take_while(|&outer| outer != axis));
        let (order, action) = match now.placement(axis) {
            Placement::Replicate => (0, Move::Slice(dim)),
            Placement::Partial(op) => (1, Move::ReduceScatter(op, dim)),
            Placement::Shard(join) if now.axes(join).last() == Some(axis) => {
                (2, Move::AllToAll { join, cut: dim })
            }
            Placement::Shard(_) => return None,
        };
        is_next.then_some((order, action, axis))
    });
    moves.min_by_key(|found| found.0).map(|(_, action, axis)| (action, axis))
}

/// Completes at once all reductions that `goal` neither keeps pending nor scatters.
fn all_reduce(now: &Layout, goal: &Layout) -> Option<(Move, Vec<usize>)> {
    let op = now.pending()?;
    let is_due = |&&(placement, axis): &&(Placement, usize)| {
        let wanted = goal.placement(axis);
        placement == Placement::Partial(op) && wanted != placement && !matches!(wanted, Placement::Shard(_))
    };
    let axes: Vec<_> = now.placements().iter().filter(is_due).map(|entry| entry.1).collect();
    (!axes.is_empty()).then_some((Move::AllReduce(op), axes))
}

/// Undoes an innermost cut that is in the way, by preference one whose axis `goal` has no use for.
fn all_gather(now: &Layout, goal: &Layout) -> Option<(Move, usize)> {
    let in_the_way = |&(dim, axis): &(usize, usize)| {
        let on_course = now.axes(dim).eq(goal.axes(dim).take(now.axes(dim).count()));
        !on_course && now.axes(dim).last() == Some(axis)
    };
    let cuts_again = |&(_, axis): &(usize, usize)| matches!(goal.placement(axis), Placement::Shard(_));
    shards(now).filter(in_the_way).min_by_key(cuts_again).map(|(dim, axis)| (Move::AllGather(dim), axis))
}

fn unreduce(now: &Layout, goal: &Layout) -> Option<(Move, usize)> {
    goal.placements().iter().find_map(|&(placement, axis)| match (now.placement(axis), placement) {
        (Placement::Replicate, Placement::Partial(op)) => Some((Move::Unreduce(op), axis)),
        _ => None,
    })
}

/// Each cut, as its dimension and its axis.
fn shards(layout: &Layout) -> impl Iterator<Item = (usize, usize)> {
    layout.placements().iter().filter_map(|&(placement, axis)| match placement {
        Placement::Shard(dim) => Some((dim, axis)),
        _ => None,
    })
}
