//! Factor rules: what an op declares about itself, and the ways of running it on a mesh that follow.

use crate::{Cut, Expr, Layout, Mesh, Placement, Reduction};

/// What splitting a factor over a mesh axis means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    /// Its dimensions have one size, and its positions are independent.
    Free,
    /// The result lacks it, so a split leaves this reduction pending.
    Reduced(Reduction),
    /// It joins a dimension of the only operand with one of the result, at which the same row-major
    /// blocks begin. It can be split only where the chunks of both hold the same elements.
    Regrouped,
}

/// Operands in which an op is jointly linear: if they all have a reduction pending and the others are
/// replicated, the result has it pending.
#[derive(Clone, Debug)]
pub struct Linear {
    /// Their positions.
    pub operands: Vec<usize>,
    /// The reductions for which this holds.
    pub over: &'static [Reduction],
}

/// A user's demand on one mesh axis.
#[derive(Clone, Copy, Debug)]
pub struct Pin {
    /// The axis.
    pub axis: usize,
    /// The factor that it must split, or `None` if it must replicate.
    pub factor: Option<usize>,
}

/// Which dimensions of an op's operands and result go together, as in an einsum.
#[derive(Clone, Debug, Default)]
pub struct Rule {
    /// The factors, which the dimensions name by position.
    pub factors: Vec<Factor>,
    /// The factor of each dimension of each operand; `None` for a dimension that must stay whole.
    pub operands: Vec<Vec<Option<usize>>>,
    /// Likewise for the result.
    pub result: Vec<Option<usize>>,
    /// The ways in which the op is linear.
    pub linear: Vec<Linear>,
    /// An operand from which the reductions start, and which must therefore count only once.
    pub accumulator: Option<usize>,
    /// A demand that leaves no choice on its axis.
    pub pin: Option<Pin>,
    /// The arithmetic operations of the unsplit op.
    pub work: Expr,
}

/// What an op does with one mesh axis, other than repeat its work along it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    /// Every way to add `axis` to `strategy`, valid or not, beginning with the one that replicates.
    pub(crate) fn extend(&self, strategy: &Strategy, axis: usize) -> Vec<Strategy> {
        let uses: Vec<_> = match self.pin {
            Some(pin) if pin.axis == axis => vec![pin.factor.map(Use::Split)],
            _ => {
                let groups = self.linear.iter().enumerate();
                let defers =
                    groups.flat_map(|(i, linear)| linear.over.iter().map(move |&op| Use::Defer(i, op)));
                let splits = (0..self.factors.len()).map(Use::Split);
                [None].into_iter().chain(splits.chain(defers).map(Some)).collect()
            }
        };
        let mut extended = Vec::new();
        for used in uses {
            let entry = used.map(|used| (axis, used));
            let is_rival = |&at: &usize| matches!(used, Some(Use::Split(_))) && used == Some(strategy[at].1);
            for at in [strategy.len()].into_iter().chain((0..strategy.len()).filter(is_rival)) {
                extended.push([&strategy[..at], entry.as_slice(), &strategy[at..]].concat());
            }
        }
        extended
    }

    /// Whether `strategy` gives the right result. `shapes` are those of the operands and then the result.
    pub(crate) fn allows(&self, strategy: &Strategy, shapes: &[&[Expr]], mesh: &Mesh) -> bool {
        // Reductions of different kinds do not commute, so they cannot be pending together.
        let mut pending = strategy.iter().filter_map(|&(_, used)| self.leaves_pending(used));
        let one_kind = pending.next().is_none_or(|first| pending.all(|op| op == first));
        let mut regrouped = (0..self.factors.len()).filter(|&f| self.factors[f] == Factor::Regrouped);
        one_kind && regrouped.all(|factor| self.chunks_agree(factor, strategy, shapes, mesh))
    }

    fn chunks_agree(&self, factor: usize, strategy: &Strategy, shapes: &[&[Expr]], mesh: &Mesh) -> bool {
        let side = |dims: &[Option<usize>], shape: &[Expr]| {
            let dim = dim_of(dims, factor)?;
            Some((shape[dim].clone(), shape[dim + 1..].iter().product::<Expr>()))
        };
        let (Some((mut from, from_block)), Some((mut to, to_block))) =
            (side(&self.operands[0], shapes[0]), side(&self.result, shapes[1]))
        else {
            return false;
        };
        splitters(strategy, factor).all(|axis| {
            let (before, after) = (Cut::new(&from, mesh, axis), Cut::new(&to, mesh, axis));
            (from, to) = (before.len, after.len);
            before.chunk * &from_block == after.chunk * &to_block
        })
    }

    /// The layout that `strategy` needs for an operand.
    pub(crate) fn operand_layout(&self, operand: usize, strategy: &Strategy) -> Layout {
        layout(&self.operands[operand], strategy, |used| {
            let takes_part = match used {
                Use::Split(_) => self.accumulator == Some(operand),
                Use::Defer(linear, _) => self.linear[linear].operands.contains(&operand),
            };
            self.leaves_pending(used).filter(|_| takes_part)
        })
    }

    /// The layout in which `strategy` leaves the result.
    pub(crate) fn result_layout(&self, strategy: &Strategy) -> Layout {
        layout(&self.result, strategy, |used| self.leaves_pending(used))
    }

    /// The size of `factor`, from the shapes of the operands and then the result.
    pub(crate) fn size<'a>(&self, factor: usize, shapes: &[&'a [Expr]]) -> Option<&'a Expr> {
        let mut tensors = self.operands.iter().chain([&self.result]).zip(shapes);
        tensors.find_map(|(dims, shape)| Some(&shape[dim_of(dims, factor)?]))
    }

    fn leaves_pending(&self, used: Use) -> Option<Reduction> {
        match used {
            Use::Defer(_, op) => Some(op),
            Use::Split(factor) => match self.factors[factor] {
                Factor::Reduced(op) => Some(op),
                Factor::Free | Factor::Regrouped => None,
            },
        }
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
