//! From a traced graph to a checked program, one pass at a time.

mod budget;
mod fuse;
pub(crate) mod global;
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

use self::{inspect::after, lower::lower, memory::streams, module::Module, options::Solution};
use crate::{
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

/// The program of `rank`.
pub(crate) fn compile(module: &Module, rank: usize) -> Result<Compiled> {
    let plan = tracing::info_span!("plan", rank).in_scope(|| budget::plan(module))?;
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

/// The plan that [`compile`] follows.
pub(crate) fn explain(module: &Module) -> Result<(Report, Solution)> {
    let plan = budget::plan(module)?;
    let mut kernels = KernelTable::default();
    let memories = budget::measure(&plan, |rank, unlinked| {
        let bodies = unlinked.bodies.into_iter().enumerate().filter_map(|(of, body)| Some((Some(of), body?)));
        for (within, placed) in [(None, unlinked.main)].into_iter().chain(bodies) {
            let mut program = placed.program.for_rank(&module.mesh.coords(rank));
            select::select(&mut program, module.target.processor);
            kernels.add(&program, &plan.sizes, plan.trips(within) as usize);
        }
    })?;
    Ok((plan.report(&memories, kernels), plan.into_solution(module)))
}
