//! A pool on a GPU, as the runtime sees it.

use std::ffi::c_void;

use shardstep_device::Address;

use super::{
    executable::CudaExecutable,
    memory::GpuBlock,
    moves::RowCopy,
    pool::{GpuPool, SharedPool},
};
use crate::{
    backend::executor::{Block, Executable, Executor, ExecutorUsage, Rows},
    error::Result,
    ir::program::Program,
};

impl Executor for SharedPool {
    fn alloc(&self, bytes: usize) -> Result<Block> {
        GpuPool::alloc(self, bytes)
    }

    unsafe fn wrap(&self, pointer: *mut c_void, bytes: usize) -> Result<Block> {
        self.memory.wrap(pointer as Address, bytes, self.queue.now())
    }

    unsafe fn redirect(&self, stream: Option<*mut c_void>) -> Result<Option<*mut c_void>> {
        // SAFETY: the caller vouches for the stream.
        unsafe { self.queue.redirect(stream) }
    }

    fn write(&self, to: &Block, offset: usize, data: &[u8]) -> Result {
        GpuPool::write(self, to, offset, data)
    }

    fn read(&self, from: &Block, offset: usize, data: &mut [u8]) -> Result {
        let _span = tracing::debug_span!("read", rank = self.rank.index(), bytes = data.len()).entered();
        let block = GpuBlock::of(from)?;
        let address = block.range(offset, data.len())?;
        self.queue.wait(if self.queue.is_shared() { self.queue.now() } else { block.written.get() })?;
        self.faults.check()?;
        // SAFETY: the range lies in the block, whose last writer has ended.
        unsafe { self.staging.download(&self.queue, address, data) }
    }

    fn copy(&self, from: &Block, to: &Block, rows: &[Rows]) -> Result {
        let (source, target) = (GpuBlock::of(from)?, GpuBlock::of(to)?);
        for &Rows { from: reads, to: writes, bytes, rows } in
            rows.iter().filter(|r| r.bytes > 0 && r.rows > 0)
        {
            let locate = |block: &GpuBlock, (offset, pitch): (usize, usize)| {
                let span = (rows - 1).saturating_mul(pitch).saturating_add(bytes);
                block.range(offset, span).map(|address| (address, pitch))
            };
            let rows = RowCopy { from: locate(source, reads)?, to: locate(target, writes)?, bytes, rows };
            // SAFETY: the rows lie in the two blocks.
            unsafe { self.queue.transfer(rows, &[], &[from, to]) }?;
        }
        target.written.set(self.queue.now());
        Ok(())
    }

    fn load(&self, program: Program) -> Result<Box<dyn Executable>> {
        Ok(Box::new(CudaExecutable::load(self, program)?))
    }

    fn finish(&self) -> Result {
        self.queue.finish()?;
        self.faults.check()
    }

    fn usage(&self) -> ExecutorUsage {
        ExecutorUsage {
            captures: self.captures.get(),
            sent_bytes: self.sent_bytes.get(),
            ..self.memory.usage()
        }
    }
}
