//! From a sharding plan to one rank's program.

use super::{
    fuse::{self, chunks, rematerialize, slots},
    inspect::after,
    instruments::Sightings,
    memory::{
        buffers::{self, Placed},
        link::Unlinked,
        offload, schedule,
    },
    shard::{bucket, outline, partition, plan::ShardingPlan},
};
use crate::{
    error::Result,
    ir::{
        dag::Guard,
        local::LocalGraph,
        program::{Action, control::Control},
        provenance::LoopId,
    },
};

pub(super) fn lower(
    plan: &ShardingPlan,
    rank: usize,
    sightings: Option<&Sightings>,
) -> Result<(Unlinked, Vec<Guard>)> {
    let mut graph = after("partition", partition::partition(plan, rank, sightings)?)?;
    let (guards, loops) = (std::mem::take(&mut graph.guards), graph.loops.clone());
    let (graph, graphs) = outline::outline(graph)?;
    let mut lowering = Lowering { plan, bodies: graphs.iter().map(|_| None).collect(), faults: Vec::new() };
    // A loop's body needs those of the loops within it, which come later.
    for (of, graph) in graphs.into_iter().enumerate().rev() {
        let Some(graph) = graph else { continue };
        let mut body = lowering.lower(graph, Some(of))?;
        lowering.faults = std::mem::take(&mut body.program.faults);
        lowering.bodies[of] = Some(body);
    }
    Ok((Unlinked { main: lowering.lower(graph, None)?, bodies: lowering.bodies, loops }, guards))
}

struct Lowering<'a> {
    plan: &'a ShardingPlan,
    bodies: Vec<Option<Placed>>,
    /// Those of all bodies so far, which share one list.
    faults: Vec<String>,
}

impl Lowering<'_> {
    /// The program for `graph`, which is the body `of` a loop or else the main one.
    fn lower(&mut self, graph: LocalGraph, of: Option<LoopId>) -> Result<Placed> {
        let module = &self.plan.module;
        let graph = after("bucket", bucket::bucket(after("outline", graph)?))?;
        let mut program =
            after("fuse", fuse::fuse(graph, std::mem::take(&mut self.faults), module.target.processor)?)?;
        for instruction in &program.instructions {
            if let Action::Control(Control::Call(call)) = &instruction.action
                && let Some(Placed { program: body, .. }) = &self.bodies[call.of]
            {
                program.buffers[call.arenas[0]].len = body.scratch_bytes;
                program.buffers[call.arenas[1]].len = body.host_bytes;
            }
        }
        let program = after("chunks", chunks::cut_into_chunks(program))?;
        let program = after("rematerialize", rematerialize::rematerialize(program, &module.target.machine))?;
        let program = after("fill slots", slots::fill_slots(program, module.target.processor))?;
        let mut program = after("schedule", schedule::schedule(program))?;
        if module.options.offload {
            program = after("offload", offload::offload(program, &module.target.machine))?;
        }
        let turns = module.stages.as_ref().and_then(|stages| stages.turns.as_ref());
        let turns = turns.filter(|turns| Some(turns.of) == of).map(|turns| &turns.order[..]);
        let mut placed = buffers::plan_memory(program, turns)?;
        placed.program = after("place buffers", placed.program)?;
        Ok(placed)
    }
}
