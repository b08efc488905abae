//! From a traced graph to a checked program, one pass at a time.

mod bucket;
mod budget;
mod check;
mod fuse;
pub(crate) mod gemm;
pub(crate) mod local;
mod memory;
pub(crate) mod nest;
pub(crate) mod overlap;
mod partition;
mod plan;
mod print;
pub(crate) mod program;
mod ragged;
pub(crate) mod regions;
#[cfg(test)]
pub(crate) mod samples;
mod schedule;
#[cfg(test)]
mod tests;
mod visit;

use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use shardstep_sharding::{Cost, Costs, Layout, Mesh, Role};

pub(crate) use self::partition::{Sighting, Sightings};
use self::{plan::Plan, program::Program};
use crate::{
    Error, Result,
    explain::Report,
    graph::{Graph, Guard, Operation},
};

/// What a user has asked of a step's plan.
#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    pub memory_limit: Option<usize>,
    /// Whether results may have a reduction pending.
    pub keep_pending: bool,
    /// Further ways to run the ops that have their names.
    pub rules: Vec<Operation>,
    /// A plan to follow, instead of searching for one.
    pub solution: Option<Arc<Solution>>,
}

/// The choices of a plan, apart from the graph that they were made for.
#[derive(Debug)]
pub(crate) struct Solution {
    /// Of the request.
    digest: u64,
    pub mesh: Mesh,
    pub inputs: Vec<Layout>,
    solved: shardstep_sharding::Plan,
}

impl Solution {
    pub fn cost(&self) -> Cost {
        self.solved.cost
    }
}

/// A graph, and all else that its plan depends on.
#[derive(Clone)]
pub(crate) struct Request<'a> {
    pub graph: &'a Graph,
    pub mesh: &'a Mesh,
    pub costs: &'a Costs,
    pub inputs: Vec<Layout>,
    /// The inputs that the planner may split further.
    pub open: Vec<usize>,
    /// The layouts that the first outputs must have.
    pub results: Vec<Layout>,
    pub options: Options,
    /// Whether the collectives lose a NaN in a maximum or minimum, as those of NCCL do.
    pub loses_nan: bool,
    /// The `call` of each op that must not be captured.
    pub uncaptured: BTreeSet<usize>,
    /// Where to report each op's result, in the debug mode.
    pub sightings: Option<Sightings>,
}

impl<'a> Request<'a> {
    /// A request with replicated inputs, and results that may lie anyhow.
    pub fn new(graph: &'a Graph, mesh: &'a Mesh, costs: &'a Costs) -> Self {
        let inputs = vec![Layout::default(); graph.inputs.len()];
        Request {
            graph,
            mesh,
            costs,
            inputs,
            open: Vec::new(),
            results: Vec::new(),
            options: Options::default(),
            loses_nan: true,
            uncaptured: BTreeSet::new(),
            sightings: None,
        }
    }

    /// This request, and one like it for each of the other `forms` of its graph.
    fn in_forms(&self, forms: &'a [(Graph, Mesh)]) -> Vec<Self> {
        let others = forms.iter().map(|(graph, mesh)| Request { graph, mesh, ..self.clone() });
        [self.clone()].into_iter().chain(others).collect()
    }

    /// Tells apart requests for which one's plan is not valid for the other, given equal inputs.
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.graph.digest(), self.mesh, format!("{:?}", self.options.rules), self.options.keep_pending)
            .hash(&mut hasher);
        hasher.finish()
    }
}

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
    let span = tracing::info_span!("plan", rank).entered();
    let forms = ragged_forms(request);
    let requests = request.in_forms(&forms);
    let plan = cheapest(&requests)?;
    drop(span);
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
    let forms = ragged_forms(request);
    let requests = request.in_forms(&forms);
    let plan = cheapest(&requests)?;
    Ok((plan.report(budget::measure(&plan)?), plan.into_solution()))
}

/// The debug mode reports shards, and expects equal chunks.
fn ragged_forms(request: &Request) -> Vec<(Graph, Mesh)> {
    if request.sightings.is_some() { Vec::new() } else { ragged::forms(request.graph, request.mesh) }
}

/// The best plan for any of `requests`, or else the error of the first.
fn cheapest<'a>(requests: &'a [Request<'a>]) -> Result<Plan<'a>> {
    let best = requests
        .iter()
        .map(budget::plan)
        .min_by_key(|plan| plan.as_ref().map_or(Cost::MAX, |plan| plan.cost));
    best.unwrap_or_else(|| Err(Error::internal("there is nothing to plan")))
}

fn lower(plan: &Plan, rank: usize, sightings: Option<&Sightings>) -> Result<(Program, Vec<Guard>)> {
    let mut graph = bucket::bucket(partition::partition(plan, rank, sightings)?);
    let guards = std::mem::take(&mut graph.guards);
    Ok((memory::plan_memory(schedule::schedule(fuse::fuse(graph)?))?, guards))
}
