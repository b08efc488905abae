//! The general exchange, in which each rank receives just the boxes that it lacks.

use std::ops::{Add, Mul, Sub};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Expr, Layout, Mesh, Placement};

/// With more ranks than this, the busiest is looked for only at the ends of each axis.
const MOST_SCANNED: usize = 64;

/// A position or a length: an [`Expr`] to run a transfer, or its value to price one.
pub trait Number: Clone + From<i64> + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {
    /// The smaller of two.
    fn least(self, other: Self) -> Self;
    /// The larger of two.
    fn most(self, other: Self) -> Self;
    /// The length of a full chunk, if this is cut among `ranks`.
    fn chunk(self, ranks: usize) -> Self;
    /// The part of this extent at `coord` of `axis`, if that is ragged. Prices take all cuts for even.
    fn ragged(&self, _: &Mesh, _axis: usize, _coord: usize) -> Option<Run<Self>> {
        None
    }
    /// The same value, which is known not to exceed `limit`.
    fn within(self, _limit: &Self) -> Self {
        self
    }
}

impl Number for Expr {
    fn least(self, other: Self) -> Self {
        self.at_most(other)
    }

    fn most(self, other: Self) -> Self {
        self.at_least(other)
    }

    fn chunk(self, ranks: usize) -> Self {
        self.div_ceil(ranks)
    }

    fn ragged(&self, mesh: &Mesh, axis: usize, coord: usize) -> Option<Run> {
        let counts = mesh.counts(self, axis)?;
        Some(Run { start: counts[..coord].iter().sum(), len: counts[coord].clone() })
    }

    fn within(self, limit: &Self) -> Self {
        self.at_most(limit.bound())
    }
}

impl Number for i128 {
    fn least(self, other: Self) -> Self {
        self.min(other)
    }

    fn most(self, other: Self) -> Self {
        self.max(other)
    }

    fn chunk(self, ranks: usize) -> Self {
        // A narrow division is far quicker.
        let wide = || self.unsigned_abs().div_ceil(ranks as u128) as i128;
        u64::try_from(self).map_or_else(|_| wide(), |len| len.div_ceil(ranks as u64).into())
    }
}

/// How one side of a transfer lies along a dimension that both sides share.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Span<N = Expr> {
    /// How many positions the mesh axes cut.
    pub extent: N,
    /// How many elements of the shared dimension each position covers.
    pub unit: N,
    /// Where the first position lies.
    pub origin: N,
}

impl<N: Number> Span<N> {
    /// A dimension as it is.
    pub fn plain(extent: N) -> Self {
        Span { extent, unit: 1.into(), origin: 0.into() }
    }

    fn run(&self, Run { start, len }: Run<N>) -> Run<N> {
        Run { start: self.origin.clone() + start * self.unit.clone(), len: len * self.unit.clone() }
    }
}

/// Neighbouring elements along a dimension.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run<N = Expr> {
    /// The first.
    pub start: N,
    /// How many there are.
    pub len: N,
}

/// A box, as its run along each dimension.
pub type Runs<N = Expr> = SmallVec<[Run<N>; 4]>;

impl<N: Number> Run<N> {
    fn chunk(self, ranks: usize, coord: usize) -> Self {
        let chunk = self.len.clone().chunk(ranks);
        let skipped = chunk.clone() * (coord as i64).into();
        Run { start: self.start + skipped.clone(), len: (self.len - skipped).most(0.into()).least(chunk) }
    }

    fn cut(self, mesh: &Mesh, axis: usize, coord: usize) -> Self {
        match self.len.ragged(mesh, axis, coord) {
            Some(Run { start, len }) => Run { start: self.start + start, len },
            None => self.chunk(mesh.sizes()[axis], coord),
        }
    }

    fn overlap(self, other: Self) -> Self {
        let end = (self.start.clone() + self.len.clone()).least(other.start.clone() + other.len.clone());
        let start = self.start.most(other.start);
        Run { len: (end - start.clone()).most(0.into()).within(&self.len).within(&other.len), start }
    }
}

/// The source or the target of a transfer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Side<N = Expr> {
    /// How it is cut.
    pub layout: Layout,
    /// One for each dimension.
    pub spans: Vec<Span<N>>,
}

