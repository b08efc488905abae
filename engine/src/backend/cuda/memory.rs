//! Blocks and arenas on the GPU, and the count of their bytes.

use std::{
    any::Any,
    cell::{Cell, RefCell},
    ffi::c_void,
    rc::Rc,
    sync::Arc,
};

use shardstep_device::{Address, Arena, Gpu, Heap, HeapMemory, HostMemory, Stream};

use super::queue::{Ticket, WorkQueue};
use crate::{
    backend::executor::{Block, ExecutorUsage, Memory, no_scratch},
    error::{Error, Result},
    ir::program::ALIGNMENT,
};

/// How many bytes a pool holds, and the most that it has held.
#[derive(Default)]
struct Meter {
    held: Cell<usize>,
    peak: Cell<usize>,
}

impl Meter {
    fn add(&self, bytes: usize) {
        self.held.update(|held| held + bytes);
        self.peak.update(|peak| peak.max(self.held.get()));
    }
}

/// A block.
pub(super) struct GpuBlock {
    gpu: Gpu,
    address: Address,
    bytes: usize,
    /// `None` if the memory is the user's. Ours is reused only by work that follows all that was enqueued
    /// before the drop.
    owned: Option<(HeapMemory, Rc<Meter>)>,
    /// Covers the work that last wrote it.
    pub written: Cell<Ticket>,
}

impl GpuBlock {
    pub fn of(block: &Block) -> Result<&GpuBlock> {
        let block: &dyn Any = &**block;
        block.downcast_ref().ok_or_else(|| Error::internal("a block is not on the GPU"))
    }

    pub fn address(&self) -> Address {
        self.address
    }

    /// The address of `bytes` bytes at `offset`, which must lie inside the block.
    pub fn range(&self, offset: usize, bytes: usize) -> Result<Address> {
        if offset.checked_add(bytes).is_none_or(|end| end > self.bytes()) {
            let held = self.bytes();
            return Err(Error::internal(format!("{bytes} bytes at {offset} do not fit a block of {held}")));
        }
        Ok(self.address() + offset as Address)
    }
}

impl Memory for GpuBlock {
    fn bytes(&self) -> usize {
        self.bytes
    }

    fn pointer(&self) -> *mut c_void {
        self.address as *mut c_void
    }

    fn is_aligned(&self) -> bool {
        self.address.is_multiple_of(ALIGNMENT as Address)
    }

    fn is_mapped(&self) -> bool {
        self.bytes == 0
            || [0, self.bytes - 1].iter().all(|&at| self.gpu.is_mapped(self.address + at as Address))
    }
}

impl Drop for GpuBlock {
    fn drop(&mut self) {
        if let Some((_, meter)) = &self.owned {
            meter.held.update(|held| held - self.bytes);
        }
    }
}

/// All of a pool's memory on the GPU.
pub(super) struct Allocator {
    gpu: Gpu,
    heap: Arc<Heap>,
    meter: Rc<Meter>,
    /// Holds nothing between programs.
    scratch: RefCell<Arena>,
    /// Zeroed once. Generated kernels keep state in it.
    workspace: RefCell<Arena>,
    /// Pinned host memory, which holds nothing between programs. The last is the largest; graphs may use the others.
    pinned: RefCell<Vec<HostMemory>>,
}

impl Allocator {
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        let arena = || Arena::new(stream.gpu()).map(RefCell::new);
        Ok(Allocator {
            gpu: *stream.gpu(),
            heap: Heap::new(stream)?,
            meter: Rc::default(),
            scratch: arena()?,
            workspace: arena()?,
            pinned: RefCell::default(),
        })
    }

    /// A block for the work from `now` on. Freed blocks are reused without a wait.
    pub fn alloc(&self, bytes: usize, now: Ticket) -> Result<Block> {
        let memory = self.heap.alloc(bytes)?;
        self.meter.add(bytes);
        let (address, owned) = (memory.address(), Some((memory, self.meter.clone())));
        Ok(Rc::new(GpuBlock { gpu: self.gpu, address, bytes, owned, written: Cell::new(now) }))
    }

    /// A block of the user's memory.
    pub fn wrap(&self, address: Address, bytes: usize, now: Ticket) -> Result<Block> {
        let block = GpuBlock { gpu: self.gpu, address, bytes, owned: None, written: Cell::new(now) };
        if !block.is_mapped() {
            return Err(Error::new(format!("the {bytes} bytes at {address:#x} are not memory of a GPU")));
        }
        Ok(Rc::new(block))
    }

    pub fn scratch(&self) -> Address {
        self.scratch.borrow().address()
    }

    pub fn workspace(&self) -> Address {
        self.workspace.borrow().address()
    }

    /// At least `bytes` of pinned host memory, for as long as the pool lasts.
    pub fn pinned(&self, bytes: usize, program: &str) -> Result<Address> {
        let mut all = self.pinned.borrow_mut();
        if all.last().map_or(0, HostMemory::bytes) < bytes {
            all.push(HostMemory::new(&self.gpu, bytes).map_err(|cause| no_scratch(program, cause))?);
        }
        Ok(all.last().map_or(0, HostMemory::address))
    }

    /// Grows both arenas to at least these sizes, after returning freed blocks to the driver.
    pub fn reserve(&self, queue: &WorkQueue, program: &str, scratch: usize, workspace: usize) -> Result {
        queue.finish()?;
        self.heap.trim()?;
        self.grow(&self.scratch, scratch, program)?;
        let (start, bytes) = self.grow(&self.workspace, workspace, program)?;
        // SAFETY: the range was just mapped, and a pool outlives its work.
        Ok(unsafe { queue.stream()?.fill(start, 0, bytes) }?)
    }

    /// Gives the start and the size of the new part.
    fn grow(&self, arena: &RefCell<Arena>, bytes: usize, program: &str) -> Result<(Address, usize)> {
        let mut arena = arena.borrow_mut();
        let old = arena.bytes();
        arena.grow(bytes).map_err(|cause| no_scratch(program, cause))?;
        self.meter.add(arena.bytes() - old);
        Ok((arena.address() + old as Address, arena.bytes() - old))
    }

    /// The counts of memory.
    pub fn usage(&self) -> ExecutorUsage {
        let Meter { held, peak } = &*self.meter;
        ExecutorUsage {
            held_bytes: held.get(),
            peak_bytes: peak.get(),
            scratch_bytes: self.scratch.borrow().bytes(),
            ..ExecutorUsage::default()
        }
    }
}
