//! The general exchange, in which each rank receives just the boxes that it lacks.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Expr, Layout, Mesh, Number, Placement};

/// How one side of a transfer lies along a dimension that both sides share.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Span<N = Expr> {
    /// How many positions the mesh axes cut.
    pub extent: N,
    /// How many elements of the shared dimension each position covers.
    pub unit: N,
    /// Where the first position lies.
    pub origin: N,
    /// How many further elements any run of positions covers, as sliding windows do.
    pub halo: usize,
}

impl<N: Number> Span<N> {
    /// A dimension as it is.
    pub fn plain(extent: N) -> Self {
        Span { extent, unit: 1.into(), origin: 0.into(), halo: 0 }
    }

    pub(crate) fn run(&self, Run { start, len }: Run<N>) -> Run<N> {
        let halo = (self.halo > 0).then(|| len.clone().least(1.into()) * (self.halo as i64).into());
        let len = halo.into_iter().fold(len * self.unit.clone(), N::add);
        Run { start: self.origin.clone() + start * self.unit.clone(), len }
    }
}

/// Neighbouring elements along a dimension.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Run<N = Expr> {
    /// The first.
    pub start: N,
    /// How many there are.
    pub len: N,
}

/// A box, as its run along each dimension.
pub type Runs<N = Expr> = SmallVec<[Run<N>; 4]>;

impl<N: Number> Run<N> {
    pub(crate) fn chunk(self, ranks: usize, coord: usize) -> Self {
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

    pub(crate) fn overlap(self, other: Self) -> Self {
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
    /// The box outside which nothing is needed; empty if there is none.
    pub only: Vec<Run<N>>,
}

impl<N: Number> Transfer<N> {
    /// A transfer between two layouts of one tensor.
    pub fn between(from: &Layout, to: &Layout, shape: &[N]) -> Self {
        let spans: Vec<_> = shape.iter().cloned().map(Span::plain).collect();
        let [from, to] = [from, to].map(|layout| Side { layout: layout.clone(), spans: spans.clone() });
        Transfer::new(from, to, |_| true)
    }

    /// `aligned` tells in which dimensions equal cuts of the two sides hold equal elements.
    pub fn new(from: Side<N>, to: Side<N>, aligned: impl Fn(usize) -> bool) -> Self {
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
        Transfer { from, to, axes, only: Vec::new() }
    }

    /// The part of the box that the rank at `coords` has on one `side` which counts.
    pub(crate) fn counted(&self, side: &Side<N>, coords: &[usize], mesh: &Mesh) -> Option<Runs<N>> {
        let mut runs = side.held(coords, mesh)?;
        runs.iter_mut().zip(&self.only).for_each(|(run, only)| *run = run.clone().overlap(only.clone()));
        Some(runs)
    }

    /// The box that goes from one member of a group to another, or stays if they are the same.
    pub fn piece(&self, sender: &[usize], receiver: &[usize], mesh: &Mesh) -> Option<Runs<N>> {
        let (has, needs) = (self.from.held(sender, mesh)?, self.counted(&self.to, receiver, mesh)?);
        Some(has.into_iter().zip(needs).map(|(has, needs)| has.overlap(needs)).collect())
    }
}

impl Transfer {
    /// The other members of the group of `rank` with which it may have a piece, as their positions and
    /// coordinates. Dimensions of fixed sizes rule most out, far more quickly than their expressions would.
    pub fn partners(&self, rank: usize, mesh: &Mesh) -> Vec<(usize, Vec<usize>)> {
        let is_known =
            |span: &Span| [&span.extent, &span.unit, &span.origin].iter().all(|size| size.known().is_some());
        let mut fixed: Vec<_> =
            self.from.spans.iter().zip(&self.to.spans).map(|(a, b)| is_known(a) && is_known(b)).collect();
        fixed
            .iter_mut()
            .zip(&self.only)
            .for_each(|(fixed, only)| *fixed &= only.start.known().and(only.len.known()).is_some());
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
        let span = |s: &Span| Span {
            extent: value(&s.extent),
            unit: value(&s.unit),
            origin: value(&s.origin),
            halo: s.halo,
        };
        let side =
            |side: &Side| Side { layout: side.layout.clone(), spans: side.spans.iter().map(span).collect() };
        let only =
            self.only.iter().map(|run| Run { start: value(&run.start), len: value(&run.len) }).collect();
        Transfer { from: side(&self.from), to: side(&self.to), axes: self.axes.clone(), only }
    }
}
