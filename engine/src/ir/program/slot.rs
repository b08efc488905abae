//! Load slots. A slot is a nest that stands for an operand of a matmul or of attention. A GPU computes its elements where
//! it would have loaded them, so its buffer has no memory there. The CPU runs it first.

use std::cmp::Reverse;

use shardstep_sharding::Expr;

use crate::ir::{
    kernel::{Access, Axis, BufferId, Def, Nest, ValueId},
    size::is_multiple,
};

/// A nest that only fills one buffer, in such a way that each address names its point.
pub(crate) struct Slot<'a> {
    pub nest: &'a Nest,
    pub buffer: BufferId,
    pub value: ValueId,
    /// Each with its stride in the buffer, from the largest to 1.
    pub axes: Vec<(&'a Axis, usize)>,
}

impl<'a> Slot<'a> {
    /// `None` unless the buffer's rows are made of aligned packs of `pack` elements.
    pub fn of(nest: &'a Nest, pack: usize) -> Option<Self> {
        let [(Access { buffer, at }, value)] = &nest.stores[..] else { return None };
        let with_stride = |axis: &'a Axis| Some((axis, usize::try_from(at.stride(&axis.var)?).ok()?));
        let mut axes: Vec<_> = nest.outer.iter().map(with_stride).collect::<Option<_>>()?;
        axes.sort_by_key(|&(_, stride)| Reverse(stride));
        let (&(last, 1), rest) = axes.split_last()? else { return None };
        let is_nested =
            axes.windows(2).all(|pair| pair[0].1 >= pair[1].0.extent.bound().saturating_mul(pair[1].1));
        let suits = is_nested
            && *at == axes.iter().map(|&(axis, stride)| Expr::from(axis.var) * stride).sum::<Expr>()
            && is_multiple(&last.extent, pack)
            && rest.iter().all(|(_, stride)| stride.is_multiple_of(pack))
            && nest.inner.is_empty()
            && nest.reductions().next().is_none()
            && nest.vector().is_none();
        suits.then_some(Slot { nest, buffer: *buffer, value: *value, axes })
    }

    /// The contiguous axis.
    pub fn row(&self) -> &'a Axis {
        self.axes[self.axes.len() - 1].0
    }

    /// Whether it only looks rows up, and each line of a matrix in it lies within one of those, at a multiple of `pack`.
    /// Such a line can be copied from the table. The lines are `width` long, and `pitch` apart from `start` on.
    pub fn finds_lines(&self, start: &Expr, pitch: usize, width: usize, pack: usize) -> bool {
        let Def::Lookup { table, stride, index, .. } = &self.nest.values[self.value].def else {
            return false;
        };
        let (mut run, mut rest) = (1, table.at.clone());
        for &(axis, step) in self.axes.iter().rev() {
            let continues = step == run && table.at.stride(&axis.var) == Some(step as i64);
            if !continues || axis.extent.known().is_none() || self.nest.varying(axis)[*index] {
                break;
            }
            (run, rest) = (run * axis.extent.bound(), rest - Expr::from(axis.var) * step);
        }
        let (constants, moving): (Vec<_>, Vec<_>) =
            start.terms().iter().partition(|term| term.atoms.is_empty());
        let steps = moving.iter().map(|term| term.scale.unsigned_abs() as usize);
        let outer = self.axes.iter().map(|&(_, step)| step).filter(|&step| step >= run);
        let period = steps.chain(outer).chain([pitch]).fold(run, greatest_common_divisor);
        let offset = constants.iter().map(|term| term.scale).sum::<i64>().rem_euclid(period as i64) as usize;
        offset + width <= period && stride.is_multiple_of(pack) && is_multiple(&rest, pack)
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
