//! Seeing through views to the stored tensor beneath them.

use shardstep_sharding::{Expr, Role};

use super::storage::Nodes;
use crate::ir::{
    dag::NodeId,
    local::{LocalNode, LocalOp, flat_index, index_along, position, storage},
    size::is_multiple,
};

/// How often loop variables may occur in the index along one dimension.
const MOST_INDEX_USES: usize = 16;

/// A tensor that lies at constant strides in the buffer of `node`.
#[derive(Clone, Debug)]
pub(super) struct StridedView {
    pub node: NodeId,
    pub offset: Expr,
    pub strides: Vec<usize>,
}

impl StridedView {
    /// All of a node's own buffer.
    pub fn whole(nodes: &Nodes, node: NodeId) -> Self {
        StridedView { node, offset: Expr::default(), strides: nodes.storage(node).0 }
    }

    /// `None` if the views above the stored node are more than an offset and strides.
    pub fn find(nodes: &Nodes, id: NodeId) -> Option<Self> {
        let shape = &nodes[id].shape;
        let (node, index) = beneath_views(nodes, id, position(shape));
        let at = StridedView::whole(nodes, node).address(&index);
        let stride = |(d, extent)| usize::try_from(at.stride(&index_along(d, extent))?).ok();
        let strides = shape.iter().enumerate().map(stride).collect::<Option<_>>()?;
        Some(StridedView { node, offset: at.bind(Role::Index, &vec![0; shape.len()]), strides })
    }

    /// Whether it starts at a multiple of `count` elements, and moves by such along all dimensions but a contiguous one.
    pub fn is_aligned(&self, count: usize) -> bool {
        is_multiple(&self.offset, count)
            && self.strides.iter().all(|&step| step == 1 || step.is_multiple_of(count))
    }

    pub fn address(&self, index: &[Expr]) -> Expr {
        (flat_index(index, &self.strides) + &self.offset).join_digits()
    }
}

/// The first node below `id` that is not a view, and the element of it that `index` names.
pub(super) fn beneath_views(
    nodes: &[LocalNode],
    mut id: NodeId,
    mut index: Vec<Expr>,
) -> (NodeId, Vec<Expr>) {
    while let LocalOp::View(map) = &nodes[id].op {
        index = map.iter().map(|expr| expr.bind(Role::Index, &index).join_digits()).collect();
        id = nodes[id].inputs[0];
    }
    (id, index)
}

/// Whether an index has passed through so many reshapes that its tensor is better stored. Each further
/// one could multiply its length.
pub(super) fn is_tangled(index: &[Expr]) -> bool {
    index.iter().any(|expr| {
        let mut uses = 0;
        expr.for_each_var(&mut |var| uses += usize::from(var.role == Role::Index));
        uses > MOST_INDEX_USES
    })
}

/// The node whose buffer is, byte for byte, the row-major form of `id`.
pub(super) fn same_storage(nodes: &Nodes, id: NodeId) -> Option<NodeId> {
    let found = StridedView::find(nodes, id)?;
    let shape = &nodes[id].shape;
    let (strides, len) = storage(shape);
    let in_step = (0..shape.len()).all(|d| shape[d].bound() <= 1 || strides[d] == found.strides[d]);
    let same_span = found.offset.known() == Some(0) && len == nodes.storage(found.node).1;
    (in_step && same_span).then_some(found.node)
}
