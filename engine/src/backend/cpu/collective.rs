//! Runs a program's collectives on host memory.

use shardstep_collectives::HostGroup;
use shardstep_launch::Rank;
use shardstep_sharding::Mesh;

use super::{
    frame::extent,
    memory::{self, Span},
};
use crate::{backend::wire, error::Result, ir::program::Collective};

/// A collective, and the ranks that take part.
pub(super) struct HostCollective {
    collective: Collective,
    group: HostGroup,
}

impl HostCollective {
    pub fn new(collective: Collective, rank: &Rank, mesh: &Mesh) -> Result<Self> {
        Ok(HostCollective {
            group: rank.host_group(&mesh.group(rank.index(), &collective.axes))?,
            collective,
        })
    }

    /// Gives the bytes that this rank sent.
    pub fn run(&self, spans: &[Span], sizes: &[i64]) -> Result<usize> {
        let Collective { input, output, .. } = self.collective;
        let (seat, dtype) = ((self.group.member(), self.group.size()), memory::find(spans, input)?.dtype());
        let operation = wire::operation(&self.collective, seat, false, &|count| extent(count, sizes))?;
        memory::lend(spans, |mut buffers| {
            let (input, output) = buffers.input_and_output(input, output)?;
            Ok(self.group.run(&operation, dtype.sent(), input, output)?)
        })?;
        Ok(wire::sent_bytes(&operation, seat, dtype))
    }
}
