//! From a traced graph to a checked program, one pass at a time.

pub(crate) mod budget;
mod estimate;
mod fuse;
pub(crate) mod global;
mod inherited;
mod inspect;
pub(crate) mod instruments;
mod lower;
mod memory;
pub(crate) mod module;
pub(crate) mod options;
#[cfg(test)]
pub(crate) mod samples;
pub(crate) mod select;
pub(crate) mod shard;
pub(crate) mod target;
#[cfg(test)]
mod tests;

use shardstep_sharding::{Layout, Role};

use self::{inspect::after, lower::lower, memory::streams, module::Module, shard::plan::ShardingPlan};
use crate::{
    cost::timeline,
    error::Result,
    explain::{Report, kernels::KernelTable},
    ir::{
        dag::Guard,
        program::{Program, early_reads, regions, verify},
    },
};

/// One rank's program.
pub(crate) struct Compiled {
    pub program: Program,
    /// The layout of each output.
    pub layouts: Vec<Layout>,
    /// What each call's sizes must meet.
    pub guards: Vec<Guard>,
}

/// The program of `rank`, by a `plan` of the module.
pub(crate) fn compile(module: &Module, plan: ShardingPlan, rank: usize) -> Result<Compiled> {
    let (program, mut guards) = lower(&plan, rank, module.instruments.sightings.as_ref())?;
    let (coords, mut program) = (module.mesh.coords(rank), streams::overlap(after("link", program.link()?)?));
    regions::exclude(&mut program, &module.instruments.uncaptured);
    verify::verify(&program)?;
    let mut program = program.for_rank(&coords);
    select::select(&mut program, module.target.processor);
    tracing::trace!(%program, "compiled");
    early_reads::verify(&program)?;
    for size in guards.iter_mut().flat_map(|guard| [&mut guard.value, &mut guard.limit]) {
        *size = size.bind(Role::Coord, &coords);
    }
    Ok(Compiled { program, layouts: plan.outputs, guards })
}

/// Describes a `plan`.
pub(crate) fn explain(plan: &ShardingPlan) -> Result<Report> {
    let (mut kernels, mut stages) = (KernelTable::default(), Vec::new());
    let memories = budget::measure(plan, |rank, unlinked| {
        stages.push(estimate::events(plan, rank, unlinked, &mut kernels))
    })?;
    Ok(plan.report(timeline::play(&stages), &memories, kernels))
}
