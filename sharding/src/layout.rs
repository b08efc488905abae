//! How a tensor lies on a mesh.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Expr, Mesh, Number};

/// How the parts of a pending reduction combine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// The greatest.
    Max,
    /// The least.
    Min,
}

/// How a tensor lies along one mesh axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Placement {
    /// Every rank has the same values.
    Replicate,
    /// Each rank has a chunk of this dimension.
    Shard(usize),
    /// Only the ranks at this coordinate have values: the tensor lies on a sub-mesh.
    Only(usize),
    /// The value is the reduction of what the ranks have.
    Partial(Reduction),
}

/// One rank's part of an extent that is cut into equal chunks, of which the last may be short or empty,
/// or else [raggedly](crate::Ragged).
#[derive(Clone, Debug)]
pub struct Cut {
    /// The length of the longest part.
    pub chunk: Expr,
    /// Where this rank's part starts.
    pub start: Expr,
    /// The length of this rank's part.
    pub len: Expr,
    /// Whether every chunk is full, whatever the unbacked sizes are.
    pub even: bool,
}

impl Cut {
    /// Cuts `extent` among the ranks along `axis`.
    pub fn new(extent: &Expr, mesh: &Mesh, axis: usize) -> Cut {
        if let Some(counts) = mesh.counts(extent, axis) {
            return Cut::ragged(extent, counts, &mesh.coord(axis));
        }
        let ranks = mesh.sizes()[axis];
        let chunk = extent.div_ceil(ranks);
        let start = mesh.coord(axis) * &chunk;
        if &chunk * ranks == *extent {
            return Cut { len: chunk.clone(), chunk, start, even: true };
        }
        let len = (extent - &start).at_least(0).at_most(&chunk);
        Cut { chunk, start: start.at_most(extent), len, even: false }
    }

    fn ragged(extent: &Expr, counts: &[Expr], coord: &Expr) -> Cut {
        let is_past = |at: i64| (coord - at).at_least(0).at_most(1);
        let start: Expr = counts.iter().zip(0..).map(|(count, at)| is_past(at) * count).sum();
        let len: Expr =
            counts.iter().zip(0..).map(|(count, at)| (is_past(at - 1) - is_past(at)) * count).sum();
        let chunk = counts.iter().fold(Expr::default(), |most, count| most.at_least(count));
        Cut {
            start: start.at_most(extent.bound()),
            len: len.at_least(0).at_most(chunk.bound()),
            chunk,
            even: false,
        }
    }
}

/// A placement for each mesh axis, and the order in which the axes that share a dimension cut it.
/// The default is replicated, for any shape and mesh. Its pending reductions must be of one kind.
#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Layout {
    /// The axes that do not replicate, sorted by placement. Those of one dimension are outermost first.
    entries: SmallVec<[(Placement, usize); 3]>,
}

/// One copy, where the derived form would push each entry.
impl Clone for Layout {
    fn clone(&self) -> Self {
        Layout { entries: SmallVec::from_slice(&self.entries) }
    }
}

impl Layout {
    /// The layout with one placement per mesh axis, in which earlier axes cut first.
    pub fn new(placements: &[Placement]) -> Layout {
        placements.iter().enumerate().fold(Layout::default(), |layout, (axis, &to)| layout.with(axis, to))
    }

    /// This layout with another placement on `axis`. A new shard cuts within those of its dimension.
    #[must_use]
    pub fn with(mut self, axis: usize, placement: Placement) -> Layout {
        if let Some(at) = self.entries.iter().position(|entry| entry.1 == axis) {
            self.entries.remove(at);
        }
        let at = match placement {
            Placement::Replicate => return self,
            Placement::Shard(_) => self.entries.partition_point(|entry| entry.0 <= placement),
            Placement::Only(_) | Placement::Partial(_) => {
                self.entries.partition_point(|&entry| entry < (placement, axis))
            }
        };
        self.entries.insert(at, (placement, axis));
        self
    }

    /// This layout, replicated on the axes that fail `keep`.
    #[must_use]
    pub fn only(&self, keep: impl Fn(usize) -> bool) -> Layout {
        let mut layout = self.clone();
        layout.entries.retain(|entry| keep(entry.1));
        layout
    }

    /// The placement on `axis`.
    pub fn placement(&self, axis: usize) -> Placement {
        self.entries.iter().find(|entry| entry.1 == axis).map_or(Placement::Replicate, |entry| entry.0)
    }

    /// Each placement other than `Replicate`, with its axis. Calling [`Layout::with`] on them in this
    /// order builds the layout again.
    pub fn placements(&self) -> &[(Placement, usize)] {
        &self.entries
    }

    /// The axes that cut `dim`, outermost first.
    pub fn axes(&self, dim: usize) -> impl Iterator<Item = usize> {
        self.entries.iter().filter(move |entry| entry.0 == Placement::Shard(dim)).map(|entry| entry.1)
    }

