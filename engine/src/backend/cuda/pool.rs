//! What the programs of one rank share on its GPU.

use std::{cell::Cell, mem, ops::Deref, rc::Rc, sync::Arc};

use shardstep_collectives::{DeviceGroup, DeviceSlice};
use shardstep_device::{Gpu, Stream};
use shardstep_launch::Rank;
use shardstep_sharding::Mesh;

use super::{
    faults::Faults,
    kernels::Kernels,
    memory::{Allocator, GpuBlock},
    moves::{MOST_COPIED_BYTES, MOST_WRITTEN_BYTES, RowCopy},
    queue::WorkQueue,
    staging::Staging,
    trips::Verdict,
};
use crate::{
    backend::executor::Block,
    error::{Error, Result},
};

pub(super) struct GpuPool {
    pub gpu: Gpu,
    pub queue: WorkQueue,
    pub memory: Allocator,
    pub kernels: Kernels,
    pub faults: Rc<Faults>,
    pub captures: Cell<usize>,
    pub sent_bytes: Cell<u64>,
    pub staging: Staging,
    pub verdict: Verdict,
    mesh: Mesh,
    pub rank: Rc<Rank>,
}

impl GpuPool {
    pub fn alloc(&self, bytes: usize) -> Result<Block> {
        if bytes > MOST_COPIED_BYTES {
            // Moves that are not yet enqueued may hold on to memory that could be reused.
            self.queue.stream()?;
        }
        self.memory.alloc(bytes, self.queue.now())
    }

    pub fn write(&self, to: &Block, offset: usize, data: &[u8]) -> Result {
        let block = GpuBlock::of(to)?;
        let address = block.range(offset, data.len())?;
        // SAFETY: the range lies in the block.
        unsafe {
            if data.len() <= MOST_WRITTEN_BYTES {
                let rows = RowCopy { from: (0, 0), to: (address, 0), bytes: data.len(), rows: 1 };
                self.queue.transfer(rows, data, &[to])?;
            } else {
                self.staging.upload(&self.queue, data, address)?;
            }
        }
        block.written.set(self.queue.now());
        Ok(())
    }

    /// Runs `call` on the host, once all earlier work has ended, and enqueues writing its result. `name` is
    /// that of the earlier work.
    ///
    /// # Safety
    /// The slices must be the call's buffers.
    pub unsafe fn call_host(
        &self,
        name: &Rc<str>,
        input: DeviceSlice,
        output: DeviceSlice,
        call: impl FnOnce(&mut [u8]) -> Result,
    ) -> Result {
        self.queue.finish()?;
        self.faults.check()?;
        let mut bytes = vec![0; input.bytes.min(output.bytes)];
        // SAFETY: the range lies in the input, and no work is pending.
        let download = || unsafe { self.staging.download(&self.queue, input.address, &mut bytes) };
        self.rank.within(name, download)?;
        call(&mut bytes)?;
        // SAFETY: the range lies in the output.
        unsafe { self.staging.upload(&self.queue, &bytes, output.address) }
    }

    /// This rank's group along mesh `axes`. Its members make their first call for it together.
    pub fn group(&self, axes: &[usize]) -> Result<DeviceGroup> {
        Ok(self.rank.device_group(&self.mesh.group(self.rank.index(), axes))?)
    }

    /// Does `work`, which may take one rank far longer than another, and waits until all ranks have done it.
    /// If it fails on any rank, it does so on all.
    pub fn together<T>(&self, call: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = work();
        let failure = result.as_ref().err().map(Error::to_string).unwrap_or_default();
        let failures = self.rank.patiently(|| self.rank.all_gather(call, failure.as_bytes()));
        let value = result?;
        match failures?.iter().find(|failure| !failure.is_empty()) {
            Some(failure) => Err(Error::new(String::from_utf8_lossy(failure))),
            None => Ok(value),
        }
    }

    /// Enqueues kernels that wait for those of other threads on this GPU.
    ///
    /// Freeing memory or loading a module waits for all running kernels, and holds up other threads'
    /// launches meanwhile. So no rank may do either between the first rank's launch and the last one's.
    /// Outside that span every waiting kernel has its partners enqueued, and anything is safe.
    pub fn in_step(&self, enqueue: impl FnOnce() -> Result) -> Result {
        self.rank.barrier("the start of a launch")?;
        // This ends the kernels that wait for this rank.
        enqueue().map_err(|error| self.rank.fail(error))?;
        Ok(self.rank.barrier("the end of a launch")?)
    }
}

/// A share in a pool. The last one waits for the pool's work before anything that it uses is freed.
#[derive(Clone)]
pub(super) struct SharedPool(Rc<GpuPool>);

impl SharedPool {
    pub fn new(rank: &Rc<Rank>, mesh: &Mesh) -> Result<Self> {
        let gpu = rank.gpu().ok_or_else(|| Error::internal("a CUDA executor on a rank without a GPU"))?;
        let stream = Arc::new(Stream::new(&gpu)?);
        Ok(SharedPool(Rc::new(GpuPool {
            gpu,
            memory: Allocator::new(&stream)?,
            queue: WorkQueue::new(rank, stream)?,
            kernels: Kernels::new(gpu)?,
            faults: Faults::new(gpu, rank),
            captures: Cell::new(0),
            sent_bytes: Cell::new(0),
            staging: Staging::new(&gpu)?,
            verdict: Verdict::new(&gpu)?,
            mesh: mesh.clone(),
            rank: rank.clone(),
        })))
    }
}

impl Deref for SharedPool {
    type Target = GpuPool;

    fn deref(&self) -> &GpuPool {
        &self.0
    }
}

impl Drop for SharedPool {
    fn drop(&mut self) {
        if Rc::strong_count(&self.0) == 1 && !self.queue.drain() {
            tracing::debug!("the GPU's work did not end, so its memory is not freed");
            mem::forget(self.0.clone());
        }
    }
}
