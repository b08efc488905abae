//! How the buffer of each node is laid out. That is row-major, unless another way saves a copy or aligns long rows.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Deref,
};

use shardstep_sharding::{Expr, Role};

use crate::ir::{
    dag::{GraphOutput, NodeId},
    local::{LocalNode, storage},
    prune::Effect,
};

/// The nodes of a rank graph, and how the buffer of each is laid out.
#[derive(Default)]
pub(super) struct Nodes {
    list: Vec<LocalNode>,
    /// How many sizes the caller gives. The later ones are from the data.
    given_sizes: usize,
    /// The strides and the length of those that are not row-major.
    special: HashMap<NodeId, (Vec<usize>, usize)>,
    /// The windows that a matmul reads, each with the node of their image, which must be stored.
    pub windows: BTreeMap<NodeId, NodeId>,
    /// The matmuls whose results have padding. They must be stored, as their readers' loops would leave that out.
    pub padded_products: Vec<NodeId>,
}

impl Deref for Nodes {
    type Target = [LocalNode];

    fn deref(&self) -> &[LocalNode] {
        &self.list
    }
}

impl Nodes {
    pub fn new(given_sizes: usize) -> Self {
        Nodes { given_sizes, ..Nodes::default() }
    }

    pub fn is_from_data(&self, size: &Expr) -> bool {
        size.uses(|var| var.role == Role::Size && var.id >= self.given_sizes)
    }

    /// Which operand of `matmul` is windows.
    pub fn windows_of(&self, matmul: &LocalNode) -> Option<usize> {
        matmul.inputs.iter().position(|input| self.windows.contains_key(input))
    }

    pub fn push(&mut self, node: LocalNode) -> NodeId {
        self.list.push(node);
        self.list.len() - 1
    }

    /// The strides and the number of elements of a node's buffer.
    pub fn storage(&self, id: NodeId) -> (Vec<usize>, usize) {
        self.special.get(&id).cloned().unwrap_or_else(|| storage(&self[id].shape))
    }

    /// Lays a node out row-major, with each run of its last `dims` dimensions starting at a multiple of `count` elements.
    pub fn pad_runs(&mut self, id: NodeId, dims: usize, count: usize) {
        let (outer, run) = self[id].shape.split_at(self[id].shape.len() - dims);
        let ((outer, rows), (inner, len)) = (storage(outer), storage(run));
        let pitch = len.checked_next_multiple_of(count).unwrap_or(len);
        let strides = outer.into_iter().map(|step| step.saturating_mul(pitch)).chain(inner).collect();
        self.set_storage(id, strides, rows.saturating_mul(pitch));
    }

    pub fn set_storage(&mut self, id: NodeId, strides: Vec<usize>, len: usize) {
        self.special.insert(id, (strides, len));
    }
}

/// How many nodes and outputs read each node, leaving out nodes that neither an output nor an effect needs.
pub(super) fn count_readers(nodes: &[LocalNode], outputs: &[GraphOutput]) -> Vec<usize> {
    let mut readers: Vec<_> = nodes.iter().map(|node| usize::from(node.op.has_effect())).collect();
    outputs.iter().for_each(|output| readers[output.node] += 1);
    for (id, node) in nodes.iter().enumerate().rev() {
        if readers[id] > 0 {
            node.inputs.iter().for_each(|&input| readers[input] += 1);
        }
    }
    readers
}
