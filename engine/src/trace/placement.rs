//! Saying how a tensor lies, by the names of mesh axes.

use shardstep_sharding::{self as sharding, Layout, Mesh, Reduction};

use crate::{
    dtype::DType,
    error::{Error, Result},
};

/// How the parts that several ranks hold make one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// Their sum.
    Sum,
    /// The greatest.
    Max,
    /// The least.
    Min,
}

impl Reduce {
    pub(crate) fn reduction(self) -> Reduction {
        match self {
            Reduce::Sum => Reduction::Sum,
            Reduce::Max => Reduction::Max,
            Reduce::Min => Reduction::Min,
        }
    }
}

/// How a tensor lies on the mesh. It is replicated over the axes that this does not name.
///
/// A list of dimensions and axes, such as `&[(0, "dp"), (1, "tp")]`, converts to one that only shards.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Placement(Vec<(String, sharding::Placement)>);

impl Placement {
    /// Replicated over every axis.
    pub fn new() -> Self {
        Self::default()
    }

    /// Cuts `dim` among the ranks along `axis`, within any earlier cuts of that dimension.
    pub fn shard(self, dim: usize, axis: &str) -> Self {
        self.with(axis, sharding::Placement::Shard(dim))
    }

    /// The value is the reduction of what the ranks along `axis` hold. All such axes need the same `reduce`.
    pub fn pending(self, reduce: Reduce, axis: &str) -> Self {
        self.with(axis, sharding::Placement::Partial(reduce.reduction()))
    }

    /// Only the sub-mesh at `coordinate` along `axis` holds the values.
    pub fn only(self, coordinate: usize, axis: &str) -> Self {
        self.with(axis, sharding::Placement::Only(coordinate))
    }

    fn with(mut self, axis: &str, placement: sharding::Placement) -> Self {
        self.0.push((axis.into(), placement));
        self
    }

    /// The layout of a tensor of `dtype` with `dims` dimensions.
    pub(crate) fn resolve(&self, dims: usize, dtype: DType, mesh: &Mesh) -> Result<Layout> {
        self.refine(Layout::default(), dims, dtype, mesh)
    }

    /// As [`Placement::resolve`], for a tensor that already lies in `layout` on other axes.
    pub(crate) fn refine(&self, layout: Layout, dims: usize, dtype: DType, mesh: &Mesh) -> Result<Layout> {
        use sharding::Placement::{Only, Partial, Replicate, Shard};
        self.0.iter().try_fold(layout, |layout, (name, placement)| {
            let axis = mesh.axis(name).map_err(Error::new)?;
            let problem = match (*placement, layout.placement(axis)) {
                (Shard(dim), _) if dim >= dims => format!("there is no dimension {dim} among {dims}"),
                (new, old) if new == old => return Ok(layout),
                (_, Shard(other)) => format!("that axis already splits dimension {other}"),
                (_, old) if old != Replicate => "that axis is named twice".into(),
                (Only(at), _) if at >= mesh.sizes()[axis] => format!("it has no coordinate {at}"),
                (Partial(_), _) if dtype == DType::Bool => "bools cannot be reduced".into(),
                (Partial(op), _) if layout.partial().is_some_and(|other| other != op) => {
                    "reductions of two kinds cannot be pending together".into()
                }
                _ => return Ok(layout.with(axis, *placement)),
            };
            Err(Error::new(format!("cannot place it on `{name}`: {problem}")))
        })
    }
}

impl From<&Placement> for Placement {
    fn from(placement: &Placement) -> Self {
        placement.clone()
    }
}

impl From<&[(usize, &str)]> for Placement {
    fn from(splits: &[(usize, &str)]) -> Self {
        splits.iter().fold(Placement::new(), |placement, &(dim, axis)| placement.shard(dim, axis))
    }
}

impl<const N: usize> From<&[(usize, &str); N]> for Placement {
    fn from(splits: &[(usize, &str); N]) -> Self {
        splits[..].into()
    }
}
