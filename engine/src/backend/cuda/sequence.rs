//! The launches that run a program for one bucket of sizes.

use std::{collections::HashSet, ops::Range};

use shardstep_device::{Address, Condition, Graph, Grid, Stream};

use super::{
    bucket::Bucket,
    codegen::launch::KernelLaunch,
    fork::Fork,
    memory::GpuBlock,
    pool::GpuPool,
    stream_op::{Addresses, LoadedCollective, LoadedKernel, StreamOp, has_side_streams, stream_op},
    trips::Trips,
};
use crate::{
    error::{Error, Result},
    ir::{
        kernel::BufferId,
        local::Pieces,
        program::{
            ALIGNMENT, Instruction, Place, Program,
            regions::{CaptureRegion, Mode},
        },
    },
};

pub(super) struct Sequence {
    /// For each instruction that has work on the GPU.
    steps: Vec<Option<StreamOp<LoadedKernel>>>,
    /// Without it, all steps go to one stream, in program order.
    fork: Option<Fork>,
    rank: usize,
    workspace: Address,
    /// In the arena, behind the program's own buffers.
    library_workspace: Address,
}

impl Sequence {
    /// Generates and loads all kernels, and makes room for them. The program's groups must be connected.
    pub fn new(
        pool: &GpuPool,
        program: &Program,
        regions: &[CaptureRegion],
        bucket: &Bucket,
    ) -> Result<Self> {
        // A program that is far too large is refused before any kernel is written for it.
        pool.memory.reserve(&pool.queue, &program.name, program.scratch_bytes, 0)?;
        let choices = regions.iter().flat_map(|region| {
            let CaptureRegion { instructions, mode, asks_host } = region;
            let in_graph =
                move |at: usize| *mode == Mode::Captured && !(*asks_host && at + 1 == instructions.end);
            instructions.clone().map(move |at| stream_op(pool, program, at, bucket, in_graph(at)))
        });
        let choices = choices.collect::<Result<Vec<_>>>()?;
        let (mut launches, mut workspace_bytes, mut library_bytes) = (Vec::new(), 0, 0);
        for choice in choices.iter().flatten() {
            match choice {
                StreamOp::Kernel(launch) | StreamOp::Collective(_, Some(launch)) => {
                    launches.push(launch);
                    workspace_bytes = launch.workspace_bytes.max(workspace_bytes);
                }
                StreamOp::LoopTest(on_host, in_graph) => {
                    launches.extend([on_host].into_iter().chain(in_graph))
                }
                StreamOp::Gemm(gemm) => library_bytes = gemm.workspace_bytes().max(library_bytes),
                StreamOp::Copy(_) | StreamOp::Collective(_, None) => {}
            }
        }
        let scratch_bytes = program.scratch_bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        pool.memory.reserve(
            &pool.queue,
            &program.name,
            scratch_bytes.saturating_add(library_bytes),
            workspace_bytes,
        )?;

        let fork = if has_side_streams(pool) { Fork::new(&pool.gpu, program)? } else { None };
        let (functions, mut loaded) = (pool.kernels.load(&launches)?, 0);
        let (mut steps, mut choices) = (Vec::new(), choices.into_iter());
        for region in regions {
            let mut follows_kernel = false;
            for (instruction, choice) in
                program.instructions[region.instructions.clone()].iter().zip(&mut choices)
            {
                follows_kernel &= fork.is_none() || instruction.after.is_empty();
                let overlap = pool.kernels.target().dependent_launch && follows_kernel;
                follows_kernel =
                    choice.as_ref().map_or(follows_kernel, |step| matches!(step, StreamOp::Kernel(_)));
                let mut load = |KernelLaunch { maps, buffers, blocks, threads, shared_bytes, .. },
                                overlap| {
                    loaded += 1;
                    let grid = Grid { blocks, threads, shared_bytes, overlap };
                    let maps = maps
                        .iter()
                        .map(|mapped| (mapped.clone(), program.buffers[mapped.buffer()].clone()))
                        .collect();
                    LoadedKernel { function: functions[loaded - 1].clone(), grid, maps, buffers }
                };
                steps.push(choice.map(|choice| match choice {
                    StreamOp::Kernel(launch) => StreamOp::Kernel(load(launch, overlap)),
                    StreamOp::Gemm(gemm) => StreamOp::Gemm(gemm),
                    StreamOp::Copy(buffers) => StreamOp::Copy(buffers),
                    StreamOp::LoopTest(on_host, in_graph) => {
                        StreamOp::LoopTest(load(on_host, false), in_graph.map(|launch| load(launch, false)))
                    }
                    StreamOp::Collective(exchange, counts) => {
                        StreamOp::Collective(exchange, counts.map(|launch| load(launch, false)))
                    }
                }));
            }
        }
        let library_workspace = pool.memory.scratch() + scratch_bytes as Address;
        Ok(Sequence {
            steps,
            fork,
            rank: pool.rank.index(),
            workspace: pool.memory.workspace(),
            library_workspace,
        })
    }

