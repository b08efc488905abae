//! The traced graph: a pure function of tensors with global shapes.

pub(crate) mod custom;
pub(crate) mod factors;
pub(crate) mod locality;
pub(crate) mod op;
pub(crate) mod reshape;
pub(crate) mod rewrite;
pub(crate) mod scalar;
mod scopes;
pub(crate) mod score;

use std::hash::{DefaultHasher, Hash, Hasher};

use shardstep_sharding::Expr;

use self::{op::Op, scalar::MapOp};
use super::{
    dag::{Dag, DagNode, NodeId},
    loops::LoopEdge,
    prune::Effect,
    results::Arity,
    size::show,
};
use crate::error::{Error, Result};

pub(crate) type Graph = Dag<Op>;
pub(crate) type Node = DagNode<Op>;

impl Effect for Op {
    fn has_effect(&self) -> bool {
        matches!(self, Op::Host(_) | Op::SetSize(_) | Op::Loop(LoopEdge::Pause))
    }
}

impl Node {
    /// The inputs whose values are read.
    pub fn operands(&self) -> &[NodeId] {
        if matches!(self.op, Op::Like | Op::Map(MapOp::Cast)) { &self.inputs[..1] } else { &self.inputs }
    }

    /// The sizes in its shape and in its op.
    pub fn sizes(&self) -> impl Iterator<Item = &Expr> {
        let excerpts = if let Op::Shifted(excerpts) = &self.op { &excerpts[..] } else { &[] };
        let moved = excerpts
            .iter()
            .flat_map(|own| own.runs.iter().flat_map(|run| [&run.start, &run.len]).chain(&own.by));
        self.shape.iter().chain(moved).chain(match &self.op {
            Op::Size(size) | Op::Slice { start: size, .. } | Op::Update { start: size, .. } => Some(size),
            Op::Pad { before, .. } => Some(before),
            _ => None,
        })
    }
}

impl Graph {
    /// Tells apart functions that compute different things, as when they capture different values.
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.nodes.iter().for_each(|node| {
            (&node.op, &node.inputs, &node.shape, node.dtype, node.source.within).hash(&mut hasher)
        });
        self.loops
            .iter()
            .for_each(|of| (of.within, of.counter, &of.length, of.is_reversed).hash(&mut hasher));
        self.outputs.iter().for_each(|output| (output.node, output.updates).hash(&mut hasher));
        hasher.finish()
    }

    /// The inputs whose values `node` is computed from. For a projection, they are those of its producer.
    pub fn operands_behind<'a>(&'a self, node: &'a Node) -> &'a [NodeId] {
        node.op.picks().map_or(node, |_| &self.nodes[node.inputs[0]]).operands()
    }

    pub fn backward_passes(&self) -> usize {
        let backward = self.nodes.iter().filter(|node| node.source.is_backward());
        backward.map(|node| node.source.phase.micro_batch + 1).max().unwrap_or(0)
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

    /// Fails if there is a loop or a branch, naming an op within it.
    pub fn refuse_loops(&self) -> Result {
        match self.nodes.iter().find(|node| node.source.within.is_some()) {
            Some(node) => {
                Err(Error::new(format!("it cannot have a loop or a branch, but {} is in one", node.source)))
            }
            None => Ok(()),
        }
    }

    pub fn show(&self, size: &Expr) -> String {
        show(size, &self.symbols)
    }
}
