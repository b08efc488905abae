//! What all the arrays and steps of a rank share, and keep alive.

use std::{cell::Cell, rc::Rc};

use shardstep_launch::Rank;
use shardstep_sharding::{Layout, Mesh};

use super::Device;
use crate::{
    Error, Result,
    compile::compile,
    executor::{Block, Executable, Executor},
    graph::Graph,
};

/// A rank's executor, and its place in the mesh.
pub(super) struct Pool {
    pub executor: Rc<dyn Executor>,
    pub ranks: Rc<Rank>,
    pub mesh: Mesh,
    pub device: Device,
    pub compiles: Cell<usize>,
    steps: Cell<u64>,
}

impl Pool {
    pub fn new(ranks: Rc<Rank>, mesh: Mesh) -> Result<Self> {
        let device = if ranks.gpu().is_some() { Device::Cuda } else { Device::Cpu };
        let executor = match device {
            Device::Cpu => crate::cpu::executor(&ranks, &mesh)?,
            Device::Cuda => crate::cuda::executor(&ranks, &mesh)?,
        };
        Ok(Pool { executor, ranks, mesh, device, compiles: Cell::new(0), steps: Cell::new(0) })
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
        self.executor.alloc(bytes).map_err(|error| Error::new(format!("cannot make {}: {error}", purpose())))
    }

    /// Compiles `graph` for this rank, and gives the layout of each output. All ranks call this together.
    pub fn compile(
        &self,
        graph: &Graph,
        inputs: &[Layout],
        outputs: &[Option<Layout>],
    ) -> Result<(Box<dyn Executable>, Vec<Layout>)> {
        let _span = tracing::info_span!("compile", rank = self.rank()).entered();
        let compiled = self.slowly("compiling", || compile(graph, &self.mesh, inputs, outputs))?;
        let program = compiled.program.for_rank(&self.mesh.coords(self.rank()));
        let executable = self.slowly("loading a program", || self.executor.load(program))?;
        self.compiles.update(|compiles| compiles + 1);
        Ok((executable, compiled.layouts))
    }
}
