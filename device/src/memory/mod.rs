//! Memory that a GPU can address. All of it starts at a multiple of 256 bytes.

mod arena;
mod heap;
mod shared;

use std::{ffi::c_void, ptr};

pub use arena::Arena;
use cudarc::driver::sys;
pub use heap::{Heap, HeapMemory};
pub use shared::ForeignMemory;

use crate::{
    Error, Gpu, Result,
    driver::call::{Status, check, driver, status},
    handle::Handle,
};

/// An address as kernels and copies take it.
pub type Address = u64;

/// A plain allocation on a GPU. Dropping it may wait for all running kernels.
pub struct DeviceMemory {
    gpu: Gpu,
    address: Address,
    bytes: usize,
}

impl DeviceMemory {
    /// `bytes` bytes with unspecified contents.
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<DeviceMemory> {
        check_fits(gpu, bytes)?;
        gpu.bind()?;
        let mut address = 0;
        // SAFETY: a context is bound, and the pointer is to a local.
        allocated("cuMemAlloc", "GPU", bytes, unsafe {
            status!(cuMemAlloc_v2(&mut address, bytes.max(1)))
        }?)?;
        Ok(DeviceMemory { gpu: *gpu, address, bytes })
    }

    /// Where it starts.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let address = self.address;
        // SAFETY: whoever enqueued work on this memory vouched that it outlives the work.
        self.gpu.release(move || unsafe { driver!(cuMemFree_v2(address)) });
    }
}

/// Pinned host memory that kernels and copies on every GPU can address.
pub struct HostMemory {
    gpu: Gpu,
    start: Handle<c_void>,
    address: Address,
    bytes: usize,
}

impl HostMemory {
    /// `bytes` bytes of zeros.
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<HostMemory> {
        gpu.bind()?;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let start = Handle::new(|out| {
            // SAFETY: a context is bound.
            allocated("cuMemHostAlloc", "pinned host", bytes, unsafe {
                status!(cuMemHostAlloc(out, bytes.max(1), flags))?
            })
        })?;
        let mut memory = HostMemory { gpu: *gpu, start, address: 0, bytes };
        // SAFETY: the allocation is mapped, has this size, and is not yet shared.
        unsafe {
            ptr::write_bytes(memory.as_ptr(), 0, bytes);
            driver!(cuMemHostGetDevicePointer_v2(&mut memory.address, memory.start.raw(), 0))?;
        }
        Ok(memory)
    }

    /// Where it starts, for the GPU.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Where it starts, for the host. Bytes that the GPU may be using must be accessed as atomics.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.raw().cast()
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        let start = self.start.alias();
        // SAFETY: whoever enqueued work on this memory vouched that it outlives the work.
        self.gpu.release(move || unsafe { driver!(cuMemFreeHost(start.raw())) });
    }
}

/// Checks the status of an allocation of `wanted` bytes.
fn allocated(call: &'static str, kind: &'static str, wanted: usize, status: Status) -> Result {
    if status == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status {
        return Err(Error::OutOfMemory { kind, wanted });
    }
    check(call, status)
}

/// Refuses a size that the GPU could not hold even if empty, which the driver may call an invalid value.
fn check_fits(gpu: &Gpu, wanted: usize) -> Result {
    if wanted > gpu.properties().total_bytes {
        Err(Error::OutOfMemory { kind: "GPU", wanted })
    } else {
        Ok(())
    }
}

fn location(gpu: &Gpu) -> sys::CUmemLocation {
    let id = gpu.properties().ordinal as i32;
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id }
}
