//! Sorting, as that of pairs of integers: a key that keeps the order of the elements, and what goes with it.

use super::{elementwise::map, order::Order};
use crate::{
    dtype::DType,
    error::Result,
    ir::{
        graph::{op::Op, scalar::MapOp},
        size::Size,
    },
    trace::{
        build::{composite, variable},
        handle::Tensor,
        record::{record, scope},
    },
};

impl Tensor {
    /// The elements in rising order along `dim`, with NaN last. [`topk`](Tensor::topk) gives the falling order.
    /// If that dimension is split, it stays so, and the ranks merge their shards in pairs.
    #[track_caller]
    pub fn sort(self, dim: isize) -> Tensor {
        composite("sort", &[self], || Ok(self.sorted(dim, false)?.0))
    }

    /// The `i64` position that each element of [`sort`](Tensor::sort) comes from. Equal elements keep their order.
    #[track_caller]
    pub fn argsort(self, dim: isize) -> Tensor {
        composite("argsort", &[self], || Ok(self.sorted(dim, false)?.1))
    }

    /// The distinct elements as a rising list, and in this tensor's shape the `i64` position of each element in that list.
    /// Every NaN is distinct. `bound` is as in [`nonzero`](Tensor::nonzero).
    #[track_caller]
    pub fn unique(self, bound: Option<&Size>) -> (Tensor, Tensor) {
        let unique = || {
            let (sorted, sources) = self.flat()?.sorted(0, false)?;
            let is_new = sorted.ne(sorted.shift(0, 1)) | sorted.positions(0)?.eq(0);
            let places = (is_new.running_counts()? - 1).moved_to(0, sources)?.regroup(self.extents()?)?;
            Ok((variable(|| Ok(sorted.filter(0, is_new, bound)))?, places))
        };
        record("unique", &[self], || scope("unique", unique)).unwrap_or((Tensor::FAILED, Tensor::FAILED))
    }

    /// The sorted elements, and the position that each comes from.
    pub(super) fn sorted(self, dim: isize, is_falling: bool) -> Result<(Tensor, Tensor)> {
        let (dtype, at) = (self.element()?, self.locate(dim)?.0);
        let turned = |keys: Tensor| if is_falling { !keys } else { keys };
        let (keys, positions) = (turned(self.keys(Order::Falling)?), self.positions(at)?);
        if !dtype.is_float() {
            let (keys, sources) = sort_pairs(keys, positions, dim)?;
            return Ok((turned(keys).cast(dtype), sources));
        }
        // A key has no sign for a zero, so that goes with the position.
        let (keys, ties) = sort_pairs(keys, positions * 2 + self.bits()?.lt(0).cast(DType::I64), dim)?;
        let sign = (ties & 1).shift_bits(MapOp::Shl, 8 * dtype.widened().bytes() as i64 - 1)?;
        let (values, sources) = ((turned(keys).abs() | sign).as_floats(dtype)?, ties / 2);
        Ok((values.marked(&[self], move |g| Ok(vec![g.moved_to(dim, sources)?]))?, sources))
    }

    /// Each element at the position along `dim` that `places` gives it. Those must be distinct.
    fn moved_to(self, dim: isize, places: Tensor) -> Result<Tensor> {
        let dtype = self.element()?;
        if !dtype.is_float() {
            return Ok(sort_pairs(places, self, dim)?.1);
        }
        let moved = sort_pairs(places, self.bits()?.cast(DType::I64), dim)?.1.as_floats(dtype)?;
        moved.marked(&[self], move |g| Ok(vec![g.moved_to(dim, places.argsort(dim))?]))
    }

    /// The floats of `dtype` that have these [`bits`](Tensor::bits).
    fn as_floats(self, dtype: DType) -> Result<Tensor> {
        let bits = self.cast(if dtype == DType::F64 { DType::I64 } else { DType::I32 });
        Ok(map(MapOp::Bitcast, &[bits], dtype.widened())?.cast(dtype))
    }
}

/// Two tensors of `i64`, in the order along `dim` of the first, and where that has equal elements, of the second.
fn sort_pairs(keys: Tensor, ties: Tensor, dim: isize) -> Result<(Tensor, Tensor)> {
    let pairs = Tensor::stack([keys, ties].map(|part| part.transpose(dim, -1)), -1);
    let sorted = pairs.derive(Op::Sort, pairs.extents()?)?;
    Ok([0, 1].map(|part| sorted.narrow(-1, part, 1).squeeze(-1).transpose(dim, -1)).into())
}