    /// Each cut, as its dimension and its axis. Those of one dimension are outermost first.
    pub fn shards(&self) -> impl Iterator<Item = (usize, usize)> {
        self.entries.iter().filter_map(|&(placement, axis)| match placement {
            Placement::Shard(dim) => Some((dim, axis)),
            _ => None,
        })
    }

    /// The reduction that is pending, if any.
    pub fn partial(&self) -> Option<Reduction> {
        match self.entries.last() {
            Some(&(Placement::Partial(op), _)) => Some(op),
            _ => None,
        }
    }

    /// This layout once its reductions are complete on every rank.
    #[must_use]
    pub fn completed(&self) -> Layout {
        self.only(|axis| !matches!(self.placement(axis), Placement::Partial(_)))
    }

    /// Whether the tensor lies on a sub-mesh.
    pub fn is_confined(&self) -> bool {
        self.entries.iter().any(|entry| matches!(entry.0, Placement::Only(_)))
    }

    /// Whether the rank at `coords` is in the tensor's sub-mesh.
    pub fn is_held_at(&self, coords: &[usize]) -> bool {
        self.entries.iter().all(|entry| !matches!(*entry, (Placement::Only(at), axis) if at != coords[axis]))
    }

    /// Whether `rank` keeps no elements of a tensor with `dims` dimensions, as it is outside the sub-mesh. A tensor without
    /// dimensions has its one element there too, with no meaning.
    pub fn is_absent(&self, dims: usize, mesh: &Mesh, rank: usize) -> bool {
        self.is_confined() && dims > 0 && !self.is_held_at(&mesh.coords(rank))
    }

    /// The lowest rank that holds the same values as `rank`.
    pub fn first_replica(&self, mesh: &Mesh, rank: usize) -> usize {
        let coords = mesh.coords(rank);
        self.entries.iter().map(|&(_, axis)| coords[axis] * mesh.stride(axis)).sum()
    }

    /// Whether every rank of `mesh` has the whole tensor.
    pub fn is_replicated(&self, mesh: &Mesh) -> bool {
        self.entries.iter().all(|entry| mesh.sizes()[entry.1] == 1)
    }

    /// The shape of a rank's shard, as a function of its coordinates.
    pub fn local_shape(&self, shape: &[Expr], mesh: &Mesh) -> Vec<Expr> {
        (0..shape.len()).map(|dim| self.span(dim, &shape[dim], mesh).1).collect()
    }

    /// Where a rank's shard starts, as a function of its coordinates. An empty shard starts anywhere up
    /// to the end of its dimension.
    pub fn offsets(&self, shape: &[Expr], mesh: &Mesh) -> Vec<Expr> {
        (0..shape.len()).map(|dim| self.span(dim, &shape[dim], mesh).0).collect()
    }

    /// The shape of the first rank's shard, which no other exceeds.
    pub fn largest_shape<N: Number>(&self, shape: &[N], mesh: &Mesh) -> Vec<N> {
        let chunk = |extent: N, axis: usize| extent.chunk(mesh.sizes()[axis]);
        (0..shape.len()).map(|dim| self.axes(dim).fold(shape[dim].clone(), chunk)).collect()
    }

    /// The positions that `rank` holds along each dimension. An empty range lies at the dimension's end.
    pub fn region(&self, shape: &[usize], mesh: &Mesh, rank: usize) -> Vec<Range<usize>> {
        let coords = mesh.coords(rank);
        let value = |expr: Expr| expr.bind(crate::Role::Coord, &coords).bound();
        let range = |(dim, &size): (usize, &usize)| {
            let (start, len) = self.span(dim, &size.into(), mesh);
            let (start, len) = (value(start), value(len));
            if len == 0 { size..size } else { start..start + len }
        };
        shape.iter().enumerate().map(range).collect()
    }

    /// The layout as text, such as `dim 0 over dp, pending sum over tp`.
    pub fn describe(&self, mesh: &Mesh) -> String {
        let describe = |run: &[(Placement, usize)]| {
            let axes = mesh.describe(&run.iter().map(|entry| entry.1).collect::<Vec<_>>());
            match run[0].0 {
                Placement::Replicate => format!("replicated over {axes}"),
                Placement::Shard(dim) => format!("dim {dim} over {axes}"),
                Placement::Only(at) => format!("only at {at} of {axes}"),
                Placement::Partial(op) => format!("pending {} over {axes}", format!("{op:?}").to_lowercase()),
            }
        };
        let parts: Vec<_> = self.entries.chunk_by(|a, b| a.0 == b.0).map(describe).collect();
        if parts.is_empty() { "replicated".into() } else { parts.join(", ") }
    }

    /// The start and the length of a rank's part of `dim`.
    fn span(&self, dim: usize, extent: &Expr, mesh: &Mesh) -> (Expr, Expr) {
        self.axes(dim).fold((Expr::default(), extent.clone()), |(start, len), axis| {
            let cut = Cut::new(&len, mesh, axis);
            (start + cut.start, cut.len)
        })
    }
}
