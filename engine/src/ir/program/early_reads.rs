//! Verifies the reads that kernels make before their dependencies have ended. It shares no reasoning with the
//! selection pass, which allows them.
//!
//! With programmatic dependent launch, any number of kernels can be running when the next one starts: all since the last
//! that triggers late, and that one too. Collectives, library calls and events end such a chain as well, but nothing
//! here relies on that.

use std::collections::HashMap;

use super::{Action, Place, Program};
use crate::{
    error::{Error, Result},
    ir::kernel::BufferId,
};

/// Fails if a kernel reads early what it writes itself, or what a kernel that may still be running writes.
pub(crate) fn verify(program: &Program) -> Result {
    let mut running = RunningWrites::default();
    for (at, instruction) in program.instructions.iter().enumerate() {
        let refusal = |what: String, writer: usize| {
            let line = instruction.source.line;
            Err(Error::internal(format!(
                "instruction {at}, from {line}, reads {what} early, while instruction {writer} may still write it"
            )))
        };
        running.add(program, at);
        let early = &instruction.choice.early;
        for size in &early.sizes {
            if let Some(&writer) = running.sizes.get(size) {
                return refusal(format!("u{size}"), writer);
            }
        }
        for &buffer in early.constants.iter().chain(&early.settled) {
            if let Some(writer) = running.writer_of(program, buffer) {
                return refusal(format!("b{buffer}"), writer);
            }
        }
        if instruction.choice.triggers_late {
            running = RunningWrites::default();
            running.add(program, at);
        }
    }
    Ok(())
}

/// What the instructions that may still be running write, each with its writer.
#[derive(Default)]
struct RunningWrites {
    sizes: HashMap<usize, usize>,
    /// By their block or arena.
    buffers: HashMap<Place, Vec<(BufferId, usize)>>,
}

impl RunningWrites {
    fn add(&mut self, program: &Program, at: usize) {
        let action = &program.instructions[at].action;
        if let Action::SetSize(set) = action {
            self.sizes.insert(set.symbol, at);
        }
        self.sizes.extend(action.loop_test().map(|test| (test.counter, at)));
        for buffer in action.writes() {
            self.buffers.entry(program.buffers[buffer].place.block().0).or_default().push((buffer, at));
        }
    }

    /// An instruction that writes any byte of `buffer`.
    fn writer_of(&self, program: &Program, buffer: BufferId) -> Option<usize> {
        let read = &program.buffers[buffer];
        let overlaps = |written: BufferId| {
            let (these, those) = (read.byte_range(), program.buffers[written].byte_range());
            these.start.max(those.start) < these.end.min(those.end)
        };
        let writes = self.buffers.get(&read.place.block().0)?;
        writes.iter().find(|&&(written, _)| overlaps(written)).map(|&(_, writer)| writer)
    }
}
