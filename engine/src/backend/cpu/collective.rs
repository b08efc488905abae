//! Runs a program's collectives on host memory.

use shardstep_collectives::{Collective as Operation, HostGroup};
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
        let mut operation = wire::operation(&self.collective, seat, false, &|count| extent(count, sizes))?;
        if let (Some(counts), Operation::AllToAll { send, receive }) =
            (self.collective.counts, &mut operation)
        {
            let mut words = vec![[0; size_of::<usize>()]; 2 * seat.1];
            memory::find(spans, counts)?.read(words.as_flattened_mut())?;
            for (piece, word) in send.iter_mut().chain(receive).zip(words) {
                piece.count = piece.count.min(usize::from_ne_bytes(word));
            }
        }
        memory::lend(spans, |mut buffers| {
            let (input, output) = buffers.input_and_output(input, output)?;
            Ok(self.group.run(&operation, dtype.sent(), input, output)?)
        })?;
        Ok(wire::sent_bytes(&operation, seat, dtype))
    }
}
