//! The threads, the arena and the counts that the programs of one CPU executor share.

use std::{
    any::Any,
    cell::{Cell, OnceCell, RefCell, RefMut},
    rc::Rc,
};

use super::{allocation::Tally, cores::Cores, memory::HostBlock};
use crate::{
    backend::executor::{Block, Memory, no_scratch},
    error::{Error, Result},
};

/// What the programs of an executor share.
pub(super) struct CpuPool {
    pub(super) cores: Cores,
    pub(super) tally: Rc<Tally>,
    arena: RefCell<HostBlock>,
    /// Its length, which can be asked while a program runs.
    pub(super) arena_bytes: Cell<usize>,
    pub(super) sent_bytes: Cell<u64>,
    /// The first fault. All that was computed since may depend on it, so it is never cleared.
    pub(super) fault: OnceCell<Error>,
}

impl CpuPool {
    pub(super) fn new(cores: usize) -> Result<Self> {
        let tally = Rc::default();
        let arena = RefCell::new(HostBlock::new(0, &tally)?);
        Ok(CpuPool {
            cores: Cores::new(cores)?,
            tally,
            arena,
            arena_bytes: Cell::new(0),
            sent_bytes: Cell::new(0),
            fault: OnceCell::new(),
        })
    }

    /// The arena, which one program at a time has to itself.
    pub(super) fn arena(&self) -> Result<RefMut<'_, HostBlock>> {
        let why =
            "a function on the host cannot run a step, since the step around it holds the scratch space";
        self.arena.try_borrow_mut().map_err(|_| Error::new(why))
    }

    /// Makes the arena at least `bytes` long, without keeping its contents.
    pub(super) fn reserve(&self, bytes: usize, program: &str) -> Result {
        let mut arena = self.arena()?;
        if arena.bytes() < bytes {
            // Freeing first keeps the peak at the larger size, not the sum.
            *arena = HostBlock::new(0, &self.tally)?;
            self.arena_bytes.set(0);
            *arena = HostBlock::new(bytes, &self.tally).map_err(|cause| no_scratch(program, cause))?;
            self.arena_bytes.set(bytes);
        }
        Ok(())
    }
}

pub(super) fn bytes_of(block: &Block) -> Result<&HostBlock> {
    let block: &dyn Any = &**block;
    block.downcast_ref().ok_or_else(|| Error::internal("the CPU was given another device's memory"))
}
