//! Whether a node is computed inside the nests that read it, or stored.

use shardstep_sharding::Expr;

use super::{
    dot_dims::{DotDims, is_fused},
    draft::{Demand, Draft},
    storage::Nodes,
};
use crate::ir::{
    dag::NodeId,
    graph::scalar::MapOp,
    kernel::{Axis, LONG_ROW, MANY_ROWS, MOST_VECTORS},
    local::{LocalNode, LocalOp, volume},
    program::tiled::MOST_SKINNY_ROWS,
};
use crate::passes::target::Processor;

/// Nests stop growing here, which bounds compile time and a kernel's number of parameters.
const MOST_VALUES: usize = 200;
/// Work, in simple operations, that is cheaper to repeat than to store, however often.
const FREE_WORK: usize = 4;
/// Work that is cheaper to repeat than to store, up to `FEW_REPEATS` times.
const LIGHT_WORK: usize = 24;
const FEW_REPEATS: usize = 3;

/// The loop that a value comes from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// One with few vectors, which are cheap to keep for a while.
    Matmul,
    LargeMatmul,
    Reduction,
    /// A few long rows, each of which should be spread over the whole device.
    LongReduction,
}

/// What is known of a node from its inputs alone.
#[derive(Clone, Copy, Default)]
pub(super) struct Traits {
    /// Set for a reduction or matmul, and for elementwise work that is best done as its last step.
    pub origin: Option<Origin>,
    /// The operations that repeating this node repeats. `None` if it would repeat memory traffic too.
    work: Option<usize>,
    /// For elementwise work on just one tensor of its size, that tensor.
    stream: Option<NodeId>,
    /// Whether reading it costs little next to a tensor of its size: it is generated, or broadcast.
    slim: bool,
    /// Whether it is a cast of half floats to a wider type, whose input is cheaper to store.
    widens: bool,
    /// How many ops up to it [stand apart](stands_apart), not counting GEMVs and skinny GEMMs. A reduction
    /// moves past none, as that would keep its large input alive.
    pub segment: usize,
}

impl Traits {
    /// Whether it reads several tensors of its own size.
    pub fn joins_streams(self) -> bool {
        self.work.is_none()
    }
}

/// Whether an op is a matmul, attention, a collective, a foreign kernel, a call on the host or a loop. Work that moves past one keeps its
/// inputs alive for long.
pub(super) fn stands_apart(op: &LocalOp) -> bool {
    use LocalOp::{Attention, Contract, Exchange, Foreign, Grouped, Host, Loop, Outlined};
    matches!(
        op,
        Contract(_)
            | Grouped(..)
            | Attention(..)
            | Exchange(_)
            | Foreign(_)
            | Host(_)
            | Loop(_)
            | Outlined(_)
    )
}

pub(super) fn traits(nodes: &Nodes, readers: &[usize], processor: Processor) -> Vec<Traits> {
    let mut all: Vec<Traits> = Vec::with_capacity(nodes.len());
    for node @ LocalNode { op, inputs, shape, .. } in nodes.iter() {
        let full: Vec<NodeId> = inputs.iter().copied().filter(|&input| !all[input].slim).collect();
        let segment = all.last().map_or(0, |last| last.segment);
        let handed_on = |input: &NodeId| {
            let is_near = |origin: &Origin| *origin == Origin::Matmul || all[*input].segment == segment;
            let is_free = |origin: &Origin| *origin == Origin::Reduction || readers[*input] == 1;
            all[*input].origin.filter(|origin| is_near(origin) && is_free(origin))
        };
        let origin = full.iter().find_map(handed_on);
        let inherited = |input: &NodeId| all[*input].work.filter(|_| all[*input].origin.is_none());
        let work = inputs.iter().filter_map(inherited).fold(0, usize::saturating_add);
        let source = |origin| Traits { origin, segment, ..Traits::default() };
        let apart = Traits { segment: segment + 1, ..Traits::default() };
        all.push(match op {
            LocalOp::Const(_) | LocalOp::Index(_) => Traits { work: Some(0), slim: true, ..source(None) },
            LocalOp::View(_) if volume(shape) > volume(&nodes[inputs[0]].shape) => {
                Traits { work: Some(work), slim: true, ..source(None) }
            }
            LocalOp::View(_) => Traits { work: Some(work), slim: full.is_empty(), ..source(origin) },
            LocalOp::Map(op) => {
                let mut streams = full.iter().map(|&input| all[input].stream.unwrap_or(input));
                let first = streams.next();
                let (input, is_cast) = (&nodes[inputs[0]], *op == MapOp::Cast);
                // Repeating such a cast would have its wide input stored in its place.
                let narrows = is_cast
                    && node.dtype.bytes() < input.dtype.bytes()
                    && matches!(input.op, LocalOp::Map(_))
                    && readers[inputs[0]] == 1
                    && all[inputs[0]].joins_streams();
                let is_light = !narrows && streams.all(|other| Some(other) == first);
                let work = is_light.then(|| work.saturating_add(cost(*op)));
                let widens = is_cast && input.dtype.is_half() && node.dtype == input.dtype.widened();
                Traits { origin, work, stream: work.and(first), slim: full.is_empty(), widens, segment }
            }
            LocalOp::Reduce { dims, .. } => {
                let row = volume(dims.iter().map(|&d| &nodes[inputs[0]].shape[d]));
                let long = row > LONG_ROW && volume(shape) < MANY_ROWS;
                source(Some(if long { Origin::LongReduction } else { Origin::Reduction }))
            }
            LocalOp::Contract(labels) if is_fused(nodes, node, processor) => {
                let dot = DotDims::new(labels, &nodes[inputs[0]], &nodes[inputs[1]]);
                match dot.vectors() <= if dot.batch.is_empty() { MOST_SKINNY_ROWS } else { MOST_VECTORS } {
                    true => source(Some(Origin::Matmul)),
                    false => Traits { origin: Some(Origin::LargeMatmul), ..apart },
                }
            }
            op if stands_apart(op) => apart,
            _ => source(None),
        });
    }
    all
}

