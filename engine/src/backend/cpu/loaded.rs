//! A program that is ready to run.

use std::{rc::Rc, sync::OnceLock};

use shardstep_device::Range;
use shardstep_launch::Rank;
use shardstep_sharding::Mesh;

use super::{
    attend,
    collective::HostCollective,
    frame::{Frame, eval},
    grouped,
    lookup::slots_to_run,
    matmul,
    memory::{self, HostBlock, Span},
    nest::plan::NestPlan,
    pool::{CpuPool, bytes_of},
    scan,
};
use crate::{
    backend::executor::{Block, Executable, Invocation},
    error::{Error, Result},
    ir::{
        kernel::{BufferId, Def, Nest},
        program::{
            ALIGNMENT, Action, Attend, Buffer, ForeignCall, Groups, HostCall, Matmul, Place, Program,
            ScanScatter, SetSize,
            control::{Control, LoopTest},
        },
        provenance::Provenance,
        size::Symbol,
    },
};

/// Work that involves no other rank.
enum CpuTask {
    Nest(NestPlan),
    Matmul(Box<Matmul>, Option<Box<Groups>>),
    Attend(Box<Attend>),
    ScanScatter(ScanScatter),
}

impl CpuTask {
    fn run(&self, frame: &Frame) -> Result {
        match self {
            CpuTask::Nest(plan) => plan.run(frame),
            CpuTask::Matmul(matmul, None) => matmul::run(matmul, frame),
            CpuTask::Matmul(matmul, Some(groups)) => grouped::run(matmul, groups, frame),
            CpuTask::Attend(attend) => attend::run(attend, frame),
            CpuTask::ScanScatter(scan) => scan::run(scan, frame),
        }
    }
}

/// Work that needs the rank's own thread.
enum Stop {
    Exchange(HostCollective),
    Host(HostCall, Provenance),
    Foreign(Box<ForeignCall>, Provenance),
    SetSize(SetSize),
    /// Its partner is a position among the stretches.
    Test(LoopTest),
}

/// Tasks that can all run among the worker threads, and then a stop. Each comes with its name.
#[derive(Default)]
struct Stretch {
    tasks: Vec<(CpuTask, String)>,
    /// The buffers that each task writes.
    writes: Vec<Vec<BufferId>>,
    stop: Option<(Stop, Rc<str>)>,
    /// A guess at its work, which decides whether the worker threads take it over as a whole.
    work: usize,
}

impl Stretch {
    fn add_nest(&mut self, nest: &Nest, name: &str) -> Result {
        self.tasks.push((CpuTask::Nest(NestPlan::new(nest)?), name.into()));
        self.writes.push(nest.writes().collect());
        Ok(())
    }
}

/// Puts the buffers of each instruction's load slots behind those of the host, and gives the bytes of all these.
fn place_slots(program: &mut Program) -> usize {
    let mut most = program.host_bytes;
    for instruction in &program.instructions {
        let mut end = program.host_bytes;
        // The others need no memory.
        let run = Vec::from_iter(slots_to_run(&instruction.action).flat_map(Nest::writes));
        let others =
            instruction.action.slots().iter().flat_map(Nest::writes).filter(|buffer| !run.contains(buffer));
        others.for_each(|buffer| program.buffers[buffer].len = 0);
        for buffer in run {
            program.buffers[buffer].place = Place::Host(end.next_multiple_of(ALIGNMENT));
            end = program.buffers[buffer].byte_range().end;
        }
        most = most.max(end);
    }
    most
}

pub(super) struct CpuExecutable {
    name: String,
    pool: Rc<CpuPool>,
    rank: Rc<Rank>,
    stretches: Vec<Stretch>,
    buffers: Vec<Buffer>,
    scratch_bytes: usize,
    /// Stands for pinned memory, and so is not counted as the device's.
    host: HostBlock,
    faults: Vec<String>,
    symbols: Vec<Symbol>,
}

