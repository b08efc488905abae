//! From a traced graph to a checked program, one pass at a time.

mod check;
mod fuse;
pub(crate) mod gemm;
pub(crate) mod local;
mod memory;
pub(crate) mod nest;
pub(crate) mod partition;
mod plan;
mod print;
pub(crate) mod program;
#[cfg(test)]
pub(crate) mod samples;
mod schedule;
#[cfg(test)]
mod tests;
mod visit;

use shardstep_sharding::{Layout, Mesh};

use self::program::Program;
use crate::{Result, graph::Graph};

/// A program, and the choices behind it.
pub(crate) struct Compiled {
    pub program: Program,
    /// The layout of each output.
    pub layouts: Vec<Layout>,
}

/// The program of every rank of `mesh`, given the layouts of the graph's inputs and of some of its outputs.
pub(crate) fn compile(
    graph: &Graph,
    mesh: &Mesh,
    inputs: &[Layout],
    outputs: &[Option<Layout>],
) -> Result<Compiled> {
    let partition::Partitioned { graph, layouts, plan } = partition::partition(graph, mesh, inputs, outputs)?;
    let program = memory::plan_memory(schedule::schedule(fuse::fuse(graph)?))?;
    tracing::trace!(%plan, %program, "compiled");
    check::check(&program)?;
    Ok(Compiled { program, layouts })
}
