//! A program that is ready to run.

use std::{rc::Rc, sync::OnceLock};

use super::{
    Cpu, Pool, attend, bytes_of,
    collective::Exchange,
    frame::Frame,
    matmul,
    memory::{Bytes, Span},
    nest::Plan,
    sweep,
};
use crate::{
    Error, Result,
    compile::program::{Action, Attend, Buffer, Matmul, Place, Program, Sweep},
    executor::{Block, Call, Executable},
};

/// Work that involves no other rank.
enum Task {
    Nest(Plan),
    Matmul(Matmul),
    Attend(Box<Attend>),
    Sweep(Sweep),
}

impl Task {
    fn run(&self, frame: &Frame) -> Result {
        match self {
            Task::Nest(plan) => plan.run(frame),
            Task::Matmul(matmul) => matmul::run(matmul, frame),
            Task::Attend(attend) => attend::run(attend, frame),
            Task::Sweep(sweep) => sweep::run(sweep, frame),
        }
    }
}

/// Tasks that can all run among the worker threads, and then a collective, which needs the rank's own.
#[derive(Default)]
struct Stretch {
    tasks: Vec<Task>,
    exchange: Option<Exchange>,
}

pub(super) struct Loaded {
    pool: Rc<Pool>,
    stretches: Vec<Stretch>,
    buffers: Vec<Buffer>,
    scratch_bytes: usize,
    faults: Vec<String>,
}

impl Loaded {
    pub fn new(cpu: &Cpu, program: Program) -> Result<Self> {
        let Program { buffers, instructions, scratch_bytes, faults, .. } = program;
        let (mut stretches, mut open) = (Vec::new(), Stretch::default());
        for action in instructions.into_iter().map(|instruction| instruction.action) {
            match action {
                Action::Kernel(kernel) => {
                    for nest in kernel.prologue.iter().chain(&kernel.nests) {
                        open.tasks.push(Task::Nest(Plan::new(nest)?));
                    }
                }
                Action::Matmul(matmul) => open.tasks.push(Task::Matmul(matmul)),
                Action::Attend(attend) => open.tasks.push(Task::Attend(attend)),
                Action::Sweep(sweep) => open.tasks.push(Task::Sweep(sweep)),
                Action::Collective(collective) => {
                    open.exchange = Some(Exchange::new(collective, &cpu.rank, &cpu.mesh)?);
                    stretches.push(std::mem::take(&mut open));
                }
            }
        }
        stretches.push(open);
        cpu.pool.reserve(scratch_bytes)?;
        Ok(Loaded { pool: Rc::clone(&cpu.pool), stretches, buffers, scratch_bytes, faults })
    }

    fn run(&self, frame: &Frame) -> Result {
        let elements = self.buffers.iter().map(|buffer| buffer.len).fold(0, usize::saturating_add);
        let work = elements / self.stretches.len();
        for Stretch { tasks, exchange } in &self.stretches {
            frame.cores.enter(work, || tasks.iter().try_for_each(|task| task.run(frame)))?;
            if let Some(exchange) = exchange {
                let sent = exchange.run(frame)?;
                self.pool.sent_bytes.update(|bytes| bytes + sent as u64);
            }
        }
        Ok(())
    }
}

/// The memory of `buffer` in this call.
fn locate<'a>(buffer: &Buffer, call: &Call<'a>, arena: &'a Bytes) -> Result<Span<'a>> {
    let given = |blocks: &'a [Block], index: usize| {
        bytes_of(
            blocks.get(index).ok_or_else(|| Error::internal(format!("no block for {:?}", buffer.place)))?,
        )
    };
    let (bytes, offset) = match buffer.place {
        Place::Input(index) => (given(call.inputs, index)?, 0),
        Place::Result(index) => (given(call.results, index)?, 0),
        Place::Scratch(offset) => (arena, offset),
    };
    bytes.span(offset, buffer.len, buffer.dtype)
}

impl Executable for Loaded {
    fn is_stale(&self, _: &Call) -> bool {
        false
    }

    fn prepare(&mut self, _: &Call) -> Result {
        Ok(())
    }

    fn launch(&mut self, call: &Call) -> Result {
        // A later program that ran out of memory has taken the arena with it.
        self.pool.reserve(self.scratch_bytes)?;
        let arena = self.pool.arena.borrow();
        arena.range(0, self.scratch_bytes)?.poison();
        let buffers =
            self.buffers.iter().map(|buffer| locate(buffer, call, &arena)).collect::<Result<_>>()?;
        let frame = Frame { buffers, sizes: call.sizes, cores: &self.pool.cores, fault: OnceLock::new() };
        self.run(&frame)?;
        if let Some(&fault) = frame.fault.get() {
            let unknown = || Error::internal(format!("fault {fault} has no message"));
            self.pool.fault.get_or_init(|| self.faults.get(fault).map_or_else(unknown, Error::new));
        }
        Ok(())
    }
}