impl CpuExecutable {
    pub fn new(pool: &Rc<CpuPool>, rank: &Rc<Rank>, mesh: &Mesh, mut program: Program) -> Result<Self> {
        let host_bytes = place_slots(&mut program);
        let Program { name: step, buffers, instructions, scratch_bytes, faults, symbols, .. } = program;
        let (mut stretches, mut open) = (Vec::new(), Stretch::default());
        // The stretch of each instruction so far.
        let mut homes = Vec::new();
        for instruction in instructions {
            homes.push(stretches.len());
            let (name, writes) = (instruction.to_string(), instruction.action.writes());
            let stop = |stop| Some((stop, format!("{name} in {step}").into()));
            slots_to_run(&instruction.action).try_for_each(|slot| open.add_nest(slot, &name))?;
            match instruction.action {
                Action::Kernel(kernel) => {
                    kernel.all_nests().try_for_each(|nest| open.add_nest(nest, &name))?
                }
                Action::Matmul(mut matmul) => {
                    let groups = matmul.groups.take();
                    let sums = matmul
                        .nest(buffers[matmul.out.buffer].dtype, |outer, _| Def::Load(matmul.out.at(outer)));
                    open.tasks.push((CpuTask::Matmul(Box::new(matmul), groups), name.clone()));
                    if sums.values.len() > 1 {
                        open.tasks.push((CpuTask::Nest(NestPlan::new(&sums)?), name));
                    }
                }
                Action::SetSize(set) => open.stop = stop(Stop::SetSize(set)),
                Action::Attend(attend) => open.tasks.push((CpuTask::Attend(attend), name)),
                Action::ScanScatter(scan) => open.tasks.push((CpuTask::ScanScatter(scan), name)),
                Action::Collective(c) => {
                    open.stop = stop(Stop::Exchange(HostCollective::new(c, rank, mesh)?))
                }
                Action::Host(call) => open.stop = stop(Stop::Host(call, instruction.source)),
                Action::Foreign(call) => open.stop = stop(Stop::Foreign(call, instruction.source)),
                Action::Control(Control::Test(test)) => open.stop = stop(Stop::Test(test)),
                Action::Control(_) => return Err(Error::internal("a program is not linked")),
            }
            open.writes.resize(open.tasks.len(), writes);
            if open.stop.is_some() {
                stretches.push(std::mem::take(&mut open));
            }
        }
        stretches.push(open);
        let usual = buffers.iter().map(|buffer| buffer.len).fold(0, usize::saturating_add) / stretches.len();
        let mut depth = 0;
        for stretch in &mut stretches {
            // A trip touches little of the stacks, which may be most of the memory.
            let made = stretch
                .writes
                .iter()
                .flatten()
                .map(|&id| &buffers[id])
                .filter(|buffer| buffer.base.is_none());
            stretch.work =
                if depth == 0 { usual } else { made.map(|buffer| buffer.len).fold(0, usize::saturating_add) };
            if let Some((Stop::Test(test), _)) = &mut stretch.stop {
                test.partner = homes[test.partner];
                depth += if test.is_first { 1 } else { -1 };
            }
        }
        pool.reserve(scratch_bytes, &step)?;
        Ok(CpuExecutable {
            name: step,
            pool: Rc::clone(pool),
            rank: Rc::clone(rank),
            stretches,
            buffers,
            scratch_bytes,
            host: HostBlock::new(host_bytes, &Rc::default())?,
            faults,
            symbols,
        })
    }