impl<N: Number> Side<N> {
    /// The box of the rank at `coords`; `None` if it is outside the side's sub-mesh.
    pub fn held(&self, coords: &[usize], mesh: &Mesh) -> Option<Runs<N>> {
        let run = |(dim, span): (usize, &Span<N>)| {
            let whole = Run { start: 0.into(), len: span.extent.clone() };
            span.run(self.layout.axes(dim).fold(whole, |run, axis| run.cut(mesh, axis, coords[axis])))
        };
        self.layout.is_held_at(coords).then(|| self.spans.iter().enumerate().map(run).collect())
    }
}

/// A move of elements between two ways of cutting them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer<N = Expr> {
    /// What the ranks have.
    pub from: Side<N>,
    /// What they need. Elements that the source lacks stay unspecified.
    pub to: Side<N>,
    /// The mesh axes along which data travels, in rising order.
    pub axes: Vec<usize>,
}

impl<N: Number> Transfer<N> {
    /// A transfer between two layouts of one tensor.
    pub fn between(from: &Layout, to: &Layout, shape: &[N]) -> Self {
        let spans: Vec<_> = shape.iter().cloned().map(Span::plain).collect();
        let [from, to] = [from, to].map(|layout| Side { layout: layout.clone(), spans: spans.clone() });
        Transfer::new(from, to, |_| true)
    }

    /// `aligned` tells in which dimensions equal cuts of the two sides hold equal elements.
    pub(crate) fn new(from: Side<N>, to: Side<N>, aligned: impl Fn(usize) -> bool) -> Self {
        let travels = |&&(placement, axis): &&(Placement, usize)| match placement {
            Placement::Shard(dim) => {
                let mut kept = from.layout.axes(dim).zip(to.layout.axes(dim)).take_while(|(a, b)| a == b);
                !(aligned(dim) && kept.any(|(kept, _)| kept == axis))
            }
            Placement::Only(_) => to.layout.placement(axis) != placement,
            Placement::Replicate | Placement::Partial(_) => false,
        };
        let mut axes: Vec<_> = from.layout.placements().iter().filter(travels).map(|entry| entry.1).collect();
        axes.sort_unstable();
        Transfer { from, to, axes }
    }

    /// The box that goes from one member of a group to another, or stays if they are the same.
    pub fn piece(&self, sender: &[usize], receiver: &[usize], mesh: &Mesh) -> Option<Runs<N>> {
        let (has, needs) = (self.from.held(sender, mesh)?, self.to.held(receiver, mesh)?);
        Some(has.into_iter().zip(needs).map(|(has, needs)| has.overlap(needs)).collect())
    }
}

/// The most elements that any rank sends, and the most that any receives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The most that a rank sends.
    pub sent: u128,
    /// A rank that sends that much.
    pub sender: usize,
    /// The most that a rank receives.
    pub received: u128,
}

impl Transfer {
    /// The other members of the group of `rank` with which it may have a piece, as their positions and
    /// coordinates. Dimensions of fixed sizes rule most out, far more quickly than their expressions would.
    pub fn partners(&self, rank: usize, mesh: &Mesh) -> Vec<(usize, Vec<usize>)> {
        let is_known =
            |span: &Span| [&span.extent, &span.unit, &span.origin].iter().all(|size| size.known().is_some());
        let fixed: Vec<_> =
            self.from.spans.iter().zip(&self.to.spans).map(|(a, b)| is_known(a) && is_known(b)).collect();
        let (sample, own) = (self.evaluate(&|size| size.known().unwrap_or(0).into()), mesh.coords(rank));
        let may_send = |sender: &[usize], receiver: &[usize]| {
            let piece = sample.piece(sender, receiver, mesh);
            piece.is_some_and(|runs| runs.iter().zip(&fixed).all(|(run, fixed)| run.len > 0 || !fixed))
        };
        let members = mesh.group(rank, &self.axes).into_iter().map(|rank| mesh.coords(rank)).enumerate();
        members
            .filter(|(_, other)| *other != own && (may_send(&own, other) || may_send(other, &own)))
            .collect()
    }

    /// This transfer at given sizes.
    pub fn evaluate(&self, value: &dyn Fn(&Expr) -> i128) -> Transfer<i128> {
        let span =
            |s: &Span| Span { extent: value(&s.extent), unit: value(&s.unit), origin: value(&s.origin) };
        let side =
            |side: &Side| Side { layout: side.layout.clone(), spans: side.spans.iter().map(span).collect() };
        Transfer { from: side(&self.from), to: side(&self.to), axes: self.axes.clone() }
    }
}

