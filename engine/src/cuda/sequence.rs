//! The launches that run a program for one bucket of sizes. They all go to one stream, in program order.

use std::{collections::HashSet, rc::Rc};

use shardstep_collectives::{Collective as Operation, DeviceGroup, DeviceSlice, Element};
use shardstep_device::{Address, Function, Grid, Stream};

use super::{
    bucket::Bucket,
    codegen::{self, Launch},
    exchange,
    memory::GpuBlock,
    pool::Pool,
    product::LibraryProduct,
};
use crate::{
    Result,
    compile::{
        local::Pieces,
        program::{ALIGNMENT, Action, BufferId, Collective, Place, Program},
    },
    wire,
};

/// Where everything lies in one run of a program.
pub(super) struct Addresses {
    pub buffers: Vec<DeviceSlice>,
    pub sizes: Address,
    pub status: Address,
}

/// A step, where `K` is a generated kernel before or after it is loaded.
enum Step<K> {
    Kernel(K),
    Product(LibraryProduct),
    Exchange(Exchange),
}

struct LoadedKernel {
    function: Rc<Function>,
    grid: Grid,
    buffers: Vec<BufferId>,
}

struct Exchange {
    collective: Collective,
    group: DeviceGroup,
    operation: Operation,
    element: Element,
    sent_bytes: usize,
}

pub(super) struct Sequence {
    steps: Vec<Step<LoadedKernel>>,
    workspace: Address,
    /// In the arena, behind the program's own buffers.
    library_workspace: Address,
}

impl Sequence {
    /// Chooses and loads all kernels, and makes room for them. The program's groups must be connected.
    pub fn new(pool: &Pool, program: &Program, bucket: &Bucket) -> Result<Self> {
        let choices =
            (0..program.instructions.len()).filter_map(|i| choose(pool, program, i, bucket).transpose());
        let choices = choices.collect::<Result<Vec<_>>>()?;
        let (mut sources, mut workspace_bytes, mut library_bytes) = (Vec::new(), 0, 0);
        for choice in &choices {
            match choice {
                Step::Kernel(launch) => {
                    sources.push(&launch.source[..]);
                    workspace_bytes = launch.workspace_bytes.max(workspace_bytes);
                }
                Step::Product(product) => library_bytes = product.workspace_bytes().max(library_bytes),
                Step::Exchange(_) => {}
            }
        }
        let scratch_bytes = program.scratch_bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        pool.memory.reserve(&pool.queue, scratch_bytes.saturating_add(library_bytes), workspace_bytes)?;

        let (functions, mut loaded) = (pool.kernels.load(&sources)?, 0);
        let mut steps = Vec::new();
        for choice in choices {
            let overlap = pool.kernels.target().overlap && matches!(steps.last(), Some(Step::Kernel(_)));
            steps.push(match choice {
                Step::Kernel(Launch { buffers, blocks, threads, .. }) => {
                    let function = functions[loaded].clone();
                    loaded += 1;
                    Step::Kernel(LoadedKernel { function, grid: Grid { blocks, threads, overlap }, buffers })
                }
                Step::Product(product) => Step::Product(product),
                Step::Exchange(exchange) => Step::Exchange(exchange),
            });
        }
        let library_workspace = pool.memory.scratch() + scratch_bytes as Address;
        Ok(Sequence { steps, workspace: pool.memory.workspace(), library_workspace })
    }

