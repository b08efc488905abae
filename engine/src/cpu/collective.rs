//! Runs a program's collectives on host memory.

use shardstep_collectives::{self as host, HostGroup, Piece};
use shardstep_launch::Rank;
use shardstep_sharding::{Mesh, Role};

use super::frame::Frame;
use crate::{
    Error, Result,
    compile::{local::Pattern, program::Collective},
    wire::{element, reduction},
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

    pub fn run(&self, frame: &Frame) -> Result {
        let (input, output) = (frame.span(self.collective.input)?, frame.span(self.collective.output)?);
        if input.overlaps(output) {
            return Err(Error::internal("the buffers of a collective overlap"));
        }
        let (operation, element) = (self.operation(frame)?, element(input.dtype()));
        Ok(output.write(|output| self.group.run(&operation, element, input.bytes(), output))?)
    }

    fn operation(&self, frame: &Frame) -> Result<host::Collective> {
        let own = self.group.member();
        let count = |sender: usize, receiver: usize| {
            let count = &self.collective.count;
            frame.extent(&count.bind(Role::Sender, &[sender]).bind(Role::Receiver, &[receiver]))
        };
        let pieces = |count: &dyn Fn(usize) -> Result<usize>| {
            let piece = |member| Ok(Piece { offset: member * self.collective.pitch, count: count(member)? });
            (0..self.group.size()).map(piece).collect::<Result<Vec<_>>>()
        };
        let (send, receive) = (|| pieces(&|to| count(own, to)), || pieces(&|from| count(from, own)));
        Ok(match self.collective.pattern {
            Pattern::AllReduce(op) => {
                host::Collective::AllReduce { op: reduction(op), count: count(own, own)? }
            }
            Pattern::AllGather => host::Collective::AllGather { pieces: receive()? },
            Pattern::ReduceScatter(op) => {
                host::Collective::ReduceScatter { op: reduction(op), pieces: send()? }
            }
            Pattern::AllToAll => host::Collective::AllToAll { send: send()?, receive: receive()? },
        })
    }
}
