//! From a sharding plan to one rank's program.

use super::inspect::after;
use super::{
    fuse::{self, rematerialize, rows},
    instruments::Sightings,
    memory::{buffers, offload, schedule},
    shard::{bucket, partition, plan::ShardingPlan},
};
use crate::{
    error::Result,
    ir::{dag::Guard, program::Program},
};

pub(super) fn lower(
    plan: &ShardingPlan,
    rank: usize,
    sightings: Option<&Sightings>,
) -> Result<(Program, Vec<Guard>)> {
    let graph = after("partition", partition::partition(plan, rank, sightings)?)?;
    let mut graph = after("bucket", bucket::bucket(graph))?;
    let guards = std::mem::take(&mut graph.guards);
    let program = after("fuse", fuse::fuse(graph)?)?;
    let program = after("join rows", rows::join_rows(program))?;
    let program = after("rematerialize", rematerialize::rematerialize(program))?;
    let mut program = after("schedule", schedule::schedule(program))?;
    if plan.module.options.offload {
        program = after("offload", offload::offload(program))?;
    }
    Ok((after("place buffers", buffers::plan_memory(program)?)?, guards))
}
