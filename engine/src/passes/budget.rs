//! Finds a plan that fits a memory limit.
//!
//! The solver knows nothing of fusion or of buffers that share a place. So it is charged for each byte held,
//! the real program is measured, and the charge is bisected. Where that is not enough, or costs too much, blocks of the
//! forward pass are recomputed, and their number is bisected.

use std::rc::Rc;

use shardstep_sharding::{Cost, Layout};

use super::{
    global::{
        forward::{Line, kinds},
        ragged, transform,
    },
    lower::lower,
    memory::link::Unlinked,
    module::Module,
    options::{MemoryLimit, Recomputation, Solution},
    shard::plan::{Planner, ShardingPlan},
};
use crate::{
    error::{Error, Result},
    explain::memory::{MemoryReport, bytes_text},
    ir::{dag::NodeId, local::volume, program::deadlock},
};

/// The charge on a byte is 2 to one of these powers, in femtoseconds, or to one between two of them.
/// The last outweighs any collective.
const POWERS: [u32; 5] = [8, 16, 24, 32, 40];

/// The plan that the module follows, or else the cheapest that was found to fit.
pub(crate) fn plan(module: &Module) -> Result<ShardingPlan> {
    let mut search = Search { module, least: usize::MAX };
    let found = match &module.options.solution {
        Some(solution) => search.fitting(followed(module, solution)?)?,
        None => search.best()?,
    };
    found.ok_or_else(|| refusal(module.options.memory_limit.unwrap_or_default(), search.least))
}

/// The forms in which the module can be planned. `lines` are its forward passes, and matter only for a recomputation.
fn forms(module: &Module, lines: &[Line], recomputation: Recomputation) -> Result<Vec<Module>> {
    let Recomputation { count, length } = recomputation;
    let blocks: Vec<_> = lines.iter().flat_map(|line| line.blocks(length).into_iter().take(count)).collect();
    let mut forms =
        Vec::from_iter(transform(module, &blocks)?.into_iter().map(|form| Module { recomputation, ..form }));
    let plain = forms[0].clone();
    // The debug mode reports shards, and expects equal chunks.
    let ragged = if plain.instruments.sightings.is_some() {
        Vec::new()
    } else {
        ragged::forms(&plain.graph, &plain.mesh)
    };
    let ragged =
        ragged.into_iter().map(|(graph, mesh)| Module { graph: Rc::new(graph), mesh, ..plain.clone() });
    forms.extend(ragged);
    Ok(forms)
}

fn planners(module: &Module, lines: &[Line], recomputation: Recomputation) -> Result<Vec<Planner>> {
    forms(module, lines, recomputation)?.into_iter().map(Planner::new).collect()
}

struct Search<'a> {
    module: &'a Module,
    /// The least memory of any plan so far.
    least: usize,
}

impl Search<'_> {
    fn best(&mut self) -> Result<Option<ShardingPlan>> {
        let planners = planners(self.module, &[], Recomputation::default())?;
        let Some(free) = planners.iter().map(|planner| planner.solve(0)).min_by_key(|plan| plan.cost) else {
            return Err(Error::internal("there is nothing to plan"));
        };
        let free_cost = free.cost;
        if let Some(plan) = self.fitting(free)? {
            return Ok(Some(plan));
        }
        let charged = self.charged(&planners)?.map(|(_, plan)| plan);
        // Recomputing everything adds a third to a step's arithmetic.
        if !self.module.graph.has_backward()
            || charged.as_ref().is_some_and(|plan| plan.cost <= free_cost + free_cost / 3)
        {
            return Ok(charged);
        }
        drop(planners);
        Ok(charged.into_iter().chain(self.recomputing()?).min_by_key(|plan| plan.cost))
    }

    /// Short blocks are tried first. Long ones save fewer inputs, but hold more while one is recomputed.
    fn recomputing(&mut self) -> Result<Option<ShardingPlan>> {
        let module = self.module;
        let lines = Line::all(module, &kinds(module));
        let recomputed = |count, length| planners(module, &lines, Recomputation { count, length });
        let blocks = |length: usize| lines.iter().map(|line| line.blocks(length).len()).max().unwrap_or(0);
        let mut lengths = vec![1, blocks(1).isqrt().max(1)];
        lengths.dedup();
        for length in lengths.into_iter().filter(|&length| blocks(length) > 0) {
            let planners = recomputed(blocks(length), length)?;
            let found = match self.attempt(&planners, 0)? {
                Some(plan) => Some((0, plan)),
                None => self.charged(&planners)?,
            };
            let Some((charge, all)) = found else { continue };
            let fewer = |count| self.attempt(&recomputed(count, length)?, charge);
            return Ok(Some(bisect(1, (blocks(length), all), fewer)?.1));
        }
        Ok(None)
    }

    /// A plan that fits under the gentlest charge, and that charge.
    fn charged(&mut self, planners: &[Planner]) -> Result<Option<(Cost, ShardingPlan)>> {
        let mut gentlest = 0;
        for power in POWERS.map(|power| power as usize) {
            if let Some(plan) = self.attempt(planners, 1 << power)? {
                let (power, plan) =
                    bisect(gentlest, (power, plan), |power| self.attempt(planners, 1 << power))?;
                return Ok(Some((1 << power, plan)));
            }
            gentlest = power + 1;
        }
        Ok(None)
    }

    /// The cheapest of the planners' plans that fit.
    fn attempt(&mut self, planners: &[Planner], charge: Cost) -> Result<Option<ShardingPlan>> {
        let plans = planners.iter().map(|planner| self.fitting(planner.solve(charge)));
        Ok(plans.collect::<Result<Vec<_>>>()?.into_iter().flatten().min_by_key(|plan| plan.cost))
    }

    fn fitting(&mut self, plan: ShardingPlan) -> Result<Option<ShardingPlan>> {
        let Some(limit) = self.module.options.memory_limit else { return Ok(Some(plan)) };
        let bytes = measure(&plan, |_, _| {})?.iter().map(|memory| memory.total).max().unwrap_or(0);
        self.least = self.least.min(bytes);
        Ok((bytes <= limit.bytes).then_some(plan))
    }
}

