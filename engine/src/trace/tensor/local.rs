//! Fixing where a tensor lies, and working on a rank's own shard with explicit collectives.

use shardstep_sharding::{Cut, Expr, Layout, Mesh, Placement as OnAxis, Role};

use crate::{
    error::{Error, Result},
    ir::{
        graph::op::{Op, Relabel, Share},
        local::volume,
    },
    trace::{
        build::{node, op, show_shape, show_size},
        dim::{Dim, Shape},
        handle::Tensor,
        placement::{Placement, Reduce},
        record::{record, with},
        variation::uses_coordinate,
    },
};

impl Tensor {
    /// The same values, split along `dim` over the mesh axis named `axis`. Other axes are left to the planner.
    #[track_caller]
    pub fn shard(self, dim: isize, axis: &str) -> Tensor {
        op("shard", &[self], || self.pin(axis, Some(self.locate(dim)?.0), false))
    }

    /// As [`shard`](Tensor::shard), and every op that follows works on shards of that dimension too, for as long as
    /// it has the dimension and no other placement names the axis. This is data parallelism: the other operands move.
    #[track_caller]
    pub fn keep_sharded(self, dim: isize, axis: &str) -> Tensor {
        op("keep_sharded", &[self], || self.pin(axis, Some(self.locate(dim)?.0), true))
    }

    /// The same values, whole on each rank along the mesh axis named `axis`.
    #[track_caller]
    pub fn replicate(self, axis: &str) -> Tensor {
        op("replicate", &[self], || self.pin(axis, None, false))
    }

    /// The same values, lying as `placement` says on every axis.
    #[track_caller]
    pub fn place(self, placement: impl Into<Placement>) -> Tensor {
        let placement = placement.into();
        op("place", &[self], || {
            let layout = self.resolve(&placement)?;
            self.derive(
                Op::Relabel { from: layout.clone(), to: layout, kind: Relabel::Place },
                self.extents()?,
            )
        })
    }

    /// This rank's shard of the tensor, once that lies as `placement` says.
    ///
    /// Whatever is computed from a shard is *local*: each rank has its own values, and perhaps its own shape,
    /// and only explicit collectives such as [`all_reduce`](Tensor::all_reduce) move it. A local tensor leaves
    /// a step through [`global`](Tensor::global).
    #[track_caller]
    pub fn local(self, placement: impl Into<Placement>) -> Tensor {
        let placement = placement.into();
        op("local", &[self], || {
            let layout = self.resolve(&placement)?;
            let is_partial = layout.placements().iter().any(|entry| matches!(entry.0, OnAxis::Only(_)));
            ensure!(!is_partial, "the ranks outside a sub-mesh have no shard");
            self.shard_in(layout, Relabel::ToLocal)
        })
    }

    /// The tensor of `shape` that the ranks' local tensors make, if they lie as `placement` says.
    /// Along an axis that it does not name, the ops must show that the ranks have equal values, as an
    /// [`all_reduce`](Tensor::all_reduce) does. Anything else is an error.
    #[track_caller]
    pub fn global(self, shape: impl Into<Shape>, placement: impl Into<Placement>) -> Tensor {
        let (shape, placement) = (shape.into(), placement.into());
        op("global", &[self], || {
            let shape = shape.exprs()?;
            let varies = shape.iter().any(|extent| extent.uses(|var| var.role == Role::Coord));
            ensure!(!varies, "a global shape must be the same on all ranks");
            let layout = placement.resolve(shape.len(), self.element()?, &mesh()?)?;
            self.part_of(shape, layout, Relabel::ToGlobal)
        })
    }

    /// The reduction of the local tensors along `axis`, on each of those ranks.
    #[track_caller]
    pub fn all_reduce(self, reduce: Reduce, axis: &str) -> Tensor {
        op("all_reduce", &[self], || {
            self.pending(reduce, axis)?.shard_in(Layout::default(), Relabel::Collective)
        })
    }

    /// This rank's chunk along `dim` of the reduction of the local tensors along `axis`.
    #[track_caller]
    pub fn reduce_scatter(self, reduce: Reduce, dim: isize, axis: &str) -> Tensor {
        op("reduce_scatter", &[self], || self.pending(reduce, axis)?.chunk(dim, axis))
    }

    /// The local tensors along `axis`, joined along `dim`. They must be equally long there, or be the chunks
    /// that `axis` cut.
    #[track_caller]
    pub fn all_gather(self, dim: isize, axis: &str) -> Tensor {
        op("all_gather", &[self], || self.joined(dim, axis)?.shard_in(Layout::default(), Relabel::Collective))
    }

    /// This rank's chunk along `cut` of what [`all_gather`](Tensor::all_gather) along `join` would give.
    #[track_caller]
    pub fn all_to_all(self, join: isize, cut: isize, axis: &str) -> Tensor {
        op("all_to_all", &[self], || self.joined(join, axis)?.chunk(cut, axis))
    }

