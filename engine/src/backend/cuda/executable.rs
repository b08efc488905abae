//! A loaded program: its sequence for each bucket of sizes, and the graphs that replay them.

use shardstep_collectives::{DeviceSlice, PeerBoard};
use shardstep_device::{Address, Graph, Stream};
use shardstep_sharding::{Expr, Role};

use super::{
    bucket::Bucket,
    exchange, gemm,
    legs::Leg,
    memory::GpuBlock,
    pool::SharedPool,
    sequence::Sequence,
    stream_op::{Addresses, has_side_streams},
    trips::Trips,
};
use crate::{
    backend::executor::{Block, Executable, Executor, Invocation, Memory},
    error::{Error, Result},
    ir::program::{
        Action, Buffer, Instruction, Place, Program, Stream as ProgramStream,
        choice::KernelKind,
        regions::{CaptureRegion, Mode},
    },
};

/// The bits of a rank's vote on the buckets of a size.
const BY_POWERS: u8 = 1;
const AT_BOUND: u8 = 2;

pub(super) struct CudaExecutable {
    variants: Vec<BucketVariant>,
    program: Program,
    /// The sizes that choose a bucket, which are the same on all ranks.
    bucketed: Vec<usize>,
    /// Those that have a bucket of their own at their bound, with that.
    bounds: Vec<(usize, i64)>,
    regions: Vec<CaptureRegion>,
    legs: Vec<Leg>,
    /// The sizes, and then the counts of the collective that is running.
    sizes: Block,
    /// What `sizes` holds.
    uploaded: Vec<i64>,
    status: Address,
    pinned: Address,
    /// Last, so that the graphs go before all that they point to.
    pool: SharedPool,
}

struct BucketVariant {
    bucket: Bucket,
    capture: Option<Capture>,
    sequence: Sequence,
}

/// The graph of each region that has one. They serve any call whose blocks lie where those of the capture did.
struct Capture {
    graphs: Vec<Option<Graph>>,
    blocks: Vec<(Address, usize)>,
}

impl CudaExecutable {
    /// All ranks call this together.
    pub fn load(pool: &SharedPool, program: Program) -> Result<Self> {
        for instruction in &program.instructions {
            if let Action::Collective(collective) = &instruction.action {
                pool.group(&collective.axes)?;
            }
        }
        let pinned =
            pool.together("pinning memory", || pool.memory.pinned(program.host_bytes, &program.name))?;
        let votes = pool.rank.all_gather("loading a program", &library_sizes(&program))?;
        let voted = |bit: u8| {
            Vec::from_iter(
                (0..program.symbols.len())
                    .filter(|&id| votes.iter().any(|vote| vote.get(id).is_some_and(|bits| bits & bit != 0))),
            )
        };
        let room_for_counts = if program.symbols.iter().any(|symbol| symbol.is_from_data) {
            2 * PeerBoard::MOST_RANKS
        } else {
            0
        };
        let repeatable = |instruction: &Instruction| match &instruction.action {
            // A conditional node's body has one stream, on which nothing would overlap.
            _ if instruction.stream != ProgramStream::Main && has_side_streams(pool) => false,
            Action::Collective(collective) => {
                pool.group(&collective.axes).is_ok_and(|group| group.may_repeat_in_graph())
            }
            _ => instruction.choice.kind != KernelKind::Copy,
        };
        let (regions, legs) =
            (program.regions(pool.rank.options().capture, repeatable), Leg::all(pool, &program)?);
        Ok(CudaExecutable {
            variants: Vec::new(),
            bucketed: voted(BY_POWERS),
            bounds: voted(AT_BOUND)
                .into_iter()
                .map(|id| (id, program.symbols[id].greatest() as i64))
                .collect(),
            legs,
            regions,
            sizes: pool.alloc((program.symbols.len() + room_for_counts) * size_of::<i64>())?,
            uploaded: Vec::new(),
            status: pool.faults.register(&program.faults)?,
            pinned,
            program,
            pool: pool.clone(),
        })
    }

    fn position(&self, call: &Invocation) -> Option<usize> {
        self.variants.iter().position(|variant| variant.bucket.contains(call.sizes))
    }

    /// The position of the variant for `call`, which all ranks make and warm up together if it is new.
    fn variant(&mut self, call: &Invocation) -> Result<usize> {
        if let Some(position) = self.position(call) {
            return Ok(position);
        }
        let (pool, bucket) =
            (&self.pool, Bucket::around(call.sizes, &self.bucketed).parted_at(call.sizes, &self.bounds));
        let _span = tracing::info_span!("warm_up", rank = pool.rank.index(), ?bucket).entered();
        let sequence = pool.together("a warm-up", || {
            let at = self.addresses(call)?;
            let sequence = Sequence::new(pool, &self.program, &self.regions, &bucket)?;
            // SAFETY: these are the program's places, and the work ends before this returns.
            unsafe { sequence.warm_up_gemms(pool, &self.program, &at) }?;
            Ok(sequence)
        })?;
        // SAFETY: as above.
        unsafe { sequence.warm_up_collectives(pool, &self.program, &self.addresses(call)?) }?;
        self.variants.push(BucketVariant { bucket, capture: None, sequence });
        Ok(self.variants.len() - 1)
    }

