//! What all the arrays and steps of a rank share, and keep alive.

use std::{
    cell::{Cell, RefCell},
    ffi::c_void,
    rc::Rc,
};

use shardstep_launch::Rank;
use shardstep_sharding::{Layout, Mesh};

use super::{debug::Debugger, device::Device, ledger::Ledger, lockstep::Lockstep};
use crate::{
    backend::executor::{Block, Executable, Executor, Invocation, Rows},
    error::{Error, Result},
    ir::{
        dag::Guard,
        graph::Graph,
        program::{Program, deadlock},
    },
    passes::{Compiled, budget, compile, module::Module, shard::plan::ShardingPlan, target::Target},
};

/// The stream and the scratch space that all the steps of a rank share. [`Job::pool`](crate::Job::pool) lends it.
///
/// The steps may be called and dropped in any order, and their scratch space costs that of the largest.
pub struct Pool {
    pub(crate) executor: Rc<dyn Executor>,
    pub(crate) ranks: Lockstep,
    pub(crate) mesh: Mesh,
    pub(crate) target: Target,
    /// Whether the job only plans, as the first rank of a mesh whose other ranks do not exist.
    pub(crate) is_dry: bool,
    pub(crate) device: Device,
    pub(crate) compiles: Cell<usize>,
    pub(crate) copied_bytes: Cell<u64>,
    pub(crate) ledger: RefCell<Ledger>,
    pub(crate) debugger: Option<Debugger>,
    pub(crate) random: Cell<super::random::RandomState>,
    steps: Cell<u64>,
}

/// A program that is ready to run, with the rest of its [`Compiled`].
pub(crate) struct LoadedProgram {
    pub executable: Box<dyn Executable>,
    pub layouts: Vec<Layout>,
    pub guards: Vec<Guard>,
}

impl Pool {
    /// Runs `work` with all of this rank's GPU work on the `CUstream` `stream`, in order with whatever the
    /// caller puts there. The host waits for the GPU before `work` and after it. Graphs need no new capture.
    ///
    /// # Safety
    /// The stream must belong to the primary context of the rank's GPU, which is current on the rank's thread.
    /// It must outlive this call, and not be captured meanwhile.
    pub unsafe fn on_stream<T>(&self, stream: *mut c_void, work: impl FnOnce() -> T) -> Result<T> {
        struct Restore<'a>(&'a Pool, Option<*mut c_void>);

        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                // SAFETY: an outer call vouches for its stream. If the job has failed, the pool's own is safe.
                let _cannot_fail =
                    unsafe { self.0.executor.redirect(self.1).or_else(|_| self.0.executor.redirect(None)) };
            }
        }

        // SAFETY: the caller vouches for the stream, which is replaced before this returns or unwinds.
        let _restore = Restore(self, unsafe { self.executor.redirect(Some(stream)) }?);
        Ok(work())
    }

    pub(crate) fn new(ranks: Rc<Rank>, mesh: Mesh, target: Target, is_dry: bool) -> Result<Self> {
        let device = if ranks.gpu().is_some() { Device::Cuda } else { Device::Cpu };
        let executor = match device {
            Device::Cpu => crate::backend::cpu::executor::executor(&ranks, &mesh)?,
            Device::Cuda => crate::backend::cuda::executor(&ranks, &mesh)?,
        };
        Ok(Pool {
            executor,
            ranks: Lockstep(ranks),
            mesh,
            target,
            is_dry,
            device,
            compiles: Cell::new(0),
            copied_bytes: Cell::new(0),
            ledger: RefCell::default(),
            debugger: None,
            random: Cell::default(),
            steps: Cell::new(0),
        })
    }

    pub(crate) fn rank(&self) -> usize {
        self.ranks.index()
    }

    /// A number for a new step, counting from 1.
    pub(crate) fn next_step(&self) -> u64 {
        self.steps.update(|steps| steps + 1);
        self.steps.get()
    }

    /// A block for `purpose`, which errors and audits name.
    pub(crate) fn allocate(
        &self,
        bytes: usize,
        purpose: impl Fn(&Mesh) -> String + 'static,
    ) -> Result<Block> {
        self.check_can_run()?;
        let failure = |error| Error::new(format!("cannot make {}: {error}", purpose(&self.mesh)));
        let block = self.executor.alloc(bytes).map_err(failure)?;
        self.ledger.borrow_mut().enter(&block, Box::new(purpose));
        Ok(block)
    }

    pub(crate) fn copy(&self, from: &Block, to: &Block, moves: &[Rows]) -> Result {
        self.copied_bytes
            .update(|bytes| bytes + moves.iter().map(|run| (run.bytes * run.rows) as u64).sum::<u64>());
        self.executor.copy(from, to, moves)
    }

    pub(crate) fn check_can_run(&self) -> Result {
        let why = "a job that only plans has no data, and runs nothing: use `shapes` and `plan`";
        if self.is_dry { Err(Error::new(why)) } else { Ok(()) }
    }

    pub(crate) fn module(&self, graph: Rc<Graph>) -> Module {
        Module::new(graph, &self.mesh, self.target.clone())
    }

    /// All ranks call this together.
    pub(crate) fn plan(&self, module: &Module) -> Result<ShardingPlan> {
        let _span = tracing::info_span!("plan", rank = self.rank()).entered();
        self.check_can_run()?;
        self.ranks.slowly("planning", || budget::plan(module))
    }

    /// Compiles for this rank. Errors call the program `name`. All ranks call this together.
    pub(crate) fn compile(&self, name: &str, module: &Module, plan: ShardingPlan) -> Result<LoadedProgram> {
        let _span = tracing::info_span!("compile", rank = self.rank()).entered();
        let Compiled { program, layouts, guards } =
            self.ranks.slowly("compiling", || compile(module, plan, self.rank()))?;
        if module.options.pipeline.is_some() {
            self.check_pipeline(&program)?;
        }
        let executable = self
            .ranks
            .slowly("loading a program", || self.executor.load(Program { name: name.into(), ..program }))?;
        Ok(LoadedProgram { executable, layouts, guards })
    }

    /// Plays through the sends and receives of this rank's program and those of the other stages.
    fn check_pipeline(&self, program: &Program) -> Result {
        let all = self.ranks.share_words(
            "checking a pipeline",
            deadlock::ends(program, &program.instructions).into_iter().flatten(),
        )?;
        let stages = self.mesh.group(self.rank(), deadlock::axes(program));
        deadlock::check(&Vec::from_iter(stages.into_iter().map(|rank| all[rank].as_chunks().0.to_vec())))
    }

    /// Runs a program without unbacked sizes once, and waits for it. All ranks call this together.
    pub(crate) fn run_once(
        &self,
        name: &str,
        module: &Module,
        inputs: &[Block],
        results: &[Block],
    ) -> Result {
        let mut executable = self.compile(name, module, self.plan(module)?)?.executable;
        self.compiles.update(|compiles| compiles + 1);
        executable.launch(&Invocation { inputs, results, sizes: &[] })?;
        self.ranks.slowly("running a program once", || self.executor.finish())
    }
}
