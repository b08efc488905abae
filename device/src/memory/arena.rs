//! A reserved address range that grows without moving.

use std::mem;

use cudarc::driver::sys;

use super::{Address, allocated, check_fits, location};
use crate::{
    Gpu, Result,
    driver::call::{driver, status},
};

/// Addresses for as much memory as the GPU has, of which a growing prefix is backed.
/// Work that uses it must end before it is dropped.
pub struct Arena {
    gpu: Gpu,
    address: Address,
    reserved: usize,
    granule: usize,
    /// The size of each mapping, in order of address.
    mappings: Vec<usize>,
}

impl Arena {
    /// An arena that holds no memory yet.
    pub fn new(gpu: &Gpu) -> Result<Arena> {
        gpu.bind()?;
        let (mut granule, mut address) = (0, 0);
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the pointers are to locals.
        unsafe { driver!(cuMemGetAllocationGranularity(&mut granule, &backing(gpu), minimum)) }?;
        let reserved = gpu.properties().total_bytes.next_multiple_of(granule);
        // SAFETY: the pointer is to a local.
        unsafe { driver!(cuMemAddressReserve(&mut address, reserved, 0, 0, 0)) }?;
        Ok(Arena { gpu: *gpu, address, reserved, granule, mappings: Vec::new() })
    }

    /// Where it starts, now and always.
    pub fn address(&self) -> Address {
        self.address
    }

    /// How much of it is backed by memory.
    pub fn bytes(&self) -> usize {
        self.mappings.iter().sum()
    }

    /// Backs at least the first `bytes` bytes. Its contents stay, and the new bytes are unspecified.
    pub fn grow(&mut self, bytes: usize) -> Result {
        check_fits(&self.gpu, bytes)?;
        let more = bytes.next_multiple_of(self.granule).saturating_sub(self.bytes());
        if more == 0 {
            return Ok(());
        }
        self.gpu.bind()?;
        let (end, mut memory) = (self.address + self.bytes() as Address, 0);
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: location(&self.gpu), flags };
        // SAFETY: the range is reserved and not yet mapped. A mapping keeps its released memory alive.
        unsafe {
            allocated(
                "cuMemCreate",
                "GPU",
                bytes,
                status!(cuMemCreate(&mut memory, more, &backing(&self.gpu), 0))?,
            )?;
            driver!(cuMemMap(end, more, 0, memory, 0)).and(driver!(cuMemRelease(memory)))?;
            if let Err(error) = driver!(cuMemSetAccess(end, more, &access, 1)) {
                let _ = driver!(cuMemUnmap(end, more));
                return Err(error);
            }
        }
        self.mappings.push(more);
        Ok(())
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        let (start, reserved, mappings) = (self.address, self.reserved, mem::take(&mut self.mappings));
        // SAFETY: whoever enqueued work on this memory vouched that it outlives the work.
        self.gpu.release(move || unsafe {
            let unmap = |at, bytes| driver!(cuMemUnmap(at, bytes)).map(|()| at + bytes as Address);
            mappings.into_iter().try_fold(start, unmap)?;
            driver!(cuMemAddressFree(start, reserved))
        });
    }
}

fn backing(gpu: &Gpu) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location(gpu),
        // SAFETY: zero is the default of every field.
        ..unsafe { mem::zeroed() }
    }
}