fn cost(op: MapOp) -> usize {
    if op.is_transcendental() { 8 } else { 1 }
}

/// Whether the nests that demand a node of `shape` should compute it themselves.
pub(super) fn inlines(traits: Traits, shape: &[Expr], demands: &[Demand], drafts: &[Draft]) -> bool {
    if demands.iter().any(|demand| drafts[demand.draft].size() > MOST_VALUES) {
        return false;
    }
    if traits.widens {
        return true;
    }
    if let Some(origin) = traits.origin {
        let is_near =
            |demand: &Demand| origin == Origin::Matmul || drafts[demand.draft].segment == traits.segment;
        return demands.iter().all(is_near) && joins_once(origin, shape, demands, drafts);
    }
    let loops = |demand: &Demand| {
        let draft = &drafts[demand.draft];
        match draft.outer.as_ref().filter(|_| !demand.within.is_empty()) {
            Some(outer) => draft.points(outer, true).saturating_mul(Axis::points(&demand.within)),
            None => Axis::points(&draft.axes),
        }
    };
    let evaluations = demands.iter().map(loops).fold(0, usize::saturating_add);
    let repeats = evaluations.div_ceil(volume(shape).max(1));
    repeats <= 1
        || traits.work.is_some_and(|work| work <= FREE_WORK || (work <= LIGHT_WORK && repeats <= FEW_REPEATS))
}

/// Whether the nests that demand a lookup of `shape` do just that lookup between them. Otherwise they might meet
/// padding and report a false fault, or miss a true one.
pub(super) fn looks_up_once(traits: Traits, shape: &[Expr], demands: &[Demand], drafts: &[Draft]) -> bool {
    let is_plain = |demand: &Demand| {
        let draft = &drafts[demand.draft];
        let moves_one = |axis: &Axis| demand.index.contains(&axis.var.into());
        !demand.nested
            && draft.segment == traits.segment
            && draft.size() <= MOST_VALUES
            && Axis::are_fixed(&draft.axes)
            && draft.axes.iter().all(moves_one)
    };
    let points = demands.iter().map(|demand| Axis::points(&drafts[demand.draft].axes));
    shape.iter().all(|extent| extent.known().is_some())
        && demands.iter().all(|demand| demand.draft == demands[0].draft && is_plain(demand))
        && points.fold(0, usize::saturating_add) == volume(shape)
}

/// Whether the nest that makes `demand` can compute each element of a node of `shape` once, and store it.
pub(super) fn stores_beside(traits: Traits, shape: &[Expr], demand: &Demand, drafts: &[Draft]) -> bool {
    let draft = &drafts[demand.draft];
    let mut spare: Vec<_> = draft.axes.iter().collect();
    let is_covered = |(at, extent): (&Expr, &Expr)| {
        let axis = spare.iter().position(|axis| Expr::from(axis.var) == *at && axis.extent == *extent);
        axis.map(|axis| spare.swap_remove(axis)).is_some()
            || (extent.known(), at.known()) == (Some(1), Some(0))
    };
    let is_whole = demand.index.iter().zip(shape).all(is_covered);
    let suits = match traits.origin {
        None => spare.is_empty(),
        Some(origin @ Origin::Reduction) => {
            spare.iter().all(|axis| axis.extent.range().0 > 0)
                && joins_once(origin, shape, std::slice::from_ref(demand), drafts)
        }
        Some(_) => false,
    };
    is_whole && suits && draft.segment == traits.segment && draft.dot.is_none() && draft.size() <= MOST_VALUES
}

/// Whether one nest can run the loop behind a node, no more than once for each element.
fn joins_once(origin: Origin, shape: &[Expr], demands: &[Demand], drafts: &[Draft]) -> bool {
    let Some(first) = demands.first() else { return true };
    let draft = &drafts[first.draft];
    let outer = draft.axes_in(&first.index);
    let at_one_level = demands.iter().all(|demand| {
        demand.draft == first.draft
            && draft.axes_in(&demand.index) == outer
            && !demand.within.iter().any(|axis| axis.moves(&demand.index))
            && (origin == Origin::Reduction || !demand.nested)
    });
    let (rows, row) = (draft.points(&outer, true), draft.points(&outer, false));
    let suits = match origin {
        Origin::Matmul | Origin::LargeMatmul => {
            !outer.contains(&false) && (draft.outer.is_none() || draft.dot.is_some())
        }
        Origin::LongReduction => !outer.contains(&false) && draft.dot.is_none(),
        Origin::Reduction => (row <= LONG_ROW || rows >= MANY_ROWS) && draft.dot.is_none(),
    };
    at_one_level
        && suits
        && draft.outer.as_ref().is_none_or(|fixed| *fixed == outer)
        && rows.saturating_mul(demands.len()) <= volume(shape)
}
