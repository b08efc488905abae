//! Streams, events and asynchronous copies.

use std::{
    ffi::c_void,
    ptr,
    sync::atomic::{AtomicPtr, Ordering},
    thread,
    time::Duration,
};

use cudarc::driver::sys;

use crate::{
    Address, Error, Gpu, Result, Stopwatch,
    driver::call::{Status, check, driver, status},
    handle::Handle,
};

/// The largest row pitch that a two-dimensional copy takes.
const MAX_PITCH: usize = i32::MAX as usize;

/// A queue of work that never waits for the legacy stream. Dropping it lets its work finish.
pub struct Stream {
    gpu: Gpu,
    handle: Handle<sys::CUstream_st>,
    /// Where its work goes: to `handle`, or to a stream of the user's.
    target: AtomicPtr<sys::CUstream_st>,
}

impl Stream {
    /// An empty stream.
    pub fn new(gpu: &Gpu) -> Result<Stream> {
        gpu.bind()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: a context is bound.
        let handle = Handle::new(|out| unsafe { driver!(cuStreamCreate(out, flags)) })?;
        Ok(Stream { gpu: *gpu, target: handle.raw().into(), handle })
    }

    /// Sends all later work to the `CUstream` `target`, and gives the one that had it so far.
    ///
    /// # Safety
    /// The target must be a stream of this GPU's primary context, and last until it is replaced.
    /// Nothing orders later work after earlier work.
    pub unsafe fn redirect(&self, target: *mut c_void) -> *mut c_void {
        self.target.swap(target.cast(), Ordering::Relaxed).cast()
    }

    /// The GPU that it runs on.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// Binds its GPU to this thread, and gives the handle for a call into a library.
    pub fn bind(&self) -> Result<sys::CUstream> {
        self.gpu.bind().map(|()| self.target.load(Ordering::Relaxed))
    }

    /// Whether all its work has ended.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        readiness("cuStreamQuery", unsafe { status!(cuStreamQuery(self.bind()?)) }?)
    }

    /// Polls until all its work has ended, for at most `timeout`.
    pub fn finish(&self, timeout: Duration) -> Result {
        let stopwatch = Stopwatch::start();
        while !self.is_idle()? {
            if stopwatch.elapsed() > timeout {
                return Err(Error::Timeout(timeout));
            }
            thread::yield_now();
        }
        Ok(())
    }

    /// Makes `event` stand for the work enqueued so far.
    pub fn record(&self, event: &Event) -> Result {
        // SAFETY: both are alive.
        unsafe { driver!(cuEventRecord(event.handle.raw(), self.bind()?)) }
    }

    /// Makes later work on this stream wait for `event`. The host does not wait.
    pub fn follow(&self, event: &Event) -> Result {
        // SAFETY: both are alive.
        unsafe { driver!(cuStreamWaitEvent(self.bind()?, event.handle.raw(), 0)) }
    }

    /// Enqueues setting `bytes` bytes to `value`.
    ///
    /// # Safety
    /// The range must stay allocated until the work has ended.
    pub unsafe fn fill(&self, to: Address, value: u8, bytes: usize) -> Result {
        // SAFETY: the caller vouches for the range.
        if bytes == 0 { Ok(()) } else { unsafe { driver!(cuMemsetD8Async(to, value, bytes, self.bind()?)) } }
    }

    /// Enqueues a copy. Either end may be device memory or a [`crate::HostMemory`].
    ///
    /// # Safety
    /// The ranges must not overlap, and must stay allocated until the work has ended.
    pub unsafe fn copy(&self, from: Address, to: Address, bytes: usize) -> Result {
        // SAFETY: the caller vouches for the ranges.
        if bytes == 0 { Ok(()) } else { unsafe { driver!(cuMemcpyAsync(to, from, bytes, self.bind()?)) } }
    }

    /// Enqueues a copy of `rows` runs of `bytes` bytes. Each pair is an address and a row pitch.
    ///
    /// # Safety
    /// As for [`Stream::copy`], for every row.
    pub unsafe fn copy_rows(
        &self,
        from: (Address, usize),
        to: (Address, usize),
        bytes: usize,
        rows: usize,
    ) -> Result {
        if bytes == 0 || rows <= 1 || (from.1 == bytes && to.1 == bytes) {
            // SAFETY: the rows are adjacent.
            return unsafe { self.copy(from.0, to.0, bytes * rows) };
        }
        if ![from.1, to.1].iter().all(|pitch| (bytes..=MAX_PITCH).contains(pitch)) {
            let row = |(start, pitch): (Address, usize), row: usize| start + (row * pitch) as Address;
            // SAFETY: the caller vouches for each row.
            return (0..rows).try_for_each(|i| unsafe { self.copy(row(from, i), row(to, i), bytes) });
        }
        let copy = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcHost: ptr::null(),
            srcDevice: from.0,
            srcArray: ptr::null_mut(),
            srcPitch: from.1,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstHost: ptr::null_mut(),
            dstDevice: to.0,
            dstArray: ptr::null_mut(),
            dstPitch: to.1,
            WidthInBytes: bytes,
            Height: rows,
        };
        // SAFETY: the caller vouches for the rows.
        unsafe { driver!(cuMemcpy2DAsync_v2(&copy, self.bind()?)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let handle = self.handle.alias();
        // SAFETY: this is the handle's last use, and the driver lets pending work finish.
        self.gpu.release(move || unsafe { driver!(cuStreamDestroy_v2(handle.raw())) });
    }
}

/// A point in a stream's work.
pub struct Event {
    gpu: Gpu,
    handle: Handle<sys::CUevent_st>,
}

impl Event {
    /// An event that counts as done until it is recorded.
    pub fn new(gpu: &Gpu) -> Result<Event> {
        gpu.bind()?;
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: a context is bound.
        Ok(Event { gpu: *gpu, handle: Handle::new(|out| unsafe { driver!(cuEventCreate(out, flags)) })? })
    }

    /// Whether the work before its latest recording has ended.
    pub fn is_done(&self) -> Result<bool> {
        self.gpu.bind()?;
        // SAFETY: the event is alive.
        readiness("cuEventQuery", unsafe { status!(cuEventQuery(self.handle.raw())) }?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let handle = self.handle.alias();
        // SAFETY: this is the handle's last use, and the driver allows it while the event is pending.
        self.gpu.release(move || unsafe { driver!(cuEventDestroy_v2(handle.raw())) });
    }
}

fn readiness(call: &'static str, status: Status) -> Result<bool> {
    if status == sys::CUresult::CUDA_ERROR_NOT_READY as Status {
        Ok(false)
    } else {
        check(call, status).map(|()| true)
    }
}
