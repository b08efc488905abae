//! What communication and arithmetic cost.

use crate::{Expr, Mesh, Move, Step};

/// A time in femtoseconds. It is an integer so that all ranks make the same choices.
pub type Cost = u128;

/// An unbacked size without a hint is priced at this value, or at the nearest one in its range.
pub const DEFAULT_SIZE: usize = 1024;

/// The connection between the ranks along one mesh axis.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// The cost of any collective.
    pub latency: Cost,
    /// The cost of each byte that a rank sends.
    pub byte: Cost,
}

/// The prices by which plans are compared.
#[derive(Clone, Debug)]
pub struct Costs {
    /// One for each mesh axis.
    pub links: Vec<Link>,
    /// The cost of one arithmetic operation.
    pub operation: Cost,
    /// The value at which each unbacked size is priced.
    pub sizes: Vec<usize>,
}

impl Costs {
    /// Prices for GPUs in one host: 10 µs a collective, 100 GB/s, and 20 trillion operations a second.
    pub fn new(mesh: &Mesh, sizes: Vec<usize>) -> Costs {
        let link = Link { latency: 10_000_000_000, byte: 10_000 };
        Costs { links: vec![link; mesh.sizes().len()], operation: 50, sizes }
    }

    /// What `step` costs the rank with the largest shard. Reductions and gathers go round a ring.
    pub fn step(&self, step: &Step, shape: &[Expr], element_bytes: usize, mesh: &Mesh) -> Cost {
        let elements = self.count(&step.elements(shape, mesh));
        let (bytes, ranks) = (elements * element_bytes as u128, mesh.group_size(&step.axes) as u128);
        let sent = match step.action {
            Move::Slice(_) => return 0,
            Move::Unreduce(_) => return elements * self.operation,
            Move::AllGather(_) => (ranks - 1) * bytes,
            Move::AllReduce(_) => (2 * (ranks - 1) * bytes).div_ceil(ranks),
            Move::ReduceScatter(..) | Move::AllToAll { .. } => ((ranks - 1) * bytes).div_ceil(ranks),
        };
        let on_link = |&axis: &usize| self.links[axis].latency + self.links[axis].byte * sent;
        step.axes.iter().map(on_link).max().unwrap_or(0)
    }

    /// The value at which a count is priced.
    pub(crate) fn count(&self, count: &Expr) -> u128 {
        let size = |id: usize| i64::try_from(self.sizes[id]).unwrap_or(i64::MAX);
        u128::try_from(count.eval(&|var| size(var.id))).unwrap_or(0)
    }
}
