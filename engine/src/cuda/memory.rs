//! Blocks and arenas on the GPU, and the count of their bytes.

use std::{
    any::Any,
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
};

use shardstep_device::{Address, Arena, Heap, HeapMemory, Stream};

use super::queue::{Queue, Ticket};
use crate::{
    Error, Result,
    executor::{Block, Memory},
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

/// A block. Its memory is reused only by work that follows all that was enqueued before its drop.
pub(super) struct GpuBlock {
    memory: HeapMemory,
    meter: Rc<Meter>,
    /// Covers the work that last wrote it.
    pub written: Cell<Ticket>,
}

impl GpuBlock {
    pub fn of(block: &Block) -> Result<&GpuBlock> {
        let block: &dyn Any = &**block;
        block.downcast_ref().ok_or_else(|| Error::internal("a block is not on the GPU"))
    }

    pub fn address(&self) -> Address {
        self.memory.address()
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
        self.memory.bytes()
    }
}

impl Drop for GpuBlock {
    fn drop(&mut self) {
        self.meter.held.update(|held| held - self.memory.bytes());
    }
}

/// All of a pool's memory on the GPU.
pub(super) struct Allocator {
    heap: Arc<Heap>,
    meter: Rc<Meter>,
    /// Holds nothing between programs.
    scratch: RefCell<Arena>,
    /// Zeroed once. Generated kernels keep state in it.
    workspace: RefCell<Arena>,
}

impl Allocator {
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        let arena = || Arena::new(stream.gpu()).map(RefCell::new);
        Ok(Allocator {
            heap: Heap::new(stream)?,
            meter: Rc::default(),
            scratch: arena()?,
            workspace: arena()?,
        })
    }

    /// A block for the work from `now` on. Freed blocks are reused without a wait.
    pub fn alloc(&self, bytes: usize, now: Ticket) -> Result<Block> {
        let memory = self.heap.alloc(bytes)?;
        self.meter.add(bytes);
        Ok(Rc::new(GpuBlock { memory, meter: self.meter.clone(), written: Cell::new(now) }))
    }

    pub fn scratch(&self) -> Address {
        self.scratch.borrow().address()
    }

    pub fn workspace(&self) -> Address {
        self.workspace.borrow().address()
    }

    /// Grows both arenas to at least these sizes, after returning freed blocks to the driver.
    pub fn reserve(&self, queue: &Queue, scratch: usize, workspace: usize) -> Result {
        queue.finish()?;
        self.heap.trim()?;
        self.grow(&self.scratch, scratch)?;
        let (start, bytes) = self.grow(&self.workspace, workspace)?;
        // SAFETY: the range was just mapped, and a pool outlives its work.
        Ok(unsafe { queue.stream()?.fill(start, 0, bytes) }?)
    }

    /// Gives the start and the size of the new part.
    fn grow(&self, arena: &RefCell<Arena>, bytes: usize) -> Result<(Address, usize)> {
        let mut arena = arena.borrow_mut();
        let old = arena.bytes();
        arena
            .grow(bytes)
            .map_err(|error| Error::new(format!("no room for a step's scratch space: {error}")))?;
        self.meter.add(arena.bytes() - old);
        Ok((arena.address() + old as Address, arena.bytes() - old))
    }

    pub fn peak_bytes(&self) -> usize {
        self.meter.peak.get()
    }
}