    /// Has the library load the kernel of each GEMM, by running it or, where that would write an argument,
    /// by rehearsing it. This needs no memory beyond the program's own.
    ///
    /// # Safety
    /// As for [`Sequence::enqueue`].
    pub unsafe fn warm_up_gemms(&self, pool: &GpuPool, program: &Program, at: &Addresses) -> Result {
        pool.queue.finish()?;
        let (running, rehearsing) = (Stream::new(&pool.gpu)?, Stream::new(&pool.gpu)?);
        for step in self.steps.iter().flatten() {
            let StreamOp::Gemm(gemm) = step else { continue };
            let start = |buffer: &BufferId| at.buffers[*buffer].address;
            // SAFETY: the pool is idle, so its arena and the results are free, and the work ends below.
            let enqueue = |stream| unsafe { gemm.enqueue(stream, start, self.library_workspace) };
            match program.buffers[gemm.output()].place {
                // Another thread's set-up can spoil a rehearsal. A failure of its own will show again in the capture.
                Place::Input(_) => drop(Graph::rehearse(&rehearsing, || enqueue(&rehearsing))),
                _ => enqueue(&running)?,
            }
        }
        pool.queue.finish_other(&running)
    }

    /// The bytes that this rank sends in some `instructions`. A whole loop among them counts as making all its `trips`.
    pub fn sent_bytes(&self, program: &Program, instructions: Range<usize>, trips: &Trips) -> u64 {
        let (mut at, mut sent) = (instructions.start, 0u64);
        while at < instructions.end {
            let test = program.instructions[at].action.loop_test();
            if let Some(StreamOp::Collective(exchange, _)) = &self.steps[at] {
                sent += exchange.sent_bytes as u64;
            } else if let Some(test) =
                test.filter(|test| test.is_first && instructions.contains(&test.partner))
            {
                let body = self.sent_bytes(program, at + 1..test.partner, trips);
                (at, sent) =
                    (test.partner, sent.saturating_add(body.saturating_mul(trips.most(test) as u64)));
            }
            at += 1;
        }
        sent
    }

    fn collectives(&self) -> impl Iterator<Item = &LoadedCollective> {
        self.steps.iter().filter_map(|step| {
            if let Some(StreamOp::Collective(exchange, _)) = step { Some(exchange) } else { None }
        })
    }

    /// Makes the connections that the collectives need. All ranks call this together.
    ///
    /// # Safety
    /// As for [`Sequence::enqueue`].
    pub unsafe fn warm_up_collectives(&self, pool: &GpuPool, program: &Program, at: &Addresses) -> Result {
        let mut seen = HashSet::new();
        for LoadedCollective { collective: c, group, operation, element, .. } in self.collectives() {
            // Members must skip the same ones, and only pitched pieces look alike to all.
            let is_new = matches!(c.pieces, Pieces::Listed { .. })
                || seen.insert((&c.axes, c.pattern, &c.pieces, element));
            if !is_new || !group.needs_warm_up() {
                continue;
            }
            let mut output = at.buffers[c.output];
            let writes_argument = matches!(program.buffers[c.output].place, Place::Input(_));
            let spare = writes_argument
                .then(|| pool.alloc(output.bytes))
                .transpose()
                .map_err(|e| pool.rank.fail(e))?;
            if let Some(spare) = &spare {
                output.address = GpuBlock::of(spare)?.address();
            }
            // SAFETY: the work follows all earlier work, and blocks are freed in the order of this stream.
            unsafe { group.warm_up(pool.queue.stream()?, operation, *element, at.buffers[c.input], output) }?;
        }
        Ok(())
    }

