//! A user's elements in host memory, on their way to the device.

use std::{borrow::Cow, slice};

use ndarray::{ArrayRef, Dimension};

use crate::{
    backend::executor::Block,
    boxes::{self, Position, dense_strides},
    dtype::DType,
    element::Element,
    error::Result,
    runtime::pools::pool::Pool,
};

/// Row-major elements in host memory.
pub struct Host<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [usize],
    bytes: Cow<'a, [u8]>,
}

impl<'a> Host<'a> {
    pub(crate) fn new<T: Element, D: Dimension>(array: &'a ArrayRef<T, D>) -> Self {
        let packed = || T::as_bytes(&array.iter().copied().collect::<Vec<_>>()).to_vec().into();
        let bytes = array.as_slice().map_or_else(packed, |values| T::as_bytes(values).into());
        Host { dtype: T::DTYPE, shape: array.shape(), bytes }
    }

    pub(crate) fn number<T: Element>(value: &'a T) -> Self {
        Host { dtype: T::DTYPE, shape: &[], bytes: T::as_bytes(slice::from_ref(value)).into() }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Copies the elements to `block`, where they lie with `strides`.
    pub(crate) fn write(&self, pool: &Pool, block: &Block, strides: &[usize]) -> Result {
        let dense = dense_strides(self.shape);
        let runs =
            boxes::runs(self.shape, self.dtype.bytes(), Position::origin(&dense), Position::origin(strides));
        let Some(end) = runs.last().map(boxes::end) else { return Ok(()) };
        pool.copied_bytes.update(|bytes| bytes + self.bytes.len() as u64);
        if end == self.bytes.len() {
            return pool.executor.write(block, 0, &self.bytes);
        }
        let mut padded = vec![0; end];
        boxes::copy(&runs, &self.bytes, &mut padded);
        pool.executor.write(block, 0, &padded)
    }
}
