//! A loaded program: its sequence for each bucket of sizes, and the graphs that replay them.

use shardstep_collectives::DeviceSlice;
use shardstep_device::{Address, Graph, Stream};
use shardstep_sharding::{Expr, Role};

use super::{
    bucket::Bucket,
    exchange,
    memory::GpuBlock,
    pool::SharedPool,
    product,
    sequence::{Addresses, Sequence},
};
use crate::{
    Error, Result,
    compile::program::{Action, Buffer, Place, Program},
    executor::{Block, Call, Executable, Memory},
};

pub(super) struct CudaExecutable {
    variants: Vec<Variant>,
    program: Program,
    /// The sizes that choose a bucket, which are the same on all ranks.
    bucketed: Vec<usize>,
    /// Whether its kernels wait for those of other threads on the same GPU.
    waits_for_threads: bool,
    sizes: Block,
    /// What `sizes` holds.
    uploaded: Vec<i64>,
    status: Address,
    /// Last, so that the graphs go before all that they point to.
    pool: SharedPool,
}

struct Variant {
    bucket: Bucket,
    capture: Option<Capture>,
    sequence: Sequence,
}

/// A graph, which serves any call whose blocks lie where those of its capture did.
struct Capture {
    graph: Graph,
    blocks: Vec<(Address, usize)>,
}

impl CudaExecutable {
    /// All ranks call this together.
    pub fn load(pool: &SharedPool, program: Program) -> Result<Self> {
        let mut has_collectives = false;
        for instruction in &program.instructions {
            if let Action::Collective(collective) = &instruction.action {
                pool.group(&collective.axes)?;
                has_collectives = true;
            }
        }
        let votes = pool.rank.all_gather("loading a program", &library_sizes(&program))?;
        let is_bucketed = |&id: &usize| votes.iter().any(|vote| vote.get(id) == Some(&1));
        Ok(CudaExecutable {
            variants: Vec::new(),
            bucketed: (0..program.symbols.len()).filter(is_bucketed).collect(),
            waits_for_threads: has_collectives && pool.rank.shares_context(),
            sizes: pool.alloc(program.symbols.len() * size_of::<i64>())?,
            uploaded: Vec::new(),
            status: pool.faults.register(&program.faults)?,
            program,
            pool: pool.clone(),
        })
    }

    fn position(&self, call: &Call) -> Option<usize> {
        self.variants.iter().position(|variant| variant.bucket.contains(call.sizes))
    }

    /// The position of the variant for `call`, which all ranks make and warm up together if it is new.
    fn variant(&mut self, call: &Call) -> Result<usize> {
        if let Some(position) = self.position(call) {
            return Ok(position);
        }
        let (pool, bucket) = (&self.pool, Bucket::around(call.sizes, &self.bucketed));
        let _span = tracing::info_span!("warm_up", rank = pool.rank.index(), ?bucket).entered();
        let sequence = pool.together("a warm-up", || {
            let at = self.addresses(call)?;
            let sequence = Sequence::new(pool, &self.program, &bucket)?;
            // SAFETY: these are the program's places, and the work ends before this returns.
            unsafe { sequence.warm_up_products(pool, &self.program, &at) }?;
            Ok(sequence)
        })?;
        sequence.warm_up_exchanges(pool)?;
        self.variants.push(Variant { bucket, capture: None, sequence });
        Ok(self.variants.len() - 1)
    }

    fn addresses(&self, call: &Call) -> Result<Addresses> {
        let slice = |buffer: &Buffer| {
            let bytes = buffer.len.saturating_mul(buffer.dtype.bytes());
            let address = match buffer.place {
                Place::Scratch(offset) => self.pool.memory.scratch() + offset as Address,
                place => block(call, place)?.range(0, bytes)?,
            };
            Ok(DeviceSlice { address, bytes })
        };
        let buffers = self.program.buffers.iter().map(slice).collect::<Result<_>>()?;
        Ok(Addresses { buffers, sizes: GpuBlock::of(&self.sizes)?.address(), status: self.status })
    }

