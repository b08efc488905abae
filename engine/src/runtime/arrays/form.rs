//! What an array is apart from its data, and where this rank's part of it lies.

use std::fmt;

use shardstep_sharding::{Expr, Layout, Mesh};

use crate::{
    backend::executor::Rows,
    boxes::{self, Position},
    dtype::DType,
    ir::local::storage,
    runtime::pools::pool::Pool,
};

/// How a shard lies in its block. It is the same on all ranks, but takes no bytes outside its sub-mesh.
pub(crate) struct Storage {
    pub strides: Vec<usize>,
    pub bytes: usize,
}

impl Storage {
    pub fn new(dtype: DType, shape: &[Expr], layout: &Layout, pool: &Pool) -> Self {
        let (strides, len) = storage(&layout.local_shape(shape, &pool.mesh));
        let len = if layout.is_absent(shape.len(), &pool.mesh, pool.rank()) { 0 } else { len };
        Storage { strides, bytes: len.saturating_mul(dtype.bytes()) }
    }

    pub fn position(&self) -> Position<'_> {
        Position::origin(&self.strides)
    }
}

/// The part of an array that one rank holds.
pub(crate) struct ShardRegion {
    pub starts: Vec<usize>,
    pub extents: Vec<usize>,
}

impl ShardRegion {
    pub fn new(shape: &[usize], layout: &Layout, mesh: &Mesh, rank: usize) -> Self {
        let (starts, extents) =
            layout.region(shape, mesh, rank).iter().map(|part| (part.start, part.len())).unzip();
        let is_absent = layout.is_absent(shape.len(), mesh, rank);
        ShardRegion { starts, extents: if is_absent { vec![0; shape.len()] } else { extents } }
    }
}

/// The type, shape and layout of an array, with what follows from them on this rank.
pub(crate) struct Form {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub layout: Layout,
    pub region: ShardRegion,
    pub storage: Storage,
}

impl Form {
    pub fn new(dtype: DType, shape: Vec<usize>, layout: Layout, pool: &Pool) -> Self {
        let extents: Vec<_> = shape.iter().map(|&extent| Expr::from(extent)).collect();
        let storage = Storage::new(dtype, &extents, &layout, pool);
        let region = ShardRegion::new(&shape, &layout, &pool.mesh, pool.rank());
        Form { dtype, shape, layout, region, storage }
    }

    /// The runs that move this rank's shard from one buffer to another.
    pub fn moves(&self, from: Position, to: Position) -> Vec<Rows> {
        boxes::runs(&self.region.extents, self.dtype.bytes(), from, to)
    }

    /// Whether this rank's shard lies as usual if it has these strides.
    pub fn has_strides(&self, strides: &[usize]) -> bool {
        (0..strides.len())
            .all(|dim| self.region.extents[dim] <= 1 || strides[dim] == self.storage.strides[dim])
    }

    /// The size of the whole array in bytes.
    pub fn global_bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.bytes(), |bytes, &extent| bytes.saturating_mul(extent))
    }

    pub fn describe(&self, mesh: &Mesh) -> String {
        describe(self.dtype, &self.shape, &self.layout, mesh)
    }
}

/// Text such as `f32[4, 8] (dim 0 over tp)`.
pub(crate) fn describe(dtype: DType, shape: &[impl fmt::Debug], layout: &Layout, mesh: &Mesh) -> String {
    format!("{dtype}{shape:?} ({})", layout.describe(mesh))
}
