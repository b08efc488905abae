//! The CPU executor. Its work is done by the time that a call returns.

mod ahead;
mod allocation;
mod attend;
mod collective;
mod cores;
mod element;
mod frame;
mod grid;
mod grouped;
mod lines;
mod loaded;
mod math;
mod matmul;
mod memory;
mod nest;
mod packed;
mod product;
mod scan;
mod simd;
#[cfg(test)]
mod tests;

use std::{
    any::Any,
    cell::{Cell, OnceCell, RefCell, RefMut},
    ffi::c_void,
    rc::Rc,
};

use shardstep_launch::Rank;
use shardstep_sharding::Mesh;

use self::{allocation::Tally, cores::Cores, loaded::Loaded, memory::Bytes};
use super::executor::{Block, Executable, Executor, Memory, Rows, Usage, no_scratch};
use crate::{
    error::{Error, Result},
    ir::program::Program,
};

/// An executor that computes on `rank`'s share of the cores.
pub(crate) fn executor(rank: &Rc<Rank>, mesh: &Mesh) -> Result<Rc<dyn Executor>> {
    let pool = Rc::new(Pool::new(rank.cores())?);
    Ok(Rc::new(Cpu { rank: Rc::clone(rank), mesh: mesh.clone(), pool }))
}

/// What the programs of an executor share.
struct Pool {
    cores: Cores,
    tally: Rc<Tally>,
    arena: RefCell<Bytes>,
    /// Its length, which can be asked while a program runs.
    arena_bytes: Cell<usize>,
    sent_bytes: Cell<u64>,
    /// The first fault. All that was computed since may depend on it, so it is never cleared.
    fault: OnceCell<Error>,
}

impl Pool {
    fn new(cores: usize) -> Result<Self> {
        let tally = Rc::default();
        let arena = RefCell::new(Bytes::new(0, &tally)?);
        Ok(Pool {
            cores: Cores::new(cores)?,
            tally,
            arena,
            arena_bytes: Cell::new(0),
            sent_bytes: Cell::new(0),
            fault: OnceCell::new(),
        })
    }

    /// The arena, which one program at a time has to itself.
    fn arena(&self) -> Result<RefMut<'_, Bytes>> {
        let why =
            "a function on the host cannot run a step, since the step around it holds the scratch space";
        self.arena.try_borrow_mut().map_err(|_| Error::new(why))
    }

    /// Makes the arena at least `bytes` long, without keeping its contents.
    fn reserve(&self, bytes: usize, program: &str) -> Result {
        let mut arena = self.arena()?;
        if arena.bytes() < bytes {
            // Freeing first keeps the peak at the larger size, not the sum.
            *arena = Bytes::new(0, &self.tally)?;
            self.arena_bytes.set(0);
            *arena = Bytes::new(bytes, &self.tally).map_err(|cause| no_scratch(program, cause))?;
            self.arena_bytes.set(bytes);
        }
        Ok(())
    }
}

struct Cpu {
    rank: Rc<Rank>,
    mesh: Mesh,
    pool: Rc<Pool>,
}

fn bytes_of(block: &Block) -> Result<&Bytes> {
    let block: &dyn Any = &**block;
    block.downcast_ref().ok_or_else(|| Error::internal("the CPU was given another device's memory"))
}

impl Executor for Cpu {
    fn alloc(&self, bytes: usize) -> Result<Block> {
        Ok(Rc::new(Bytes::new(bytes, &self.pool.tally)?))
    }

    unsafe fn wrap(&self, pointer: *mut c_void, bytes: usize) -> Result<Block> {
        // SAFETY: the caller vouches for the range.
        Ok(Rc::new(unsafe { Bytes::wrap(pointer.cast(), bytes) }))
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
        Ok(Box::new(Loaded::new(self, program)?))
    }

    fn finish(&self) -> Result {
        self.pool.fault.get().cloned().map_or(Ok(()), Err)
    }

    fn usage(&self) -> Usage {
        let Pool { tally, arena_bytes, sent_bytes, .. } = &*self.pool;
        Usage {
            captures: 0,
            held_bytes: tally.held.get(),
            peak_bytes: tally.peak.get(),
            scratch_bytes: arena_bytes.get(),
            sent_bytes: sent_bytes.get(),
        }
    }
}