    fn addresses(&self, call: &Invocation) -> Result<Addresses> {
        let slice = |buffer: &Buffer| {
            let bytes = buffer.bytes();
            let address = match buffer.place {
                Place::Scratch(offset) => self.pool.memory.scratch() + offset as Address,
                Place::Host(offset) => self.pinned + offset as Address,
                place => block(call, place)?.range(0, bytes)?,
            };
            Ok(DeviceSlice { address, bytes })
        };
        let buffers = self.program.buffers.iter().map(slice).collect::<Result<_>>()?;
        let sizes = GpuBlock::of(&self.sizes)?.address();
        let counts = sizes + (self.program.symbols.len() * size_of::<i64>()) as Address;
        Ok(Addresses { buffers, sizes, counts, status: self.status, verdict: self.pool.verdict.address() })
    }

    /// Enqueues the work from instruction `at` on, up to a call on the host or the end, and gives that position.
    /// It replays each region's graph, and launches the instructions one by one where there is none that fits.
    fn enqueue(
        &self,
        mut at: usize,
        variant: &BucketVariant,
        call: &Invocation,
        trips: &mut Trips,
    ) -> Result<usize> {
        let (pool, program, capture) = (&self.pool, &self.program, variant.capture_for(call));
        let test_at = |at: usize| program.instructions[at].action.loop_test();
        loop {
            let number = self.regions.partition_point(|region| region.instructions.end <= at);
            let Some(region) = self.regions.get(number).filter(|region| region.mode != Mode::Host) else {
                return Ok(at);
            };
            let (stream, mut end) = (pool.queue.stream()?, region.instructions.end);
            pool.queue.name(&self.leg(at).name);
            // SAFETY: blocks are freed in the order of this stream, and the pool keeps the rest until it is idle.
            let asks_host = unsafe {
                match capture.and_then(|capture| capture.graphs[number].as_ref()) {
                    Some(graph) => graph.launch(stream).map(|()| region.asks_host)?,
                    None => {
                        end = (at..end).find(|&at| test_at(at).is_some()).map_or(end, |test| test + 1);
                        variant
                            .sequence
                            .enqueue(stream, program, at..end, &self.addresses(call)?)
                            .map(|()| true)?
                    }
                }
            };
            pool.sent_bytes
                .update(|bytes| bytes.saturating_add(variant.sequence.sent_bytes(program, at..end, trips)));
            at = match test_at(end - 1).filter(|_| asks_host) {
                Some(test) if test.jumps(trips.starts(test, &pool.queue, &pool.verdict)?) => test.partner + 1,
                _ => end,
            };
        }
    }

    fn leg(&self, at: usize) -> &Leg {
        &self.legs[self.legs.partition_point(|leg| leg.end < at)]
    }

    fn call_host(&self, instruction: &Instruction, leg: &Leg, call: &Invocation) -> Result {
        let Action::Host(host) = &instruction.action else {
            return Err(Error::internal("no call on the host"));
        };
        let (_range, at) = (shardstep_device::Range::new(instruction), self.addresses(call)?);
        let (rank, dtype) = (self.pool.rank.index(), self.program.buffers[host.output].dtype);
        let run = |bytes: &mut [u8]| {
            let mut sizes = vec![0; self.program.symbols.len()];
            match sizes.len() == call.sizes.len() {
                true => sizes.copy_from_slice(call.sizes),
                false => self.pool.read(&self.sizes, 0, bytemuck::cast_slice_mut(&mut sizes))?,
            }
            host.run(&instruction.source, rank, &sizes, dtype, bytes)
        };
        // SAFETY: these are its buffers.
        unsafe { self.pool.call_host(&leg.name, at.buffers[host.input], at.buffers[host.output], run) }
    }

    fn has_graphs(&self) -> bool {
        self.regions.iter().any(|region| region.mode == Mode::Captured)
    }

    /// Comes before a graph is destroyed. The driver would wait without a deadline for a loop that still runs in it.
    fn await_loops(&self) {
        let has_loops = self.program.instructions.iter().any(|step| step.action.loop_test().is_some());
        if has_loops && self.variants.iter().any(|variant| variant.capture.is_some()) {
            self.pool.queue.drain();
        }
    }
}

impl Drop for CudaExecutable {
    fn drop(&mut self) {
        self.await_loops();
    }
}

impl Executable for CudaExecutable {
    fn is_stale(&self, call: &Invocation) -> bool {
        self.position(call)
            .is_none_or(|at| self.has_graphs() && self.variants[at].capture_for(call).is_none())
    }

