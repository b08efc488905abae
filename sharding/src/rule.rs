//! Factor rules: what an op declares about itself, and the ways of running it on a mesh that follow.

use serde::{Deserialize, Serialize};

use crate::{Cut, Excerpt, Expr, Layout, Mesh, Placement, Reduction, Side, Span, Transfer};

/// What splitting a factor over a mesh axis means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Factor {
    /// Its positions are independent.
    Free,
    /// The result lacks it, so a split leaves this reduction pending.
    Reduced(Reduction),
}

/// Operands in which an op is jointly linear: if they all have a reduction pending and the others are
/// replicated, the result has it pending.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Linear {
    /// Their positions.
    pub operands: Vec<usize>,
    /// The reductions for which this holds.
    pub over: &'static [Reduction],
}

/// A user's demand on one mesh axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pin {
    /// The axis.
    pub axis: usize,
    /// The factor that it must split, or `None` if it must replicate.
    pub factor: Option<usize>,
}

/// A dimension in which an op's only operand and its result can be compared, element by element.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shared {
    /// The factor whose split cuts it on both sides.
    pub factor: usize,
    /// How the operand lies along it, and how the result does.
    pub spans: [Span; 2],
}

/// Which dimensions of an op's operands and result go together, as in an einsum.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rule {
    /// The factors, which the dimensions name by position.
    pub factors: Vec<Factor>,
    /// The factor of each dimension of each operand; `None` for a dimension that must stay whole.
    pub operands: Vec<Vec<Option<usize>>>,
    /// Likewise for the result.
    pub result: Vec<Option<usize>>,
    /// Likewise for each result of an op that has several, whose `result` is then empty. One that has a reduced
    /// factor is split along it, and the others have the reduction pending.
    pub results: Vec<Vec<Option<usize>>>,
    /// The ways in which the op is linear.
    pub linear: Vec<Linear>,
    /// An operand from which the reductions start, and which must therefore count only once.
    pub accumulator: Option<usize>,
    /// Demands that leave no choice on their axes. Those on one factor are outermost first.
    pub pins: Vec<Pin>,
    /// A factor that only pins may split.
    pub reserved: Option<usize>,
    /// For an op that only moves elements, all of their dimensions. Where a split gives a rank other
    /// elements of the result than of the operand, the ranks exchange the difference.
    pub shared: Vec<Shared>,
    /// If there are any, the result is made of just these boxes of the operand.
    pub excerpts: Vec<Excerpt>,
    /// A factor along which the op sorts. Ranks that split it swap their shards in each round of a [`sorting_network`](crate::sorting_network).
    pub sorted: Option<usize>,
    /// Whether the op reads its operands from memory, so that their size counts besides its work.
    pub streams: bool,
    /// The arithmetic operations of the unsplit op.
    pub work: Expr,
    /// Whether those run on the tensor cores, which have a price of their own.
    pub uses_tensor_cores: bool,
}

/// What an op does with one mesh axis, other than repeat its work along it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Use {
    /// Splits this factor.
    Split(usize),
    /// Leaves a reduction pending, by way of this entry of [`Rule::linear`].
    Defer(usize, Reduction),
}

/// One way to run an op: mesh axes and their uses. The axes that split one factor are outermost first.
pub(crate) type Strategy = Vec<(usize, Use)>;

impl Rule {
    /// The rule of an op whose operands and result all have the same `dims` independent dimensions.
    pub fn elementwise(operands: usize, dims: usize) -> Rule {
        let result: Vec<_> = (0..dims).map(Some).collect();
        Rule {
            factors: vec![Factor::Free; dims],
            operands: vec![result.clone(); operands],
            result,
            ..Rule::default()
        }
    }

    /// Every way to add `axis` to `strategy`, beginning with the one that replicates.
    pub(crate) fn extend(&self, strategy: &Strategy, axis: usize) -> Vec<Strategy> {
        let uses: Vec<_> = match self.pins.iter().find(|pin| pin.axis == axis) {
            Some(pin) => vec![pin.factor.map(Use::Split)],
            None => {
                let groups = self.linear.iter().enumerate();
                let defers =
                    groups.flat_map(|(i, linear)| linear.over.iter().map(move |&op| Use::Defer(i, op)));
                let splits = (0..self.factors.len()).filter(|&at| Some(at) != self.reserved).map(Use::Split);
                [None].into_iter().chain(splits.chain(defers).map(Some)).collect()
            }
        };
        let mut extended = Vec::new();
        for used in uses {
            let entry = used.map(|used| (axis, used));
            let is_rival = |&at: &usize| matches!(used, Some(Use::Split(_))) && used == Some(strategy[at].1);
            for at in [strategy.len()].into_iter().chain((0..strategy.len()).filter(is_rival)) {
                let mut new = [&strategy[..at], entry.as_slice(), &strategy[at..]].concat();
                new.sort_by_key(|&(axis, used)| (used, if let Use::Defer(..) = used { axis } else { 0 }));
                extended.push(new);
            }
        }
        extended.retain(|strategy| self.allows(strategy));
        extended
    }

