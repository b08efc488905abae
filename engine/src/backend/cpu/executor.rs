//! The CPU as an [`Executor`].

use std::{ffi::c_void, rc::Rc};

use shardstep_launch::Rank;
use shardstep_sharding::Mesh;

use super::{
    loaded::CpuExecutable,
    memory::HostBlock,
    pool::{CpuPool, bytes_of},
};
use crate::{
    backend::executor::{Block, Executable, Executor, ExecutorUsage, Rows},
    error::{Error, Result},
    ir::program::Program,
};

/// An executor that computes on `rank`'s share of the cores.
pub(crate) fn executor(rank: &Rc<Rank>, mesh: &Mesh) -> Result<Rc<dyn Executor>> {
    let pool = Rc::new(CpuPool::new(rank.cores())?);
    Ok(Rc::new(Cpu { rank: Rc::clone(rank), mesh: mesh.clone(), pool }))
}

pub(super) struct Cpu {
    pub(super) rank: Rc<Rank>,
    pub(super) mesh: Mesh,
    pub(super) pool: Rc<CpuPool>,
}

impl Executor for Cpu {
    fn alloc(&self, bytes: usize) -> Result<Block> {
        Ok(Rc::new(HostBlock::new(bytes, &self.pool.tally)?))
    }

    unsafe fn wrap(&self, pointer: *mut c_void, bytes: usize) -> Result<Block> {
        // SAFETY: the caller vouches for the range.
        Ok(Rc::new(unsafe { HostBlock::wrap(pointer.cast(), bytes) }))
    }

    unsafe fn redirect(&self, stream: Option<*mut c_void>) -> Result<Option<*mut c_void>> {
        stream.map_or(Ok(None), |_| Err(Error::new("a job on the CPU cannot use a CUDA stream")))
    }

    fn write(&self, to: &Block, offset: usize, data: &[u8]) -> Result {
        bytes_of(to)?.range(offset, data.len())?.write(data)
    }

    fn read(&self, from: &Block, offset: usize, data: &mut [u8]) -> Result {
        self.finish()?;
        bytes_of(from)?.range(offset, data.len())?.read(data)
    }

    fn copy(&self, from: &Block, to: &Block, rows: &[Rows]) -> Result {
        let (from, to) = (bytes_of(from)?, bytes_of(to)?);
        for rows in rows.iter().filter(|rows| rows.bytes > 0) {
            for row in 0..rows.rows {
                let start =
                    |(offset, pitch): (usize, usize)| pitch.saturating_mul(row).saturating_add(offset);
                to.range(start(rows.to), rows.bytes)?.copy_from(from.range(start(rows.from), rows.bytes)?)?;
            }
        }
        Ok(())
    }

    fn load(&self, program: Program) -> Result<Box<dyn Executable>> {
        Ok(Box::new(CpuExecutable::new(&self.pool, &self.rank, &self.mesh, program)?))
    }

    fn finish(&self) -> Result {
        self.pool.fault.get().cloned().map_or(Ok(()), Err)
    }

    fn usage(&self) -> ExecutorUsage {
        let CpuPool { tally, arena_bytes, sent_bytes, .. } = &*self.pool;
        ExecutorUsage {
            captures: 0,
            held_bytes: tally.held.get(),
            peak_bytes: tally.peak.get(),
            scratch_bytes: arena_bytes.get(),
            sent_bytes: sent_bytes.get(),
        }
    }
}
