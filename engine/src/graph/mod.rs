//! The traced graph: a pure function of tensors with global shapes.

mod dim;
pub(crate) mod factors;
pub(crate) mod locality;
mod marks;
mod op;
mod placement;
mod prune;
pub(crate) mod reshape;
mod rewrite;
mod scopes;
mod size;
mod tensor;
#[cfg(test)]
mod tests;
mod trace;
mod variation;

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    panic::Location,
    sync::Arc,
};

pub use dim::{Dim, Shape};
pub(crate) use op::{Attention, AttentionPart, Contraction, Grouping, MapOp, Op, ReduceOp, Ring, Scalar};
pub use placement::{Placement, Reduce};
pub(crate) use prune::Effect;
pub(crate) use rewrite::Rewrite;
use shardstep_sharding::Expr;
pub use size::Size;
pub(crate) use size::{Symbol, is_from_data, show};
pub use tensor::{AttentionOptions, Groups, Keep, Operand, Operation, Part, ReduceDims, Tensor};
pub(crate) use tensor::{Backward, Callback, Custom, HostShard, Relabel};
#[cfg(test)]
pub(crate) use trace::Inputs;
pub use trace::scope;
pub(crate) use trace::{Traced, trace};

use crate::{DType, Error, Result};

/// A position in a graph's list of nodes.
pub(crate) type NodeId = usize;

/// Where the user asked for an op.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Source {
    pub line: &'static Location<'static>,
    /// The names of the enclosing scopes, joined by dots.
    pub scope: Arc<str>,
    /// The public op, which may be many nodes.
    pub op: &'static str,
    /// Tells apart the ops of one trace.
    pub call: usize,
    /// Counts from 0, and grows where a backward pass begins or ends.
    pub pass: usize,
    /// In a backward pass, the `call` of the op that this works back through.
    pub forward: Option<usize>,
}

impl Source {
    pub fn is_backward(&self) -> bool {
        self.pass % 2 == 1
    }

    /// Text such as ` in layer.mlp`, or none outside all scopes.
    pub fn in_scope(&self) -> String {
        if self.scope.is_empty() { String::new() } else { format!(" in {}", self.scope) }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` at {}", self.op, self.line)
    }
}

/// One op and the tensor that it makes.
#[derive(Clone, Debug)]
pub(crate) struct Node<O = Op> {
    pub op: O,
    pub inputs: Vec<NodeId>,
    pub shape: Vec<Expr>,
    pub dtype: DType,
    pub source: Source,
}

impl Node {
    /// The inputs whose values are read.
    pub fn operands(&self) -> &[NodeId] {
        if self.op == Op::Like || self.op == marks::MARK { &self.inputs[..1] } else { &self.inputs }
    }

    /// The sizes in its shape and in its op.
    pub fn sizes(&self) -> impl Iterator<Item = &Expr> {
        self.shape.iter().chain(match &self.op {
            Op::Size(size) | Op::Slice { start: size, .. } | Op::Update { start: size, .. } => Some(size),
            Op::Pad { before, .. } => Some(before),
            _ => None,
        })
    }
}

/// A tensor that leaves the graph.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Output {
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
    pub source: Source,
}

/// Nodes in an order in which each follows its inputs.
#[derive(Clone, Debug)]
pub(crate) struct Graph<O = Op> {
    pub nodes: Vec<Node<O>>,
    /// The node and the path of each input, used or not.
    pub inputs: Vec<(NodeId, String)>,
    pub outputs: Vec<Output>,
    pub symbols: Vec<Symbol>,
    pub guards: Vec<Guard>,
    pub scopes: Vec<scopes::Scope>,
}

impl Graph {
    /// Tells apart functions that compute different things, as when they capture different values.
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.nodes
            .iter()
            .for_each(|node| (&node.op, &node.inputs, &node.shape, node.dtype).hash(&mut hasher));
        self.outputs.iter().for_each(|output| (output.node, output.updates).hash(&mut hasher));
        hasher.finish()
    }

    pub fn backward_passes(&self) -> usize {
        let backward = self.nodes.iter().filter(|node| node.source.is_backward());
        backward.map(|node| node.source.pass / 2 + 1).max().unwrap_or(0)
    }

    pub fn has_backward(&self) -> bool {
        self.backward_passes() > 0
    }

    /// For each node, whether it is one of the `chosen` inputs, or a view or a cast of one.
    pub fn forms_of(&self, chosen: impl Fn(NodeId) -> bool) -> Vec<bool> {
        let mut is_form: Vec<bool> = Vec::with_capacity(self.nodes.len());
        for (id, node) in self.nodes.iter().enumerate() {
            is_form.push(match node.op {
                Op::Input(_) => chosen(id),
                Op::Arrange(_) | Op::Reshape | Op::Slice { .. } | Op::Map(MapOp::Cast) => {
                    node.inputs.len() == 1 && is_form[node.inputs[0]]
                }
                _ => false,
            });
        }
        is_form
    }

    /// Fails if a size comes from the data, which `what` cannot have.
    pub fn refuse_sizes_from_data(&self, what: &str) -> Result {
        match self.nodes.iter().find(|node| matches!(node.op, Op::SetSize(_))) {
            Some(node) => {
                Err(Error::new(format!("{what} cannot take a size from the data, as {} does", node.source)))
            }
            None => Ok(()),
        }
    }

    pub fn show(&self, size: &Expr) -> String {
        show(size, &self.symbols)
    }
}