    /// Captures the `instructions` of a region on the first of `streams`. Each loop among them becomes a conditional
    /// node, whose body is captured on the next. Side streams stay in the outermost capture, so only that `may_fork`.
    ///
    /// # Safety
    /// As for [`Sequence::enqueue`].
    pub unsafe fn record(
        &self,
        streams: &[Stream],
        program: &Program,
        Range { mut start, end }: Range<usize>,
        at: &Addresses,
        may_fork: bool,
    ) -> Result {
        let in_graph =
            |index: usize| match (&self.steps[index], program.instructions[index].action.loop_test()) {
                (Some(StreamOp::LoopTest(_, Some(kernel))), Some(test)) => {
                    Some((index, kernel, test.partner))
                }
                _ => None,
            };
        let (stream, inner) = (&streams[0], &streams[1..]);
        // SAFETY: the caller vouches for the places, and a loop test takes a condition's handle.
        unsafe {
            loop {
                let first = (start..end).find_map(in_graph);
                let mut plain = start..first.map_or(end, |first| first.0);
                match may_fork {
                    true => self.enqueue(stream, program, plain, at)?,
                    false => plain.try_for_each(|index| {
                        self.enqueue_step(stream, index, &program.instructions[index], at)
                    })?,
                }
                let Some((index, first, partner)) = first else { return Ok(()) };
                let last = in_graph(partner).ok_or_else(|| Error::internal("a loop is partly in a graph"))?.1;
                let condition = Condition::new(stream)?;
                let handle = condition.handle();
                first.launch(stream, at, handle)?;
                condition.repeat(&inner[0], || {
                    self.record(inner, program, index + 1..partner, at, false)?;
                    last.launch(&inner[0], at, handle)
                })?;
                start = partner + 1;
            }
        }
    }

    /// Enqueues some of the instructions of `program`, none of which runs on the host. Only the last may be a loop test.
    ///
    /// # Safety
    /// This must have been made for `program`, and `at` give its places. They and the pool must outlive the work.
    pub unsafe fn enqueue(
        &self,
        stream: &Stream,
        program: &Program,
        instructions: Range<usize>,
        at: &Addresses,
    ) -> Result {
        // SAFETY: the caller vouches for it.
        let enqueue = |stream: &Stream, index: usize| unsafe {
            self.enqueue_step(stream, index, &program.instructions[index], at)
        };
        match &self.fork {
            Some(fork) => fork.enqueue(stream, program, instructions, enqueue),
            None => instructions.into_iter().try_for_each(|index| enqueue(stream, index)),
        }
    }

    /// # Safety
    /// As for [`Sequence::enqueue`].
    unsafe fn enqueue_step(
        &self,
        stream: &Stream,
        index: usize,
        instruction: &Instruction,
        at: &Addresses,
    ) -> Result {
        let Some(step) = &self.steps[index] else { return Ok(()) };
        let start = |buffer: &BufferId| at.buffers[*buffer].address;
        let _range = shardstep_device::Range::new(instruction);
        // SAFETY: a checked program stays inside its buffers, for which the caller vouches.
        unsafe {
            let launch = |kernel: &LoadedKernel| kernel.launch(stream, at, self.workspace);
            match step {
                StreamOp::Kernel(kernel) => launch(kernel),
                StreamOp::LoopTest(on_host, _) => on_host.launch(stream, at, at.verdict),
                StreamOp::Copy([from, to]) => {
                    Ok(stream.copy(start(from), start(to), at.buffers[*to].bytes)?)
                }
                StreamOp::Gemm(gemm) => gemm.enqueue(stream, start, self.library_workspace),
                StreamOp::Collective(
                    LoadedCollective { collective, group, operation, element, .. },
                    counts,
                ) => {
                    let _span =
                        tracing::debug_span!("collective", rank = self.rank, op = %instruction).entered();
                    let counts = counts.as_ref().map(launch).transpose()?.map(|()| at.counts);
                    let counts = counts.or(collective.counts.map(|buffer| at.buffers[buffer].address));
                    let buffers = [collective.input, collective.output].map(|buffer| at.buffers[buffer]);
                    Ok(group.enqueue_live(stream, operation, *element, buffers, counts)?)
                }
            }
        }
    }
}
