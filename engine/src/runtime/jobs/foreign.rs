//! Memory that shardstep shares with other code: the user's own as a shard, and a shard's address.

use std::{ffi::c_void, rc::Rc};

use super::job::Job;
use crate::{
    element::Element,
    error::{Error, Result},
    runtime::arrays::array::{Array, ShardWindow, placed},
    trace::placement::Placement,
};

impl Job {
    /// An array of `shape` whose shard on this rank lies at `pointer`, with `strides` counted in elements.
    /// The memory is the GPU's in a job on GPUs, and the host's in one on the CPU.
    ///
    /// Steps use it in place if it lies as a shard of their own would: row-major, as large as the largest
    /// shard and, on a GPU, at a multiple of 256 bytes. Otherwise a call copies it in, and an update out.
    ///
    /// # Safety
    /// The memory from `pointer` to the last element must be valid and initialised until the array has been
    /// dropped and [`Job::wait`] has returned. Other code may use it only between `Job::wait` and the next use
    /// of the array, or on the stream of [`Pool::on_stream`](crate::Pool::on_stream). An array that a call
    /// updates must share no element with its other arguments.
    pub unsafe fn wrap<T: Element>(
        &self,
        pointer: *mut T,
        strides: &[usize],
        shape: &[usize],
        placement: impl Into<Placement>,
    ) -> Result<Array> {
        let pool = &self.pool;
        pool.check_can_run()?;
        let form = placed(pool, T::DTYPE, shape, &placement.into())?;
        let extents = &form.region.extents;
        let refuse = |why: &str| {
            Error::new(format!(
                "cannot wrap a shard of shape {extents:?} with strides {strides:?} at {pointer:?}: {why}"
            ))
        };
        let bytes = span(extents, strides, size_of::<T>()).map_err(refuse)?;
        if bytes == 0 {
            return Array::allocate(pool, Rc::new(form), "`wrap`");
        }
        if pointer.is_null() || !pointer.is_aligned() {
            return Err(refuse("the pointer is null, or not aligned for its type"));
        }
        // SAFETY: the caller vouches for the range.
        let block =
            unsafe { pool.executor.wrap(pointer.cast(), bytes) }.map_err(|e| refuse(&e.to_string()))?;
        let is_in_place = form.has_strides(strides) && bytes == form.storage.bytes && block.is_aligned();
        let window = (!is_in_place).then(|| ShardWindow { offset: 0, strides: strides.into() });
        Ok(Array { window, ..Array::new(pool, Rc::new(form), Some(block)) })
    }
}

impl Array {
    /// The address of this rank's shard on its device, which stays the same while the array lives.
    ///
    /// Use it only between [`Job::wait`] and the array's next use, or on the stream of
    /// [`Pool::on_stream`](crate::Pool::on_stream).
    pub fn pointer(&self) -> Result<*mut c_void> {
        // Its values may change now.
        self.claim.set(None);
        Ok(self.block()?.pointer().wrapping_byte_add(self.position().offset * self.dtype().bytes()))
    }

    /// How many elements apart the neighbours along each dimension of this rank's shard are.
    pub fn strides(&self) -> &[usize] {
        self.position().strides
    }
}

/// The bytes from the first element to the end of the last.
fn span(extents: &[usize], strides: &[usize], width: usize) -> Result<usize, &'static str> {
    if strides.len() != extents.len() {
        return Err("each dimension needs one stride");
    }
    if extents.contains(&0) {
        return Ok(0);
    }
    let mut dims: Vec<_> = strides.iter().zip(extents).filter(|(_, extent)| **extent > 1).collect();
    dims.sort();
    let elements = dims.into_iter().try_fold(1, |inner: usize, (&stride, &extent)| match stride < inner {
        true => Err("its elements overlap"),
        false => Ok(stride.saturating_mul(extent - 1).saturating_add(inner)),
    })?;
    elements.checked_mul(width).filter(|&bytes| bytes <= isize::MAX as usize).ok_or("it is too large")
}
