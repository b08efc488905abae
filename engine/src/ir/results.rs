//! Ops with several results, in the global graph and in the graph of one rank.
//!
//! Such an op is a *producer*. Its node holds no tensor: it has no dimensions, and its type means nothing. A
//! *projection* picks one result, and has that result's shape and type. XLA's counterparts are an instruction with a
//! tuple shape and `get-tuple-element`.
//!
//! A producer and its projections are a *group*, which every pass keeps together:
//! - The projections directly follow the producer, in the order of the results, and have its source.
//! - The producer is their only input. Nothing else reads it, and it is no output.
//! - A result has at most one projection. Pruning removes one that nothing reads, like any other node.

use std::ops::Range;

use shardstep_sharding::Expr;

use super::dag::{DagNode, NodeId};
use crate::dtype::DType;

/// The type in a producer's node. It is a float, so that gradients pass through the node.
pub(crate) const PRODUCER_TYPE: DType = DType::F32;

/// The shape and the type of one result.
pub(crate) type ResultType = (Vec<Expr>, DType);

/// The ops of a graph.
pub(crate) trait Arity {
    /// Whether it has several results.
    fn is_producer(&self) -> bool;

    /// The position of the result that it picks, if it is a projection.
    fn picks(&self) -> Option<usize>;
}

/// Finds the groups in a list of nodes. An op with one result is a group of its own.
pub(crate) trait ResultGroups {
    /// The node whose op computes node `id`: the producer of a projection, or else that node itself.
    fn producer(&self, id: NodeId) -> NodeId;

    /// All nodes in the group of node `id`.
    fn group(&self, id: NodeId) -> Range<NodeId>;

    /// The nodes in the group of node `id` that hold tensors, each after the position of its result.
    fn results(&self, id: NodeId) -> impl Iterator<Item = (usize, NodeId)>;

    /// The node that holds the result at `position` in the group of node `id`, unless that has been pruned.
    fn result(&self, id: NodeId, position: usize) -> Option<NodeId> {
        self.results(id).find(|result| result.0 == position).map(|result| result.1)
    }
}

impl<O: Arity> ResultGroups for [DagNode<O>] {
    fn producer(&self, id: NodeId) -> NodeId {
        self[id].op.picks().map_or(id, |_| self[id].inputs[0])
    }

    fn group(&self, id: NodeId) -> Range<NodeId> {
        let later = self[id + 1..].iter().take_while(|node| node.op.picks().is_some());
        self.producer(id)..id + 1 + later.count()
    }

    fn results(&self, id: NodeId) -> impl Iterator<Item = (usize, NodeId)> {
        let tensors = self.group(id).filter(|&member| !self[member].op.is_producer());
        tensors.map(|member| (self[member].op.picks().unwrap_or(0), member))
    }
}
