//! What the instructions of one run of a program share.

use std::sync::OnceLock;

use shardstep_sharding::{Expr, Role};

use super::{
    cores::Cores,
    element::Element,
    grid::Grid,
    memory::{Elements, Span},
};
use crate::{
    error::{Error, Result},
    ir::{kernel::BufferId, local::Window, program::Strided},
};

/// The buffers and sizes of one run.
pub(super) struct Frame<'a> {
    pub buffers: Vec<Span<'a>>,
    /// Those from the data are 0 until they are set.
    pub sizes: Vec<i64>,
    pub cores: &'a Cores,
    /// The first fault. The run goes on after one, so that other ranks are not left waiting.
    pub fault: OnceLock<usize>,
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn span(&self, buffer: BufferId) -> Result<Span<'a>> {
        self.buffers.get(buffer).copied().ok_or_else(|| Error::internal(format!("no buffer {buffer}")))
    }

    #[inline]
    pub fn elements<E: Element>(&self, buffer: BufferId) -> Result<Elements<'a, E>> {
        self.span(buffer)?.elements()
    }

    /// The value of an expression over sizes.
    pub fn eval(&self, expr: &Expr) -> Result<i64> {
        if let Some(value) = expr.known() {
            return Ok(value);
        }
        if expr.uses(|var| var.role != Role::Size || var.id >= self.sizes.len()) {
            return Err(Error::internal(format!("{expr} has a variable with no value")));
        }
        Ok(expr.eval(&|var| self.sizes[var.id]))
    }

    pub fn extent(&self, expr: &Expr) -> Result<usize> {
        Ok(usize::try_from(self.eval(expr)?).unwrap_or(0))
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
                self.fault.get_or_init(|| fault);
                return None;
            }
            index.checked_sub(start).filter(|local| (0..len).contains(local))
        })
    }
}