    /// Runs each library product once, since its first run loads its kernel. Only scratch space is written.
    ///
    /// # Safety
    /// As for [`Sequence::enqueue`].
    pub unsafe fn warm_up_products(&self, pool: &Pool, program: &Program, at: &Addresses) -> Result {
        let products = || {
            self.steps
                .iter()
                .filter_map(|step| if let Step::Product(product) = step { Some(product) } else { None })
        };
        let is_scratch = |buffer: BufferId| matches!(program.buffers[buffer].place, Place::Scratch(_));
        let outputs = products().map(|product| product.buffers[2]).filter(|&out| !is_scratch(out));
        let spare = pool.alloc(outputs.map(|out| at.buffers[out].bytes).max().unwrap_or(0))?;
        pool.queue.finish()?;
        let stream = Stream::new(&pool.gpu)?;
        for product in products() {
            let mut starts = product.buffers.map(|buffer| at.buffers[buffer].address);
            if !is_scratch(product.buffers[2]) {
                starts[2] = GpuBlock::of(&spare)?.address();
            }
            // SAFETY: the pool is idle, so its arena is free, and the spare block is kept until the work ends.
            unsafe { product.enqueue(&stream, starts, self.library_workspace) }?;
        }
        pool.queue.finish_other(&stream)
    }

    /// The bytes that this rank sends in one run.
    pub fn sent_bytes(&self) -> u64 {
        self.steps.iter().map(|step| if let Step::Exchange(e) = step { e.sent_bytes as u64 } else { 0 }).sum()
    }

    /// Makes the connections that the collectives need. All ranks call this together, with idle pools.
    pub fn warm_up_exchanges(&self, pool: &Pool) -> Result {
        let (stream, mut seen) = (Stream::new(&pool.gpu)?, HashSet::new());
        for step in &self.steps {
            // Members must skip the same ones, and only pitched pieces look alike to all.
            if let Step::Exchange(Exchange { collective: c, group, operation, element, .. }) = step
                && (matches!(c.pieces, Pieces::Listed { .. })
                    || seen.insert((&c.axes, c.pattern, &c.pieces, element)))
            {
                group.warm_up(&stream, operation, *element)?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// `at` must give the places of the program that this was made for. They and the pool must outlive the work.
    pub unsafe fn enqueue(&self, stream: &Stream, at: &Addresses) -> Result {
        let start = |buffer: &BufferId| at.buffers[*buffer].address;
        for step in &self.steps {
            // SAFETY: a checked program stays inside its buffers, and these are the parameters of a `Launch`.
            unsafe {
                match step {
                    Step::Kernel(LoadedKernel { function, grid, buffers }) => {
                        let shared = [at.sizes, at.status, self.workspace];
                        let arguments: Vec<_> = buffers.iter().map(start).chain(shared).collect();
                        function.launch(stream, *grid, &arguments)?;
                    }
                    Step::Product(product) => {
                        product.enqueue(
                            stream,
                            product.buffers.each_ref().map(start),
                            self.library_workspace,
                        )?;
                    }
                    Step::Exchange(Exchange { collective, group, operation, element, .. }) => {
                        let (input, output) = (at.buffers[collective.input], at.buffers[collective.output]);
                        group.enqueue(stream, operation, *element, input, output)?;
                    }
                }
            }
        }
        Ok(())
    }
}

/// How to run instruction `index`, unless it has nothing to do.
fn choose(pool: &Pool, program: &Program, index: usize, bucket: &Bucket) -> Result<Option<Step<Launch>>> {
    let action = &program.instructions[index].action;
    if let Action::Collective(collective) = action {
        let group = pool.group(&collective.axes)?;
        let (seat, dtype) = ((group.member(), group.size()), program.buffers[collective.input].dtype);
        let operation = exchange::operation(collective, bucket, seat)?;
        let (element, sent_bytes) = (wire::element(dtype), wire::sent_bytes(&operation, seat, dtype));
        return Ok(Some(Step::Exchange(Exchange {
            collective: collective.clone(),
            group,
            operation,
            element,
            sent_bytes,
        })));
    }
    if let Action::Matmul(matmul) = action
        && let Some(product) = LibraryProduct::plan(&pool.gpu, matmul, &program.buffers, bucket)?
    {
        return Ok(Some(Step::Product(product)));
    }
    Ok(codegen::generate(program, index, pool.kernels.target())?.map(Step::Kernel))
}
