//! Ops that read or write along one dimension, with an index for each element.

use shardstep_sharding::Expr;

use super::{
    elementwise::numeric,
    operand::{common_shape, common_type},
};
use crate::{
    error::Result,
    ir::graph::op::Op,
    trace::{
        build::{node, op},
        handle::Tensor,
    },
};

impl Tensor {
    /// For each element of `index`, the one of this tensor that has its place, but the position which it names along `dim`.
    /// The other dimensions of both must be equal, or 1 in either. An index that is negative or too large fails the call.
    #[track_caller]
    pub fn gather(self, dim: isize, index: Tensor) -> Tensor {
        op("gather", &[self, index], || {
            let (dim, extent) = self.locate(dim)?;
            let mut shape = self.index_shape(dim, index)?;
            let index = index.indices()?.expand(&shape)?;
            shape[dim] = extent;
            node(Op::Take { dim }, &[self.expand(&shape)?, index], index.extents()?, self.element()?)
        })
    }

    /// This tensor with each of `values` added where [`gather`](Tensor::gather) would read for that element of `index`.
    /// The index and the values broadcast to this tensor's other dimensions. Repeated indices add up, in order.
    #[track_caller]
    pub fn scatter_add(self, dim: isize, index: Tensor, values: Tensor) -> Tensor {
        op("scatter_add", &[self, index, values], || {
            let dim = self.locate(dim)?.0;
            let [index, values] = self.spread(dim, index, values)?;
            self.added_at(dim, index, values)
        })
    }

    /// As [`scatter_add`](Tensor::scatter_add), but the values replace this tensor's elements, and take their type. Of those
    /// with one index the last stays, and only that gets a gradient. When the result replaces a `&mut` argument, only those
    /// elements are written.
    #[track_caller]
    pub fn scatter(self, dim: isize, index: Tensor, values: Tensor) -> Tensor {
        op("scatter", &[self, index, values], || {
            let (dim, dtype) = (self.locate(dim)?.0, self.element()?);
            let [index, values] = self.spread(dim, index, values.cast(dtype))?;
            node(Op::Scatter { dim, adds: false }, &[self, index, values], self.extents()?, dtype)
        })
    }

    /// That of `index`, once it and this tensor have broadcast in all dimensions but `dim`.
    fn index_shape(self, dim: usize, index: Tensor) -> Result<Vec<Expr>> {
        let shape = index.extents()?;
        ensure!(shape.len() == self.extents()?.len(), "the index must have as many dimensions as the tensor");
        common_shape(&self.extents_with(dim, [shape[dim].clone()])?, &shape)
    }

    /// The `index` and the `values` of a scatter, with all their elements.
    fn spread(self, dim: usize, index: Tensor, values: Tensor) -> Result<[Tensor; 2]> {
        let shape = self.index_shape(dim, index)?;
        let index = index.indices()?.expand(&shape)?;
        self.extent_of_part(index, dim)?;
        Ok([index, values.expand(&shape)?])
    }

    /// [`Op::Scatter`] in the common type of this tensor and `values`.
    pub(crate) fn added_at(self, dim: usize, index: Tensor, values: Tensor) -> Result<Tensor> {
        let dtype = numeric(common_type(&[self, values])?)?;
        let inputs = [self.cast(dtype.widened()), index.indices()?, values.cast(dtype.widened())];
        Ok(node(Op::Scatter { dim, adds: true }, &inputs, self.extents()?, dtype.widened())?.cast(dtype))
    }
}