    fn prepare(&mut self, call: &Invocation) -> Result {
        let position = self.variant(call)?;
        if !self.has_graphs() {
            return Ok(());
        }
        let _span = tracing::info_span!("capture", rank = self.pool.rank.index()).entered();
        self.await_loops();
        let (at, variant) = (self.addresses(call)?, &mut self.variants[position]);
        variant.capture = None;
        // The pool's own stream orders the frees of blocks, which a capture would swallow.
        let streams = (0..=deepest_loop(&self.program)).map(|_| Stream::new(&self.pool.gpu));
        let streams = streams.collect::<Result<Vec<_>, _>>()?;
        let capture = |region: &CaptureRegion| {
            // SAFETY: the graph is launched only while the call's blocks lie at these addresses.
            let enqueue = || unsafe {
                variant.sequence.record(&streams, &self.program, region.instructions.clone(), &at, true)
            };
            let graph = Graph::capture(&streams[0], enqueue)?;
            graph.upload(self.pool.queue.stream()?)?;
            self.pool.captures.update(|captures| captures + 1);
            Ok(graph)
        };
        let graphs = self
            .regions
            .iter()
            .map(|region| (region.mode == Mode::Captured).then(|| capture(region)).transpose());
        variant.capture =
            Some(Capture { graphs: graphs.collect::<Result<_>>()?, blocks: extents(call).collect() });
        Ok(())
    }

    fn launch(&mut self, call: &Invocation) -> Result {
        let position = self.variant(call)?;
        let (pool, variant) = (&self.pool, &self.variants[position]);
        if self.uploaded != call.sizes {
            pool.write(&self.sizes, 0, bytemuck::cast_slice(call.sizes))?;
            call.sizes.clone_into(&mut self.uploaded);
        }
        pool.queue.mark()?;
        let (mut at, mut trips) = (0, Trips::new(&self.program.symbols, call.sizes));
        while at <= self.program.instructions.len() {
            let leg = self.leg(at);
            let mut enqueue = || self.enqueue(at, variant, call, &mut trips).map(|end| at = end);
            let waits_for_threads = leg.has_collectives && pool.rank.shares_context();
            let enqueued = pool
                .rank
                .within(&leg.name, || if waits_for_threads { pool.in_step(enqueue) } else { enqueue() });
            let call_host =
                |()| self.program.instructions.get(at).map_or(Ok(()), |host| self.call_host(host, leg, call));
            // The other ranks go on to collectives that this one will never join.
            enqueued.and_then(call_host).map_err(|e| pool.rank.fail(e))?;
            at += 1;
        }
        for &(_, place) in &self.program.outputs {
            block(call, place)?.written.set(pool.queue.now());
        }
        Ok(())
    }
}

impl BucketVariant {
    fn capture_for(&self, call: &Invocation) -> Option<&Capture> {
        self.capture.as_ref().filter(|capture| extents(call).eq(capture.blocks.iter().copied()))
    }
}

/// The address and size of each block of a call. One that is not on the GPU matches no capture.
fn extents<'a>(call: &Invocation<'a>) -> impl Iterator<Item = (Address, usize)> + 'a {
    let extent = |block| GpuBlock::of(block).map_or((0, 0), |block| (block.address(), block.bytes()));
    call.inputs.iter().chain(call.results).map(extent)
}

fn block<'a>(call: &Invocation<'a>, place: Place) -> Result<&'a GpuBlock> {
    let block = match place {
        Place::Input(input) => call.inputs.get(input),
        Place::Result(result) => call.results.get(result),
        Place::Scratch(_) | Place::Host(_) => None,
    };
    GpuBlock::of(block.ok_or_else(|| Error::internal(format!("a call has no block for {place:?}")))?)
}

/// How many loops lie within each other at most.
fn deepest_loop(program: &Program) -> usize {
    let tests = program.instructions.iter().filter_map(|instruction| instruction.action.loop_test());
    let depths = tests.scan(0, |depth, test| {
        *depth = if test.is_first { *depth + 1 } else { *depth - 1 };
        Some(*depth)
    });
    depths.max().unwrap_or(0)
}

/// For each size, 1 if this rank's library calls gain from buckets of it.
fn library_sizes(program: &Program) -> Vec<u8> {
    let mut used = vec![0; program.symbols.len()];
    for instruction in &program.instructions {
        let (extents, bit): (Vec<&Expr>, _) = match (&instruction.action, instruction.choice.kind) {
            (Action::Matmul(matmul), KernelKind::BoundedGemm) => (matmul.shape.iter().collect(), AT_BOUND),
            (Action::Matmul(matmul), KernelKind::LibraryGemm) => {
                (gemm::bucketed_extents(matmul, &program.buffers).iter().collect(), BY_POWERS)
            }
            (Action::Collective(c), _) => {
                (exchange::bucketed_counts(c, program.buffers[c.input].dtype), BY_POWERS)
            }
            _ => continue,
        };
        for extent in extents {
            extent.for_each_var(&mut |var| {
                if var.role == Role::Size && !program.symbols[var.id].is_from_data {
                    used[var.id] |= bit;
                }
            });
        }
    }
    used
}