    /// Replays the variant's graph or, without one that fits, launches its steps one by one.
    fn enqueue(&self, variant: &Variant, call: &Call) -> Result {
        let stream = self.pool.queue.stream()?;
        // SAFETY: blocks are freed in the order of this stream, and the pool keeps the rest until it is idle.
        unsafe {
            match variant.graph(call) {
                Some(graph) => Ok(graph.launch(stream)?),
                None => variant.sequence.enqueue(stream, &self.addresses(call)?),
            }
        }
    }
}

impl Executable for CudaExecutable {
    fn is_stale(&self, call: &Call) -> bool {
        let lacks_graph =
            |at: usize| self.pool.rank.options().capture && self.variants[at].graph(call).is_none();
        self.position(call).is_none_or(lacks_graph)
    }

    fn prepare(&mut self, call: &Call) -> Result {
        let position = self.variant(call)?;
        if !self.pool.rank.options().capture {
            return Ok(());
        }
        let _span = tracing::info_span!("capture", rank = self.pool.rank.index()).entered();
        let (at, variant) = (self.addresses(call)?, &mut self.variants[position]);
        variant.capture = None;
        // The pool's own stream orders the frees of blocks, which a capture would swallow.
        let stream = Stream::new(&self.pool.gpu)?;
        // SAFETY: the graph is launched only while the call's blocks lie at these addresses.
        let graph = Graph::capture(&stream, || unsafe { variant.sequence.enqueue(&stream, &at) })?;
        graph.upload(self.pool.queue.stream()?)?;
        variant.capture = Some(Capture { graph, blocks: extents(call).collect() });
        self.pool.captures.update(|captures| captures + 1);
        Ok(())
    }

    fn launch(&mut self, call: &Call) -> Result {
        let position = self.variant(call)?;
        if self.uploaded != call.sizes {
            self.pool.write(&self.sizes, 0, bytemuck::cast_slice(call.sizes))?;
            call.sizes.clone_into(&mut self.uploaded);
        }
        self.pool.queue.mark()?;
        for &(_, place) in &self.program.outputs {
            block(call, place)?.written.set(self.pool.queue.now());
        }
        self.pool.sent_bytes.update(|bytes| bytes + self.variants[position].sequence.sent_bytes());
        let enqueue = || self.enqueue(&self.variants[position], call);
        if self.waits_for_threads { self.pool.in_step(enqueue) } else { enqueue() }
    }
}

impl Variant {
    fn graph(&self, call: &Call) -> Option<&Graph> {
        let Capture { graph, blocks } = self.capture.as_ref()?;
        extents(call).eq(blocks.iter().copied()).then_some(graph)
    }
}

/// The address and size of each block of a call. One that is not on the GPU matches no capture.
fn extents<'a>(call: &Call<'a>) -> impl Iterator<Item = (Address, usize)> + 'a {
    let extent = |block| GpuBlock::of(block).map_or((0, 0), |block| (block.address(), block.bytes()));
    call.inputs.iter().chain(call.results).map(extent)
}

fn block<'a>(call: &Call<'a>, place: Place) -> Result<&'a GpuBlock> {
    let block = match place {
        Place::Input(input) => call.inputs.get(input),
        Place::Result(result) => call.results.get(result),
        Place::Scratch(_) => None,
    };
    GpuBlock::of(block.ok_or_else(|| Error::internal(format!("a call has no block for {place:?}")))?)
}

/// For each size, 1 if this rank's library calls gain from buckets of it.
fn library_sizes(program: &Program) -> Vec<u8> {
    let mut used = vec![0; program.symbols.len()];
    for instruction in &program.instructions {
        let extents: Vec<&Expr> = match &instruction.action {
            Action::Matmul(matmul) => product::bucketed_extents(matmul, &program.buffers).iter().collect(),
            Action::Collective(c) => exchange::bucketed_counts(c, program.buffers[c.input].dtype),
            Action::Kernel(_) | Action::Attend(_) | Action::Sweep(_) => continue,
        };
        for extent in extents {
            extent.for_each_var(&mut |var| {
                if var.role == Role::Size {
                    used[var.id] = 1;
                }
            });
        }
    }
    used
}
