//! Runs a program's collectives on host memory.

use shardstep_collectives::HostGroup;
use shardstep_launch::Rank;
use shardstep_sharding::Mesh;

use super::frame::Frame;
use crate::{
    backend::wire,
    error::{Error, Result},
    ir::program::Collective,
};

/// A collective, and the ranks that take part.
pub(super) struct Exchange {
    collective: Collective,
    group: HostGroup,
}

impl Exchange {
    pub fn new(collective: Collective, rank: &Rank, mesh: &Mesh) -> Result<Self> {
        Ok(Exchange { group: rank.host_group(&mesh.group(rank.index(), &collective.axes))?, collective })
    }

    /// Gives the bytes that this rank sent.
    pub fn run(&self, frame: &Frame) -> Result<usize> {
        let (input, output) = (frame.span(self.collective.input)?, frame.span(self.collective.output)?);
        if input.overlaps(output) {
            return Err(Error::internal("the buffers of a collective overlap"));
        }
        let (seat, element) = ((self.group.member(), self.group.size()), wire::element(input.dtype()));
        let operation = wire::operation(&self.collective, seat, false, &|count| frame.extent(count))?;
        output.write(|output| self.group.run(&operation, element, input.bytes(), output))?;
        Ok(wire::sent_bytes(&operation, seat, input.dtype()))
    }
}
