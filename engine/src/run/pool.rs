//! What all the arrays and steps of a rank share, and keep alive.

use std::{cell::Cell, rc::Rc};

use shardstep_launch::Rank;
use shardstep_sharding::{Costs, Layout, Mesh};

use super::Device;
use crate::{
    Error, Result,
    compile::{Compiled, Request, compile},
    executor::{Block, Call, Executable, Executor},
    graph::{Graph, Guard},
};

/// A rank's executor, and its place in the mesh.
pub(super) struct Pool {
    pub executor: Rc<dyn Executor>,
    pub ranks: Rc<Rank>,
    pub mesh: Mesh,
    pub costs: Costs,
    /// Whether the job only plans, as the first rank of a mesh whose other ranks do not exist.
    pub is_dry: bool,
    pub device: Device,
    pub compiles: Cell<usize>,
    steps: Cell<u64>,
}

/// A program that is ready to run, with the rest of its [`Compiled`].
pub(super) struct Loaded {
    pub executable: Box<dyn Executable>,
    pub layouts: Vec<Layout>,
    pub guards: Vec<Guard>,
}

impl Pool {
    pub fn new(ranks: Rc<Rank>, mesh: Mesh, costs: Costs, is_dry: bool) -> Result<Self> {
        let device = if ranks.gpu().is_some() { Device::Cuda } else { Device::Cpu };
        let executor = match device {
            Device::Cpu => crate::cpu::executor(&ranks, &mesh)?,
            Device::Cuda => crate::cuda::executor(&ranks, &mesh)?,
        };
        Ok(Pool { executor, ranks, mesh, costs, is_dry, device, compiles: Cell::new(0), steps: Cell::new(0) })
    }

    pub fn rank(&self) -> usize {
        self.ranks.index()
    }

    /// A number for a new step, counting from 1.
    pub fn next_step(&self) -> u64 {
        self.steps.update(|steps| steps + 1);
        self.steps.get()
    }

    /// A block for `purpose`, which an error names.
    pub fn allocate(&self, bytes: usize, purpose: impl FnOnce() -> String) -> Result<Block> {
        self.check_can_run()?;
        self.executor.alloc(bytes).map_err(|error| Error::new(format!("cannot make {}: {error}", purpose())))
    }

    fn check_can_run(&self) -> Result {
        let why = "a job that only plans has no data, and runs nothing: use `shapes` and `plan`";
        if self.is_dry { Err(Error::new(why)) } else { Ok(()) }
    }

    pub fn request<'a>(&'a self, graph: &'a Graph) -> Request<'a> {
        let uses_nccl = self.device == Device::Cuda && !self.ranks.shares_context();
        Request { loses_nan: uses_nccl, ..Request::new(graph, &self.mesh, &self.costs) }
    }

    /// Compiles for this rank. All ranks call this together.
    pub fn compile(&self, request: &Request) -> Result<Loaded> {
        let _span = tracing::info_span!("compile", rank = self.rank()).entered();
        self.check_can_run()?;
        let Compiled { program, layouts, guards } =
            self.slowly("compiling", || compile(request, self.rank()))?;
        let executable = self.slowly("loading a program", || self.executor.load(program))?;
        self.compiles.update(|compiles| compiles + 1);
        Ok(Loaded { executable, layouts, guards })
    }

    /// Runs a program without unbacked sizes once, and waits for it. All ranks call this together.
    pub fn run_once(&self, request: &Request, inputs: &[Block], results: &[Block]) -> Result {
        let mut executable = self.compile(request)?.executable;
        executable.launch(&Call { inputs, results, sizes: &[] })?;
        self.slowly("running a program once", || self.executor.finish())
    }
}