    /// An all-to-all of as many rows as the data says. Of these local pieces `[ranks, rows, ..]`, the first `sent[r]` rows of
    /// piece `r` go to rank `r` along `axis`. Piece `r` of the result has the `received[r]` rows from there, and then zeros.
    ///
    /// The counts stay on the device, and those of both ends must agree. Plans are priced as if the `usual` share of
    /// the rows were sent. NCCL cannot read the counts, and carries all.
    #[track_caller]
    pub fn all_to_all_rows(self, [sent, received]: [Tensor; 2], usual: f64, axis: &str) -> Tensor {
        op("all_to_all_rows", &[self, sent, received], || {
            let (mesh, shape) = (mesh()?, self.extents()?);
            let axis = mesh.axis(axis).map_err(Error::new)?;
            let ranks = [Expr::from(mesh.sizes()[axis])];
            let is_alike = |rows: &Expr| !uses_coordinate(rows, axis);
            ensure!(
                shape.len() >= 2
                    && shape[..1] == ranks
                    && is_alike(&shape[1])
                    && shape[2..].iter().all(|len| len.known().is_some()),
                "it needs a piece for each of {} ranks, with equally many rows of a fixed shape",
                mesh.sizes()[axis]
            );
            ensure!(
                sent.extents()? == ranks && received.extents()? == ranks,
                "both counts need the shape {}",
                show_shape(&ranks)
            );
            self.routed(
                [sent, received].map(|counts| counts.checked_count(self.dim(1))),
                axis,
                Share::new(usual),
            )
        })
    }

    fn routed(self, [sent, received]: [Tensor; 2], axis: usize, usual: Share) -> Result<Tensor> {
        let shape = self.extents()?;
        let counts = Tensor::cat([sent, received], 0) * volume(&shape[2..]);
        let sources = (0..shape.len()).map(|dim| (dim == 0).then_some(0)).collect();
        let is_live = self.positions(1)?.lt(received.arrange(sources, shape.clone())?);
        let pieces =
            is_live.select(node(Op::Route { axis, usual }, &[self, counts], shape, self.element()?)?, false);
        pieces.marked(&[self], move |gradient| Ok(vec![gradient.routed([received, sent], axis, usual)?]))
    }

    fn pin(self, axis: &str, dim: Option<usize>, lasts: bool) -> Result<Tensor> {
        self.derive(Op::Place { axis: axis.into(), dim, lasts }, self.extents()?)
    }

    fn resolve(self, placement: &Placement) -> Result<Layout> {
        placement.resolve(self.extents()?.len(), self.element()?, &mesh()?)
    }

    fn shard_in(self, layout: Layout, kind: Relabel) -> Result<Tensor> {
        let (mesh, mut shape) = (mesh()?, self.extents()?);
        for &(placement, axis) in layout.placements() {
            if let OnAxis::Shard(dim) = placement {
                let len = Cut::new(&shape[dim], &mesh, axis).len;
                let whole = std::mem::replace(&mut shape[dim], len);
                with(|tracer| {
                    tracer.cut_extents.push(whole);
                    Ok(())
                })?;
            }
        }
        self.derive(Op::Relabel { from: layout, to: Layout::default(), kind }, shape)
    }

    fn part_of(self, shape: Vec<Expr>, layout: Layout, kind: Relabel) -> Result<Tensor> {
        let shard = layout.local_shape(&shape, &mesh()?);
        ensure!(shard == self.extents()?, "the shards of {} are {}", show_shape(&shape), show_shape(&shard));
        self.derive(Op::Relabel { from: Layout::default(), to: layout, kind }, shape)
    }

    fn chunk(self, dim: isize, axis: &str) -> Result<Tensor> {
        let layout = self.resolve(&Placement::new().shard(self.locate(dim)?.0, axis))?;
        self.shard_in(layout, Relabel::Collective)
    }

    fn pending(self, reduce: Reduce, axis: &str) -> Result<Tensor> {
        let layout = self.resolve(&Placement::new().pending(reduce, axis))?;
        self.among(self.extents()?, layout, axis)
    }

    fn joined(self, dim: isize, name: &str) -> Result<Tensor> {
        let (mesh, (dim, len)) = (mesh()?, self.locate(dim)?);
        let axis = mesh.axis(name).map_err(Error::new)?;
        let mut wholes = with(|tracer| Ok(tracer.cut_extents.clone()))?.into_iter().rev();
        let whole = match uses_coordinate(&len, axis) {
            true => wholes.find(|whole| Cut::new(whole, &mesh, axis).len == len),
            false => Some(&len * mesh.sizes()[axis]),
        };
        let uneven = || Error::new(format!("the lengths {} are no chunks of `{name}`", show_size(&len)));
        let shape = self.extents_with(dim, [whole.ok_or_else(uneven)?])?;
        self.among(shape, self.resolve(&Placement::new().shard(dim, name))?, name)
    }

    /// The tensor that the local tensors along one axis make.
    fn among(self, shape: Vec<Expr>, layout: Layout, name: &str) -> Result<Tensor> {
        let axis = mesh()?.axis(name).map_err(Error::new)?;
        ensure!(
            !shape.iter().any(|extent| uses_coordinate(extent, axis)),
            "the shapes differ along `{name}`"
        );
        self.part_of(shape, layout, Relabel::Collective)
    }
}

impl Dim {
    /// This rank's coordinate along the mesh axis named `axis`. A tensor that depends on it is
    /// [local](Tensor::local).
    #[track_caller]
    pub fn coordinate(axis: &str) -> Dim {
        let coordinate =
            || mesh().and_then(|mesh| Dim::new(mesh.coord(mesh.axis(axis).map_err(Error::new)?)));
        record("coordinate", &[], coordinate).unwrap_or(Dim::FAILED)
    }
}

fn mesh() -> Result<Mesh> {
    with(|tracer| Ok(tracer.mesh.clone()))
}
