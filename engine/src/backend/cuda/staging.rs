//! The pinned memory through which data passes between the host and blocks.

use std::{cell::RefCell, ptr};

use shardstep_device::{Address, Gpu, HostMemory, Stream};

use super::queue::{Ticket, WorkQueue};
use crate::error::Result;

const PART_BYTES: usize = 4 << 20;

/// Two parts for uploads, so that the host fills one while the GPU empties the other, and one for downloads.
pub(super) struct Staging {
    memory: HostMemory,
    uploads: RefCell<Uploads>,
    /// Downloads have their own stream, since the pool's may be busy with later work.
    downloads: Stream,
}

#[derive(Default)]
struct Uploads {
    part: usize,
    used: usize,
    /// Covers the last copy out of each part.
    emptied: [Ticket; 2],
}

impl Staging {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let memory = HostMemory::new(gpu, 3 * PART_BYTES)?;
        Ok(Staging { memory, uploads: RefCell::default(), downloads: Stream::new(gpu)? })
    }

    /// Enqueues writing `data`. It waits for the GPU only when both parts are full.
    ///
    /// # Safety
    /// The range at `to` must lie in a block of the queue's pool.
    pub unsafe fn upload(&self, queue: &WorkQueue, data: &[u8], to: Address) -> Result {
        let uploads = &mut *self.uploads.borrow_mut();
        for (chunk, to) in data.chunks(PART_BYTES).zip((to..).step_by(PART_BYTES)) {
            if uploads.used + chunk.len() > PART_BYTES {
                queue.mark()?;
                queue.wait(uploads.emptied[1 - uploads.part])?;
                (uploads.part, uploads.used) = (1 - uploads.part, 0);
            }
            let offset = uploads.part * PART_BYTES + uploads.used;
            uploads.used = (uploads.used + chunk.len()).next_multiple_of(256);
            uploads.emptied[uploads.part] = queue.now();
            // SAFETY: the chunk fits the rest of this part, which no pending copy reads.
            unsafe {
                ptr::copy_nonoverlapping(chunk.as_ptr(), self.memory.as_ptr().add(offset), chunk.len());
                queue.stream()?.copy(self.memory.address() + offset as Address, to, chunk.len())?;
            }
        }
        Ok(())
    }

    /// Fills `data`, whatever the queue is doing.
    ///
    /// # Safety
    /// The range at `from` must lie in a block that no pending work writes.
    pub unsafe fn download(&self, queue: &WorkQueue, from: Address, data: &mut [u8]) -> Result {
        let offset = 2 * PART_BYTES;
        for (chunk, from) in data.chunks_mut(PART_BYTES).zip((from..).step_by(PART_BYTES)) {
            // SAFETY: the chunk fits the last part, which the host reads only once the copy has ended.
            unsafe {
                self.downloads.copy(from, self.memory.address() + offset as Address, chunk.len())?;
                queue.finish_other(&self.downloads)?;
                ptr::copy_nonoverlapping(self.memory.as_ptr().add(offset), chunk.as_mut_ptr(), chunk.len());
            }
        }
        Ok(())
    }
}
