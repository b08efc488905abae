//! The form that the global graph and the graph of one rank share. They differ in their ops.

use shardstep_sharding::Expr;

use super::{
    provenance::{Loop, Provenance, Scope},
    size::Symbol,
};
use crate::dtype::DType;

/// A position in a graph's list of nodes.
pub(crate) type NodeId = usize;

/// One op and the tensor that it makes.
#[derive(Clone, Debug)]
pub(crate) struct DagNode<O> {
    pub op: O,
    pub inputs: Vec<NodeId>,
    pub shape: Vec<Expr>,
    pub dtype: DType,
    pub source: Provenance,
}

/// A tensor that leaves the graph.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GraphOutput {
    pub node: NodeId,
    /// The input whose new value this is, with the same shape, type and layout. `None` for a result.
    pub updates: Option<usize>,
}

/// A condition on the unbacked sizes that tracing could not prove, and that each call must meet.
#[derive(Clone, Debug)]
pub(crate) struct Guard {
    pub value: Expr,
    /// `value` is at most this.
    pub limit: Expr,
    /// What `value` is, such as "the end of a slice".
    pub what: &'static str,
    pub source: Provenance,
}

/// Nodes in an order in which each follows its inputs.
#[derive(Clone, Debug)]
pub(crate) struct Dag<O> {
    pub nodes: Vec<DagNode<O>>,
    /// The node and the path of each input, used or not.
    pub inputs: Vec<(NodeId, String)>,
    pub outputs: Vec<GraphOutput>,
    pub symbols: Vec<Symbol>,
    pub guards: Vec<Guard>,
    pub scopes: Vec<Scope>,
    pub loops: Vec<Loop>,
}

impl<O> Default for Dag<O> {
    fn default() -> Self {
        let (nodes, inputs, outputs, symbols, guards, scopes, loops) = Default::default();
        Dag { nodes, inputs, outputs, symbols, guards, scopes, loops }
    }
}