impl Transfer<i128> {
    /// What the busiest ranks move.
    pub fn traffic(&self, mesh: &Mesh) -> Traffic {
        let mut traffic = Traffic::default();
        let involved = |axis: usize| {
            [&self.from, &self.to].iter().any(|side| side.layout.placement(axis) != Placement::Replicate)
        };
        let involved: Vec<_> = (0..mesh.sizes().len()).filter(|&axis| involved(axis)).collect();
        let scans_all = mesh.group_size(&involved) <= MOST_SCANNED;
        let mut coords = vec![0; mesh.sizes().len()];
        loop {
            let (sent, received) = self.load(&coords, mesh);
            if sent > traffic.sent {
                (traffic.sent, traffic.sender) = (sent, mesh.rank(&coords));
            }
            traffic.received = traffic.received.max(received);
            let Some(at) = involved.iter().position(|&axis| coords[axis] + 1 < mesh.sizes()[axis]) else {
                return traffic;
            };
            involved[..at].iter().for_each(|&axis| coords[axis] = 0);
            let axis = involved[at];
            let is_named = |coord| {
                [&self.from, &self.to].iter().any(|s| s.layout.placement(axis) == Placement::Only(coord))
            };
            let last = mesh.sizes()[axis] - 1;
            coords[axis] =
                (coords[axis] + 1..last).find(|&c| scans_all || c == 1 || is_named(c)).unwrap_or(last);
        }
    }

    /// The elements that the rank at `coords` sends to others, and receives from them.
    fn load(&self, coords: &[usize], mesh: &Mesh) -> (u128, u128) {
        let (has, needs) = (self.from.held(coords, mesh), self.to.held(coords, mesh));
        let reach = |own: &Option<Runs<i128>>, other: &Side<i128>| {
            own.as_ref().map_or(0, |own| self.reach(own, other, coords, mesh))
        };
        let kept = has.iter().zip(&needs).map(|(has, needs)| {
            has.iter().zip(needs).map(|(has, needs)| has.clone().overlap(needs.clone()).len).product::<i128>()
        });
        let kept: i128 = kept.sum();
        ((reach(&has, &self.to) - kept) as u128, (reach(&needs, &self.from) - kept) as u128)
    }

    /// The sum of `measure` over the chunks of `run` that the group's members hold after `cuts`.
    fn sum_over_members(
        &self,
        run: Run<i128>,
        cuts: &[usize],
        (coords, mesh): (&[usize], &Mesh),
        measure: &impl Fn(Run<i128>) -> i128,
    ) -> i128 {
        let [axis, ref inner @ ..] = *cuts else { return measure(run) };
        let ranks = mesh.sizes()[axis];
        let members = if self.axes.contains(&axis) { 0..ranks } else { coords[axis]..coords[axis] + 1 };
        members
            .map(|coord| {
                self.sum_over_members(run.clone().chunk(ranks, coord), inner, (coords, mesh), measure)
            })
            .sum()
    }

    /// The overlaps of the box `own` with the boxes of `other` on all members of the group, added up.
    fn reach(&self, own: &[Run<i128>], other: &Side<i128>, coords: &[usize], mesh: &Mesh) -> i128 {
        let copies = |axis: usize| match (other.layout.placement(axis), self.axes.contains(&axis)) {
            (Placement::Replicate | Placement::Partial(_), true) => mesh.sizes()[axis] as i128,
            (Placement::Only(coord), false) => (coord == coords[axis]).into(),
            _ => 1,
        };
        let along = |(dim, span): (usize, &Span<i128>)| {
            // The innermost cuts that the group covers join again.
            let cuts = other.layout.axes(dim).enumerate();
            let depth = cuts.filter(|(_, axis)| !self.axes.contains(axis)).last().map_or(0, |(at, _)| at + 1);
            let cuts: SmallVec<[usize; 4]> = other.layout.axes(dim).take(depth).collect();
            let overlap = |run| span.run(run).overlap(own[dim].clone()).len;
            self.sum_over_members(Run { start: 0, len: span.extent }, &cuts, (coords, mesh), &overlap)
        };
        (0..coords.len()).map(copies).chain(other.spans.iter().enumerate().map(along)).product()
    }
}
