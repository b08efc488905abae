//! What becomes of a value that changes stage: a send on one, and a receive on the others.

use super::builder::Builder;
use crate::ir::{
    dag::NodeId,
    local::{Exchange, LocalOp, Pattern, Pieces, live_span, volume},
};

impl Builder<'_> {
    /// The value on this rank. A stage that it does not go to never reads that.
    pub(super) fn send_recv(&mut self, input: NodeId, from: usize, to: Option<usize>) -> NodeId {
        let Some((stages, own)) = self.stage else { return input };
        let (shape, dtype) = (self.nodes[input].shape.clone(), self.nodes[input].dtype);
        let pieces = Pieces::Pitched { pitch: volume(&shape), count: live_span(&shape, &shape) };
        let exchange = |pattern| {
            LocalOp::Exchange(Exchange { pattern, axes: vec![stages.axis], pieces: pieces.clone() })
        };
        let receives = |stage: usize| stage != from && to.is_none_or(|to| to == stage);
        if receives(own) {
            let nothing = self.full(0, vec![0.into()], dtype);
            return self.push(exchange(Pattern::Receive(from)), &[nothing], shape, dtype);
        }
        for receiver in (0..stages.count()).filter(|&stage| own == from && receives(stage)) {
            self.push(exchange(Pattern::Send(receiver)), &[input], vec![0.into()], dtype);
        }
        input
    }
}