/// The least number from `low` on for which `attempt` gives a plan, given one that does, and the cheapest plan seen.
fn bisect(
    mut low: usize,
    (mut high, mut best): (usize, ShardingPlan),
    mut attempt: impl FnMut(usize) -> Result<Option<ShardingPlan>>,
) -> Result<(usize, ShardingPlan)> {
    while low < high {
        let middle = low.midpoint(high);
        match attempt(middle)? {
            None => low = middle + 1,
            Some(plan) => (high, best) = (middle, if plan.cost <= best.cost { plan } else { best }),
        }
    }
    Ok((high, best))
}

fn followed(module: &Module, solution: &Solution) -> Result<ShardingPlan> {
    let foreign = || Error::new("the plan to follow is for another function, mesh, shapes or settings");
    if solution.digest != module.digest() {
        return Err(foreign());
    }
    let real = |layout: &Layout| layout.only(|axis| module.mesh.sizes()[axis] > 1);
    if let Some(at) =
        module.input_layouts().zip(&solution.inputs).position(|(given, planned)| real(given) != real(planned))
    {
        let [given, planned] =
            [&module.parameters[at].layout, &solution.inputs[at]].map(|l| l.describe(&module.mesh));
        let path = &module.graph.inputs[at].1;
        return Err(Error::new(format!("`{path}` is {given}, but the plan to follow has it {planned}")));
    }
    let recomputation = solution.recomputation;
    let lines = if recomputation.count > 0 { Line::all(module, &kinds(module)) } else { Vec::new() };
    let form = forms(module, &lines, recomputation)?.into_iter().find(|form| form.digest() == solution.form);
    Ok(Planner::new(form.ok_or_else(foreign)?)?.adopt(solution.solved.clone()))
}

fn refusal(limit: MemoryLimit, least: usize) -> Error {
    let [limit, least] = [limit.bytes, least].map(|bytes| bytes - limit.uncounted);
    let text = bytes_text(least as u128);
    Error::new(format!(
        "no plan fits in {limit} bytes a rank; the smallest limit that would fit is {least} bytes ({text})"
    ))
}

/// What the first rank of each stage holds while it runs `plan`. No rank of that stage has larger shards.
/// `inspect` gets each of those ranks with its program.
pub(super) fn measure(
    plan: &ShardingPlan,
    mut inspect: impl FnMut(usize, Unlinked),
) -> Result<Vec<MemoryReport>> {
    let (module, graph) = (&plan.module, &plan.module.graph);
    let (mut memories, mut ends) = (Vec::new(), Vec::new());
    for rank in module.stages.as_ref().map_or(vec![0], |stages| stages.first_ranks()) {
        let bytes = |node: NodeId, layout: &Layout| {
            let is_elsewhere = module.stages.as_ref().is_some_and(|stages| stages.is_elsewhere(layout, rank));
            let node = &graph.nodes[node];
            volume(&layout.local_shape(&node.shape, &module.mesh))
                .saturating_mul(node.dtype.bytes() * usize::from(!is_elsewhere))
        };
        let arguments = graph.inputs.iter().zip(&plan.inputs).map(|((node, _), layout)| bytes(*node, layout));
        let results = graph.outputs.iter().zip(&plan.outputs).filter(|(output, _)| output.updates.is_none());
        let arguments = arguments.fold(0, usize::saturating_add);
        let results =
            results.map(|(output, layout)| bytes(output.node, layout)).fold(0, usize::saturating_add);
        let unlinked = lower(plan, rank, None)?.0;
        let (program, mut own) = (&unlinked.main.program, Vec::new());
        let (scratch, host, runtime) =
            (program.scratch_bytes, program.host_bytes, module.target.runtime_bytes);
        let total = [arguments, results, scratch].into_iter().fold(runtime, usize::saturating_add);
        let limit = module.options.memory_limit.map(|limit| limit.bytes);
        memories.push(MemoryReport {
            arguments,
            results,
            scratch,
            other_steps: 0,
            runtime,
            total,
            host,
            limit,
        });
        unlinked.walk(&unlinked.main, &mut |program, run| own.extend(deadlock::ends(program, run)))?;
        ends.push(own);
        inspect(rank, unlinked);
    }
    deadlock::check(&ends).map(|()| memories)
}
