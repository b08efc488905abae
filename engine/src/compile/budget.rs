//! Finds a plan that fits a memory limit.
//!
//! The solver knows nothing of fusion or of buffers that share a place. So it is charged for each byte held,
//! the real program is measured, and the charge is bisected.

use shardstep_sharding::{Cost, Layout};

use super::{
    Request, Solution,
    local::volume,
    lower,
    plan::{Plan, Planner},
};
use crate::{
    Error, Result,
    explain::{Memory, bytes_text},
    graph::NodeId,
};

/// The charge on a byte is 2 to one of these powers, in femtoseconds, or to one between two of them.
/// The last outweighs any collective.
const POWERS: [u32; 5] = [8, 16, 24, 32, 40];

/// The plan that the request follows, or else the cheapest that was found to fit.
pub(super) fn plan<'a>(request: &'a Request<'a>) -> Result<Plan<'a>> {
    let (planner, limit) = (Planner::new(request)?, request.options.memory_limit);
    let first = match &request.options.solution {
        Some(solution) => planner.adopt(check_fit(solution, request)?.clone()),
        None => planner.solve(0),
    };
    let Some(limit) = limit else { return Ok(first) };
    let mut least = measure(&first)?.total;
    if least <= limit {
        return Ok(first);
    }
    let mut attempt = |power: u32| -> Result<_> {
        let plan = planner.solve((1 as Cost) << power);
        let bytes = measure(&plan)?.total;
        least = least.min(bytes);
        Ok((bytes <= limit).then_some(plan))
    };
    let mut gentler = 0..0;
    for power in POWERS.into_iter().filter(|_| request.options.solution.is_none()) {
        gentler = gentler.end..power;
        let Some(mut best) = attempt(power)? else { continue };
        while !gentler.is_empty() {
            let middle = gentler.start.midpoint(gentler.end);
            match attempt(middle)? {
                None => gentler.start = middle + 1,
                Some(plan) => {
                    (gentler.end, best) = (middle, if plan.cost <= best.cost { plan } else { best })
                }
            }
        }
        return Ok(best);
    }
    Err(refusal(limit, least))
}

fn check_fit<'s>(solution: &'s Solution, request: &Request) -> Result<&'s shardstep_sharding::Plan> {
    if solution.digest != request.digest() {
        return Err(Error::new("the plan to follow is for another function, mesh or shapes"));
    }
    let real = |layout: &Layout| layout.only(|axis| request.mesh.sizes()[axis] > 1);
    match request
        .inputs
        .iter()
        .zip(&solution.inputs)
        .position(|(given, planned)| real(given) != real(planned))
    {
        None => Ok(&solution.solved),
        Some(at) => {
            let [given, planned] =
                [&request.inputs[at], &solution.inputs[at]].map(|l| l.describe(request.mesh));
            Err(Error::new(format!(
                "`{}` is {given}, but the plan to follow has it {planned}",
                request.graph.inputs[at].1
            )))
        }
    }
}

fn refusal(limit: usize, least: usize) -> Error {
    let text = bytes_text(least as u128);
    Error::new(format!(
        "no plan fits in {limit} bytes a rank; the smallest limit that would fit is {least} bytes ({text})"
    ))
}

/// What the first rank holds while it runs `plan`. No rank has larger shards.
pub(super) fn measure(plan: &Plan) -> Result<Memory> {
    let (graph, mesh) = (plan.request.graph, plan.request.mesh);
    let bytes = |node: NodeId, layout: &Layout| {
        let node = &graph.nodes[node];
        volume(&layout.local_shape(&node.shape, mesh)).saturating_mul(node.dtype.bytes())
    };
    let arguments = graph.inputs.iter().zip(&plan.inputs).map(|((node, _), layout)| bytes(*node, layout));
    let results = graph.outputs.iter().zip(&plan.outputs).filter(|(output, _)| output.updates.is_none());
    let arguments = arguments.fold(0, usize::saturating_add);
    let results = results.map(|(output, layout)| bytes(output.node, layout)).fold(0, usize::saturating_add);
    let scratch = lower(plan, 0, None)?.0.scratch_bytes;
    let total = arguments.saturating_add(results).saturating_add(scratch);
    Ok(Memory { arguments, results, scratch, total, limit: plan.request.options.memory_limit })
}
