//! What the threads of one kernel share.

use std::sync::OnceLock;

use shardstep_sharding::{Expr, Role};

use super::{
    cores::Cores,
    element::CpuElement,
    grid::Grid,
    memory::{Elements, Loan},
};
use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::{kernel::BufferId, local::Window, program::Strided},
};

/// The buffers and sizes of one run, as one kernel sees them.
pub(super) struct Frame<'a> {
    pub buffers: Loan<'a>,
    /// Those from the data are 0 until they are set.
    pub sizes: &'a [i64],
    pub cores: &'a Cores,
    /// The first fault, with its index. The run goes on after one, so that other ranks are not left waiting.
    pub fault: &'a OnceLock<(usize, i64)>,
}

/// The value of an expression over `sizes`.
#[inline]
pub(super) fn eval(expr: &Expr, sizes: &[i64]) -> Result<i64> {
    if let Some(value) = expr.known() {
        return Ok(value);
    }
    if expr.uses(|var| var.role != Role::Size || var.id >= sizes.len()) {
        return Err(Error::internal(format!("{expr} has a variable with no value")));
    }
    Ok(expr.eval(&|var| sizes[var.id]))
}

pub(super) fn extent(expr: &Expr, sizes: &[i64]) -> Result<usize> {
    Ok(usize::try_from(eval(expr, sizes)?).unwrap_or(0))
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn dtype(&self, buffer: BufferId) -> Result<DType> {
        self.buffers.dtype(buffer)
    }

    #[inline]
    pub fn elements<E: CpuElement>(&self, buffer: BufferId) -> Result<Elements<'a, E>> {
        self.buffers.elements(buffer)
    }

    pub fn eval(&self, expr: &Expr) -> Result<i64> {
        eval(expr, self.sizes)
    }

    pub fn extent(&self, expr: &Expr) -> Result<usize> {
        extent(expr, self.sizes)
    }

    pub fn shape(&self, shape: &[Expr]) -> Result<Vec<usize>> {
        shape.iter().map(|extent| self.extent(extent)).collect()
    }

    /// The addresses of `tensor` along its first dimensions, which have the extents `shape`.
    pub fn grid(&self, tensor: &Strided, shape: &[usize]) -> Result<Grid> {
        let strides = tensor.strides.iter().map(|&stride| stride as i64);
        Ok(Grid::new(self.eval(&tensor.offset)?, shape.iter().copied().zip(strides)))
    }

    /// A function from a global index to its place in `window`, which reports `fault` for a bad index.
    pub fn locate(&self, window: &Window, fault: usize) -> Result<impl Fn(i64) -> Option<i64>> {
        let (start, len, total) =
            (self.eval(&window.start)?, self.eval(&window.len)?, self.eval(&window.total)?);
        Ok(move |index: i64| {
            if !(0..total).contains(&index) {
                self.fault.get_or_init(|| (fault, index));
                return None;
            }
            index.checked_sub(start).filter(|local| (0..len).contains(local))
        })
    }
}
