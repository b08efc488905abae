//! Memory that is allocated and freed in the order of a stream.

use std::{mem, sync::Arc};

use cudarc::driver::sys;

use super::{Address, allocated, check_fits, location};
use crate::{
    Result, Stream,
    driver::call::{driver, status},
    handle::Handle,
};

/// A driver memory pool for one stream. It packs blocks tightly, where plain allocations round up to
/// 2 MiB, and freeing waits for nothing. The stream must never be captured.
pub struct Heap {
    stream: Arc<Stream>,
    handle: Handle<sys::CUmemPoolHandle_st>,
}

impl Heap {
    /// An empty heap.
    pub fn new(stream: &Arc<Stream>) -> Result<Arc<Heap>> {
        stream.bind()?;
        let properties = sys::CUmemPoolProps {
            allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: location(stream.gpu()),
            // SAFETY: zero is the default of every field.
            ..unsafe { mem::zeroed() }
        };
        // SAFETY: a context is bound.
        let handle = Handle::new(|out| unsafe { driver!(cuMemPoolCreate(out, &properties)) })?;
        Ok(Arc::new(Heap { stream: stream.clone(), handle }))
    }

    /// `bytes` bytes with unspecified contents, for work that is enqueued on the stream from now on.
    pub fn alloc(self: &Arc<Self>, bytes: usize) -> Result<HeapMemory> {
        check_fits(self.stream.gpu(), bytes)?;
        let (stream, mut address) = (self.stream.bind()?, 0);
        // SAFETY: the pool and the stream are alive, and the pointer is to a local.
        let status = unsafe {
            status!(cuMemAllocFromPoolAsync(&mut address, bytes.max(1), self.handle.raw(), stream))
        }?;
        allocated("cuMemAllocFromPoolAsync", "GPU", bytes, status)?;
        Ok(HeapMemory { heap: self.clone(), address, bytes })
    }

    /// Gives freed memory back to the GPU: all of it, if the stream is idle.
    pub fn trim(&self) -> Result {
        // SAFETY: both are alive. The driver counts a block as free only once the host has waited for it.
        unsafe {
            if self.stream.is_idle()? {
                driver!(cuStreamSynchronize(self.stream.bind()?))?;
            }
            driver!(cuMemPoolTrimTo(self.handle.raw(), 0))
        }
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        let handle = self.handle.alias();
        // SAFETY: this is the handle's last use, and the driver lets pending frees finish.
        self.stream.gpu().release(move || unsafe { driver!(cuMemPoolDestroy(handle.raw())) });
    }
}

/// A block of a [`Heap`]. It may be dropped while work on the heap's stream still uses it.
pub struct HeapMemory {
    heap: Arc<Heap>,
    address: Address,
    bytes: usize,
}

impl HeapMemory {
    /// Where it starts.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for HeapMemory {
    fn drop(&mut self) {
        // SAFETY: the free follows all work that was enqueued on the stream.
        let free = |stream| unsafe { driver!(cuMemFreeAsync(self.address, stream)) };
        if let Err(error) = self.heap.stream.bind().and_then(free) {
            tracing::debug!(%error, "a block was not freed");
        }
    }
}
