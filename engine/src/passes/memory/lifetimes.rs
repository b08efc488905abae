//! When each buffer is in use.

use crate::ir::{
    kernel::BufferId,
    program::{Instruction, Program},
};

/// The instructions from a buffer's first write to its last use. Outputs are used after the last one.
#[derive(Clone, Copy, Default)]
pub(super) struct Lifetime {
    pub first_write: Option<usize>,
    pub last_write: Option<usize>,
    pub last_use: Option<usize>,
}

/// The first of the chain of buffers that update each other in one place.
pub(super) fn origin(program: &Program, mut buffer: BufferId) -> BufferId {
    while let Some(base) = program.buffers[buffer].base {
        buffer = base;
    }
    buffer
}

/// The life of each buffer, counted for the buffer that `owner` names.
pub(super) fn lives(program: &Program, owner: impl Fn(BufferId) -> BufferId) -> Vec<Lifetime> {
    let mut lives = vec![Lifetime::default(); program.buffers.len()];
    for (at, Instruction { action, .. }) in program.instructions.iter().enumerate() {
        let writes = action.writes();
        for &buffer in &writes {
            lives[owner(buffer)].first_write.get_or_insert(at);
            lives[owner(buffer)].last_write = Some(at);
        }
        action.reads().into_iter().chain(writes).for_each(|buffer| lives[owner(buffer)].last_use = Some(at));
    }
    program.outputs.iter().for_each(|&(buffer, _)| lives[owner(buffer)].last_use = Some(usize::MAX));
    lives
}
