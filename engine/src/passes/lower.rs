//! From a sharding plan to one rank's program.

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
    let mut graph = bucket::bucket(partition::partition(plan, rank, sightings)?);
    let guards = std::mem::take(&mut graph.guards);
    let program = schedule::schedule(rematerialize::rematerialize(rows::join_rows(fuse::fuse(graph)?)));
    let program = if plan.module.options.offload { offload::offload(program) } else { program };
    Ok((buffers::plan_memory(program)?, guards))
}
