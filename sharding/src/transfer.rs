//! The general exchange, in which each rank receives just the boxes that it lacks.

use std::borrow::Cow;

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
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Transfer<N = Expr> {
    /// What the ranks have.
    pub from: Side<N>,
    /// What they need. Elements that the source lacks stay unspecified.
    pub to: Side<N>,
    /// The mesh axes along which data travels, in rising order.
    pub axes: Vec<usize>,
    /// If there are any, the target is made of just these.
    pub excerpts: Vec<Excerpt<N>>,
}

/// A box of a transfer's source that lies elsewhere in its target.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Excerpt<N = Expr> {
    /// Where it lies in the source.
    pub runs: Vec<Run<N>>,
    /// How much further it lies in the target, along each dimension.
    pub by: Vec<N>,
}

/// A box that goes from one member of a group to another, or stays if they are the same.
pub struct Piece<N = Expr> {
    /// Where it lies in the source.
    pub runs: Runs<N>,
    /// Where it starts within the receiver's box.
    pub starts: Vec<N>,
}

/// A transfer's target as it lies over the source, and the box of that which counts.
type Target<'a, N> = (Cow<'a, Side<N>>, &'a [Run<N>]);

/// The part of `runs` within `only`, which has no dimensions if all counts.
pub(crate) fn within<N: Number>(mut runs: Runs<N>, only: &[Run<N>]) -> Runs<N> {
    runs.iter_mut().zip(only).for_each(|(run, only)| *run = run.clone().overlap(only.clone()));
    runs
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
        Transfer { from, to, axes, excerpts: Vec::new() }
    }

    /// One for each excerpt.
    pub(crate) fn targets(&self) -> Vec<Target<'_, N>> {
        let target = |by: &[N]| {
            let mut to = self.to.clone();
            to.spans.iter_mut().zip(by).for_each(|(span, by)| span.origin = span.origin.clone() - by.clone());
            Cow::Owned(to)
        };
        match &self.excerpts[..] {
            [] => vec![(Cow::Borrowed(&self.to), &[])],
            excerpts => excerpts.iter().map(|excerpt| (target(&excerpt.by), &excerpt.runs[..])).collect(),
        }
    }

    /// What goes from one member of a group to another. Some pieces may be empty.
    pub fn pieces(&self, sender: &[usize], receiver: &[usize], mesh: &Mesh) -> Vec<Piece<N>> {
        let piece = |(to, only): (Cow<Side<N>>, &[Run<N>])| {
            let (has, needs) = (self.from.held(sender, mesh)?, to.held(receiver, mesh)?);
            let runs: Runs<N> = has
                .into_iter()
                .zip(within(needs.clone(), only))
                .map(|(has, needs)| has.overlap(needs))
                .collect();
            Some(Piece {
                starts: runs.iter().zip(needs).map(|(run, own)| run.start.clone() - own.start).collect(),
                runs,
            })
        };
        self.targets().into_iter().filter_map(piece).collect()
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
        for Excerpt { runs, by } in &self.excerpts {
            for ((fixed, run), by) in fixed.iter_mut().zip(runs).zip(by) {
                *fixed &= [&run.start, &run.len, by].iter().all(|size| size.known().is_some());
            }
        }
        let (sample, own) = (self.evaluate(&|size| size.known().unwrap_or(0).into()), mesh.coords(rank));
        let may_send = |sender: &[usize], receiver: &[usize]| {
            let is_filled =
                |piece: &Piece<i128>| piece.runs.iter().zip(&fixed).all(|(run, fixed)| run.len > 0 || !fixed);
            sample.pieces(sender, receiver, mesh).iter().any(is_filled)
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
        let excerpt = |Excerpt { runs, by }: &Excerpt| Excerpt {
            runs: runs.iter().map(|run| Run { start: value(&run.start), len: value(&run.len) }).collect(),
            by: by.iter().map(value).collect(),
        };
        Transfer {
            from: side(&self.from),
            to: side(&self.to),
            axes: self.axes.clone(),
            excerpts: self.excerpts.iter().map(excerpt).collect(),
        }
    }
}
