//! How the buffer of each node is laid out. That is row-major, unless another way saves a copy or aligns long rows.

use std::{cmp::Reverse, collections::HashMap, ops::Deref};

use super::operand::{LocalNode, Operand};
use crate::{
    compile::{
        local::{LocalOp, storage, volume},
        nest::{LEAST_PADDED_ROW, MOST_VECTORS},
    },
    graph::NodeId,
};

/// Libraries and vector loads need rows that start at multiples of this many elements.
const ALIGNED_ROW: usize = 8;
/// A row that is padded anyway gets whole cache lines.
const PADDED_ROW: usize = 64;

/// The nodes of a rank graph, and how the buffer of each is laid out.
#[derive(Default)]
pub(super) struct Nodes {
    list: Vec<LocalNode>,
    /// The strides and the length of those that are not row-major.
    special: HashMap<NodeId, (Vec<usize>, usize)>,
}

impl Deref for Nodes {
    type Target = [LocalNode];

    fn deref(&self) -> &[LocalNode] {
        &self.list
    }
}

impl Nodes {
    pub fn push(&mut self, node: LocalNode) -> NodeId {
        self.list.push(node);
        self.list.len() - 1
    }

    /// The strides and the number of elements of a node's buffer.
    pub fn storage(&self, id: NodeId) -> (Vec<usize>, usize) {
        self.special.get(&id).cloned().unwrap_or_else(|| storage(&self[id].shape))
    }

    /// Lays a node out as suits its likely readers. It must have none yet.
    pub fn tailor(&mut self, id: NodeId) {
        let node = &self[id];
        let Some((row, rows)) = node.shape.split_last() else { return };
        let (mut order, mut pitch) = (Vec::from_iter(0..rows.len()), row.bound());
        match node.op {
            // Heads are usually joined again as they were split.
            LocalOp::Attention(..) if pitch > 1 => {
                let Some(queries) = Operand::find(self, node.inputs[0]) else { return };
                order.sort_by_key(|&dim| Reverse(queries.strides[dim]));
            }
            LocalOp::Map(_) | LocalOp::Contract(_)
                if pitch >= LEAST_PADDED_ROW
                    && !pitch.is_multiple_of(ALIGNED_ROW)
                    && volume(rows) > MOST_VECTORS =>
            {
                pitch = pitch.checked_next_multiple_of(PADDED_ROW).unwrap_or(pitch);
            }
            _ => return,
        }
        let (mut strides, mut len) = (vec![1; node.shape.len()], pitch);
        for &dim in order.iter().rev() {
            strides[dim] = len;
            len = len.saturating_mul(rows[dim].bound());
        }
        self.special.insert(id, (strides, len));
    }
}
