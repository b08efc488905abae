//! From a traced graph to a checked program, one pass at a time.

mod bucket;
mod budget;
mod check;
mod clock;
mod forward;
mod fuse;
pub(crate) mod gemm;
pub(crate) mod local;
mod memory;
pub(crate) mod nest;
mod offload;
mod overlap;
mod packing;
mod partition;
mod pipeline;
mod plan;
mod print;
pub(crate) mod program;
mod ragged;
pub(crate) mod regions;
mod remake;
mod request;
mod rows;
#[cfg(test)]
pub(crate) mod samples;
mod schedule;
#[cfg(test)]
mod tests;
mod transform;
mod visit;

use shardstep_sharding::{Layout, Role};

pub use self::pipeline::Pipeline;
pub(crate) use self::{
    partition::{Sighting, Sightings},
    pipeline::deadlock,
    request::{Options, Request, Solution},
};
use self::{plan::Plan, program::Program};
use crate::{Result, explain::Report, graph::Guard};

/// One rank's program.
pub(crate) struct Compiled {
    pub program: Program,
    /// The layout of each output.
    pub layouts: Vec<Layout>,
    /// What each call's sizes must meet.
    pub guards: Vec<Guard>,
}

/// The program of `rank`.
pub(crate) fn compile(request: &Request, rank: usize) -> Result<Compiled> {
    let plan = tracing::info_span!("plan", rank).in_scope(|| budget::plan(request))?;
    let (program, mut guards) = lower(&plan, rank, request.sightings.as_ref())?;
    let (coords, mut program) = (request.mesh.coords(rank), overlap::overlap(program));
    regions::exclude(&mut program, &request.uncaptured);
    tracing::trace!(%program, "compiled");
    check::check(&program)?;
    for size in guards.iter_mut().flat_map(|guard| [&mut guard.value, &mut guard.limit]) {
        *size = size.bind(Role::Coord, &coords);
    }
    Ok(Compiled { program: program.for_rank(&coords), layouts: plan.outputs, guards })
}

/// The plan that [`compile`] follows.
pub(crate) fn explain(request: &Request) -> Result<(Report, Solution)> {
    let plan = budget::plan(request)?;
    Ok((plan.report(&budget::measure(&plan)?), plan.into_solution(request)))
}

fn lower(plan: &Plan, rank: usize, sightings: Option<&Sightings>) -> Result<(Program, Vec<Guard>)> {
    let mut graph = bucket::bucket(partition::partition(plan, rank, sightings)?);
    let guards = std::mem::take(&mut graph.guards);
    let program = schedule::schedule(remake::remake(rows::join_rows(fuse::fuse(graph)?)));
    let program = if plan.request.options.offload { offload::offload(program) } else { program };
    Ok((memory::plan_memory(program)?, guards))
}
