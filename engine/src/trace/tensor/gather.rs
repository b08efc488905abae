//! Ops that read or write along one dimension, with an index for each element.

use super::{elementwise::numeric, operand::common_type};
use crate::{
    dtype::DType,
    error::Result,
    ir::graph::op::Op,
    trace::{
        build::{composite, node, op},
        handle::Tensor,
    },
};

impl Tensor {
    /// For each element of `index`, the one of this tensor that has its place, but the position which it names along `dim`.
    /// The other dimensions of both must be equal. An index that is negative or too large fails the call.
    #[track_caller]
    pub fn gather(self, dim: isize, index: Tensor) -> Tensor {
        op("gather", &[self, index], || {
            let dim = self.locate(dim)?.0;
            self.extent_of_part(index, dim)?;
            node(Op::Take { dim }, &[self, index.indices()?], index.extents()?, self.element()?)
        })
    }

    /// This tensor with each of `values` added where [`gather`](Tensor::gather) would read for that element of `index`.
    /// The values broadcast to the index. Repeated indices add up, in order.
    #[track_caller]
    pub fn scatter_add(self, dim: isize, index: Tensor, values: Tensor) -> Tensor {
        op("scatter_add", &[self, index, values], || {
            let dim = self.locate(dim)?.0;
            self.extent_of_part(index, dim)?;
            self.added_at(dim, index, values.expand(&index.extents()?)?)
        })
    }

    /// As [`scatter_add`](Tensor::scatter_add), but the values replace this tensor's elements, and take their type. Of those
    /// with one index the last stays, and only that gets a gradient.
    #[track_caller]
    pub fn scatter(self, dim: isize, index: Tensor, values: Tensor) -> Tensor {
        composite("scatter", &[self, index, values], || {
            let at = self.locate(dim)?.0;
            self.extent_of_part(index, at)?;
            let (sorted, sources) = index.indices()?.sorted(dim, false)?;
            let is_last = sorted.ne(sorted.shift(dim, -1)) | sorted.positions(at)?.eq(index.dim(dim) - 1);
            // They count from 1, and 0 stands for none.
            let winners = Tensor::zeros(self.shape(), DType::I64).scatter_add(
                dim,
                sorted,
                is_last.select(sources + 1, 0),
            );
            let values = values.cast(self.element()?).expand(&index.extents()?)?;
            Ok(winners.gt(0).select(values.pad(dim, 1, 0).gather(dim, winners), self))
        })
    }

    /// [`Op::ScatterAdd`] in the common type of this tensor and `values`.
    pub(crate) fn added_at(self, dim: usize, index: Tensor, values: Tensor) -> Result<Tensor> {
        let dtype = numeric(common_type(&[self, values])?)?;
        let inputs = [self.cast(dtype.widened()), index.indices()?, values.cast(dtype.widened())];
        Ok(node(Op::ScatterAdd { dim }, &inputs, self.extents()?, dtype.widened())?.cast(dtype))
    }
}