    fn allows(&self, strategy: &Strategy) -> bool {
        // Reductions of different kinds do not commute, so they cannot be pending together.
        let mut pending = strategy.iter().filter_map(|&(_, used)| self.leaves_partial(used));
        let one_kind = pending.next().is_none_or(|first| pending.all(|op| op == first));
        let pinned = |axis: usize| self.pins.iter().position(|pin| pin.axis == axis);
        let in_order = |factor: usize| splitters(strategy, factor).filter_map(pinned).is_sorted();
        one_kind && self.pins.iter().filter_map(|pin| pin.factor).all(in_order)
    }

    /// Whether any excerpt moves along this one of the shared dimensions.
    pub fn shifts(&self, dim: usize) -> bool {
        self.excerpts.iter().any(|excerpt| excerpt.by[dim].known() != Some(0))
    }

    /// The exchange that `strategy` needs within the op, over the dimensions of [`Rule::shared`].
    pub(crate) fn transfer(&self, strategy: &Strategy, mesh: &Mesh) -> Option<Transfer> {
        let is_aligned = |(dim, shared): (usize, &Shared)| {
            shared.is_aligned(strategy, mesh)
                && (!self.shifts(dim) || splitters(strategy, shared.factor).next().is_none())
        };
        let aligned: Vec<_> = self.shared.iter().enumerate().map(is_aligned).collect();
        if !aligned.contains(&false) {
            return None;
        }
        let dims: Vec<_> = self.shared.iter().map(|shared| Some(shared.factor)).collect();
        let [from, to] = [0, 1].map(|side| Side {
            layout: layout(&dims, strategy, |_| None),
            spans: self.shared.iter().map(|shared| shared.spans[side].clone()).collect(),
        });
        Some(Transfer { excerpts: self.excerpts.clone(), ..Transfer::new(from, to, |dim| aligned[dim]) })
    }

    /// The layout that `strategy` needs for an operand.
    pub(crate) fn operand_layout(&self, operand: usize, strategy: &Strategy) -> Layout {
        layout(&self.operands[operand], strategy, |used| {
            let takes_part = match used {
                Use::Split(_) => self.accumulator == Some(operand),
                Use::Defer(linear, _) => self.linear[linear].operands.contains(&operand),
            };
            self.leaves_partial(used).filter(|_| takes_part)
        })
    }

    /// The layout in which `strategy` leaves the result.
    pub(crate) fn result_layout(&self, strategy: &Strategy) -> Layout {
        layout(&self.result, strategy, |used| self.leaves_partial(used))
    }

    /// The layout in which `strategy` leaves each of several results.
    pub(crate) fn result_layouts(&self, strategy: &Strategy) -> impl Iterator<Item = Layout> {
        self.results.iter().map(|dims| layout(dims, strategy, |used| self.leaves_partial(used)))
    }

    fn leaves_partial(&self, used: Use) -> Option<Reduction> {
        match used {
            Use::Defer(_, op) => Some(op),
            Use::Split(factor) => match self.factors[factor] {
                Factor::Reduced(op) => Some(op),
                Factor::Free => None,
            },
        }
    }
}

impl Shared {
    /// Whether each rank's part of the result starts where its part of the operand does, and needs no other.
    fn is_aligned(&self, strategy: &Strategy, mesh: &Mesh) -> bool {
        let [from, to] = &self.spans;
        let mut lens = (from.extent.clone(), to.extent.clone());
        from == to
            || splitters(strategy, self.factor).all(|axis| {
                let (before, after) = (Cut::new(&lens.0, mesh, axis), Cut::new(&lens.1, mesh, axis));
                lens = (before.len, after.len);
                from.origin == to.origin
                    && to.halo == 0
                    && before.chunk * &from.unit == after.chunk * &to.unit
            })
    }
}

/// The axes that split `factor`, outermost first.
pub(crate) fn splitters(strategy: &Strategy, factor: usize) -> impl Iterator<Item = usize> {
    strategy.iter().filter(move |entry| entry.1 == Use::Split(factor)).map(|entry| entry.0)
}

fn dim_of(dims: &[Option<usize>], factor: usize) -> Option<usize> {
    dims.iter().position(|&other| other == Some(factor))
}

fn layout(dims: &[Option<usize>], strategy: &Strategy, pending: impl Fn(Use) -> Option<Reduction>) -> Layout {
    strategy.iter().fold(Layout::default(), |layout, &(axis, used)| {
        let dim = if let Use::Split(factor) = used { dim_of(dims, factor) } else { None };
        let placement = dim.map(Placement::Shard).or_else(|| pending(used).map(Placement::Partial));
        layout.with(axis, placement.unwrap_or(Placement::Replicate))
    })
}