    fn run(&self, spans: &[Span], sizes: &mut [i64]) -> Result {
        let (cores, fault) = (&self.pool.cores, &OnceLock::new());
        let mut next = 0;
        while let Some(Stretch { tasks, writes, stop, work }) = self.stretches.get(next) {
            next += 1;
            memory::lend(spans, |mut buffers| {
                let run = |((task, name), writes): (&(CpuTask, String), &Vec<_>)| {
                    let _range = Range::new(name);
                    task.run(&Frame { buffers: buffers.loan(writes), sizes, cores, fault })
                };
                cores.enter(*work, || tasks.iter().zip(writes).try_for_each(run))
            })?;
            if let Some(&(fault, index)) = fault.get() {
                self.pool.fault.get_or_init(|| Error::of_index(index, &self.faults, fault));
            }
            let Some((stop, name)) = stop else { continue };
            let _range = Range::new(name);
            match stop {
                Stop::Exchange(exchange) => {
                    let _span =
                        tracing::debug_span!("collective", rank = self.rank.index(), op = %name).entered();
                    let sent = self.rank.within(name, || exchange.run(spans, sizes))?;
                    self.pool.sent_bytes.update(|bytes| bytes + sent as u64);
                }
                Stop::SetSize(SetSize { symbol, input, output }) => {
                    let at = eval(&input.offset, sizes)?;
                    let value = memory::lend(spans, |mut buffers| {
                        buffers.loan(&[]).elements::<i64>(input.buffer)?.get(at)
                    })?;
                    memory::find(spans, *output)?.write(&value.to_ne_bytes())?;
                    sizes[*symbol] = self.symbols[*symbol].nearest(value);
                }
                Stop::Test(test) => {
                    // A loop may run for long without meeting another rank.
                    self.rank.check()?;
                    if test.jumps(starts_trip(test, spans, sizes)?) {
                        next = test.partner + 1;
                    }
                }
                // The other ranks go on to collectives that this one will never join.
                Stop::Host(call, source) => {
                    self.call_host(call, source, spans, sizes).map_err(|e| self.rank.fail(e))?
                }
                Stop::Foreign(call, source) => {
                    let blame =
                        |cause| format!("the kernel `{}`, in {source}: {cause}", call.foreign.kernel.name);
                    super::foreign::run(call, spans, sizes).map_err(|cause| self.rank.fail(blame(cause)))?
                }
            }
        }
        Ok(())
    }

    /// The user's function gets a copy, so no memory is lent while it runs.
    fn call_host(&self, call: &HostCall, source: &Provenance, spans: &[Span], sizes: &[i64]) -> Result {
        self.pool.fault.get().cloned().map_or(Ok(()), Err)?;
        let (input, output) = (memory::find(spans, call.input)?, memory::find(spans, call.output)?);
        let mut bytes = vec![0; output.byte_len()];
        input.read(&mut bytes)?;
        call.run(source, self.rank.index(), sizes, output.dtype(), &mut bytes)?;
        output.write(&bytes)
    }
}

/// Whether the loop has another trip, to which its counter is then set.
fn starts_trip(test: &LoopTest, spans: &[Span], sizes: &mut [i64]) -> Result<bool> {
    let mut holds = [1];
    test.condition.into_iter().try_for_each(|condition| memory::find(spans, condition)?.read(&mut holds))?;
    let trip = test.next_trip(sizes[test.counter], eval(&test.length, sizes)?).filter(|_| holds != [0]);
    Ok(trip.map(|trip| sizes[test.counter] = trip).is_some())
}

/// The memory of `buffer` in this call.
fn locate<'a>(buffer: &Buffer, call: &Invocation<'a>, [arena, host]: [&'a HostBlock; 2]) -> Result<Span<'a>> {
    let given = |blocks: &'a [Block], index: usize| {
        bytes_of(
            blocks.get(index).ok_or_else(|| Error::internal(format!("no block for {:?}", buffer.place)))?,
        )
    };
    let (bytes, offset) = match buffer.place {
        Place::Input(index) => (given(call.inputs, index)?, 0),
        Place::Result(index) => (given(call.results, index)?, 0),
        Place::Scratch(offset) => (arena, offset),
        Place::Host(offset) => (host, offset),
    };
    bytes.span(offset, buffer.len, buffer.dtype)
}

impl Executable for CpuExecutable {
    fn is_stale(&self, _: &Invocation) -> bool {
        false
    }

    fn prepare(&mut self, _: &Invocation) -> Result {
        Ok(())
    }

    fn launch(&mut self, call: &Invocation) -> Result {
        // A later program that ran out of memory has taken the arena with it.
        self.pool.reserve(self.scratch_bytes, &self.name)?;
        let arena = self.pool.arena()?;
        arena.range(0, self.scratch_bytes)?.poison()?;
        let spans: Vec<_> = self
            .buffers
            .iter()
            .map(|buffer| locate(buffer, call, [&arena, &self.host]))
            .collect::<Result<_>>()?;
        let mut sizes = call.sizes.to_vec();
        sizes.resize(sizes.len().max(self.symbols.len()), 0);
        self.run(&spans, &mut sizes)
    }
}
