//! Ops whose results have sizes that the data gives.

use shardstep_sharding::Expr;

use super::operand::common_shape;
use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::{
        graph::op::Op,
        size::{Size, Symbol},
    },
    trace::{
        build::{composite, node, show_shape},
        dim::Dim,
        handle::Tensor,
        record::{record, with},
    },
};

/// Longer running counts are made of runs of this length, which are independent.
const RUN: usize = 1024;

impl Tensor {
    /// This integer, which has no dimensions, as a size. It stays on the device, and one graph serves all its values.
    ///
    /// The range of `size` needs an end. A value outside it fails the call with
    /// [`out_of_range`](Error::out_of_range), so each call waits for the step to end.
    #[track_caller]
    pub fn to_size(self, size: &Size) -> Dim {
        let convert = || {
            ensure!(self.extents()?.is_empty(), "it needs one integer, such as a sum");
            Dim::new(self.indices()?.stated_size(size.0.clone())?)
        };
        record("to_size", &[self], convert).unwrap_or(Dim::FAILED)
    }

    /// The `i64` positions `[count, dimensions]` of the elements that are not zero, in row-major order.
    ///
    /// Buffers have room for all elements, or for the end of a tighter `bound`, which is checked as in
    /// [`to_size`](Tensor::to_size). One tensor and bound always give the same size.
    #[track_caller]
    pub fn nonzero(self, bound: Option<&Size>) -> Tensor {
        composite("nonzero", &[self], || {
            let shape = self.extents()?;
            let flat = self.cast(DType::Bool).flat()?.chosen(bound)?.unsqueeze(1);
            let digit = |dim: usize| {
                let above = flat / Dim::new(shape[dim + 1..].iter().product())?;
                let extent = Dim::new(shape[dim].clone())?;
                Ok(above - above / extent * extent)
            };
            let digits = (0..shape.len()).map(digit).collect::<Result<Vec<_>>>()?;
            Ok(if digits.is_empty() { flat.narrow(1, 0, 0) } else { Tensor::cat(digits, 1) })
        })
    }

    /// The elements where the bool `mask` is true, as a list in row-major order. The two broadcast.
    /// `bound` is as in [`nonzero`](Tensor::nonzero).
    #[track_caller]
    pub fn masked_select(self, mask: Tensor, bound: Option<&Size>) -> Tensor {
        composite("masked_select", &[self, mask], || {
            let shape = common_shape(&self.extents()?, &mask.extents()?)?;
            Ok(self.expand(&shape)?.flat()?.take(0, mask.expand(&shape)?.flat()?.chosen(bound)?))
        })
    }

    /// The positions of `dim` where the 1-d bool `mask` is true, in order. `bound` is as in
    /// [`nonzero`](Tensor::nonzero).
    #[track_caller]
    pub fn filter(self, dim: isize, mask: Tensor, bound: Option<&Size>) -> Tensor {
        composite("filter", &[self, mask], || {
            let shape = [self.locate(dim)?.1];
            ensure!(mask.extents()? == shape, "the mask must have the shape {}", show_shape(&shape));
            Ok(self.take(dim, mask.chosen(bound)?))
        })
    }

    pub(super) fn flat(self) -> Result<Tensor> {
        self.regroup(vec![self.extents()?.iter().product()])
    }

    /// This list in rows of `len`, with zeros after its end.
    pub(super) fn in_runs(self, len: usize) -> Result<Tensor> {
        let runs = self.locate(0)?.1.div_ceil(len);
        self.derive(Op::Pad { dim: 0, before: 0.into() }, vec![&runs * len])?.regroup(vec![runs, len.into()])
    }

    /// The first `len` elements in row-major order, which the caller knows to be there.
    pub(super) fn first(self, len: Expr) -> Result<Tensor> {
        self.flat()?.derive(Op::Slice { dim: 0, start: 0.into(), step: 1 }, vec![len])
    }

    /// For each of this list of bools, how many up to it are true.
    pub(super) fn running_counts(self) -> Result<Tensor> {
        let extent = self.locate(0)?.1;
        if extent.bound() <= RUN {
            return Ok(self.cumsum(0));
        }
        let runs = self.in_runs(RUN)?;
        let totals = runs.sum(1);
        (runs.cumsum(1) + (totals.cumsum(0) - totals).unsqueeze(1)).first(extent)
    }

    /// The positions at which this list of bools is true.
    fn chosen(self, bound: Option<&Size>) -> Result<Tensor> {
        let (dtype, extent) = (self.element()?, self.locate(0)?.1);
        ensure!(dtype == DType::Bool, "the mask must be bools, not {dtype}");
        let counts = self.running_counts()?;
        let (total, most) = (self.sum(..), extent.bound().min(Symbol::UNBOUNDED));
        let count = match bound.map(|size| size.0.clone()) {
            Some(stated) if stated.min > 0 || stated.max.is_some_and(|max| max < most) => {
                total.stated_size(Symbol { max: stated.max.or(Some(most)), ..stated })?
            }
            given => {
                ensure!(extent.bound() < Symbol::UNBOUNDED, "so long a mask needs a bound");
                let symbol = given.unwrap_or(Size::new("count", ..).0);
                let symbol =
                    Symbol { max: Some(most), hint: symbol.hint.map(|hint| hint.min(most)), ..symbol };
                with(|tracer| tracer.set_size(total, symbol, false))?
            }
        };
        let room = count.bound().max(1);
        let positions = (self & counts.le(room)).select(self.positions(0)?, 0);
        let list = Tensor::zeros([room], DType::I64).index_add(0, counts.clamp(1, room) - 1, positions);
        node(Op::Selection, &[list, counts], vec![count], DType::I64)
    }

    /// The size that this `i64` gives, where only the user says what its range is.
    fn stated_size(self, symbol: Symbol) -> Result<Expr> {
        symbol.check()?;
        let max =
            symbol.max.ok_or_else(|| Error::new(format!("the range of `{}` needs an end", symbol.name)))?;
        let is_valid = self.ge(symbol.min) & self.le(max);
        let are_valid =
            with(|tracer| Ok(tracer.data_sizes.are_valid))?.map_or(is_valid, |others| others & is_valid);
        with(|tracer| {
            tracer.data_sizes.are_valid = Some(are_valid);
            tracer.set_size(self, symbol, true)
        })
    }
}
