//! Adds nodes to a rank graph, with their operands in forms that they can read.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    ops::Range,
};

use shardstep_sharding::{Atom, Expr, Role};

use super::{
    dot_dims::{DotDims, stride_of},
    storage::Nodes,
    views::{StridedView, beneath_views, is_tangled, same_storage},
};
use crate::ir::{
    dag::NodeId,
    graph::op::{Contraction, MapOp},
    local::{LocalNode, LocalOp, position, storage},
};

/// The inputs that a node needs in row-major order.
pub(super) fn dense_inputs(node: &LocalNode) -> Range<usize> {
    match node.op {
        LocalOp::Exchange(_) | LocalOp::Host(_) | LocalOp::Update { .. } | LocalOp::ScatterAdd { .. } => 0..1,
        LocalOp::Outlined(_) => 0..node.inputs.len(),
        _ => 0..0,
    }
}

#[derive(Default)]
pub(super) struct Rewriter {
    pub nodes: Nodes,
    /// How many sizes the caller gives. The later ones are from the data.
    pub given_sizes: usize,
    /// The copies of views that have no constant strides.
    pub(super) copies: HashMap<NodeId, NodeId>,
}

impl Rewriter {
    pub fn push(&mut self, node: LocalNode) -> NodeId {
        self.nodes.push(node)
    }

    pub fn derive(&mut self, from: NodeId, op: LocalOp, shape: Vec<Expr>) -> NodeId {
        let LocalNode { dtype, source, .. } = &self.nodes[from];
        self.push(LocalNode { op, inputs: vec![from], shape, dtype: *dtype, source: source.clone() })
    }

    pub(super) fn copy(&mut self, id: NodeId) -> NodeId {
        self.derive(id, LocalOp::Map(MapOp::Cast), self.nodes[id].shape.clone())
    }

    fn strided(&mut self, id: NodeId) -> NodeId {
        if StridedView::find(&self.nodes, id).is_some() {
            return id;
        }
        let copy = self.copies.get(&id).copied().unwrap_or_else(|| self.copy(id));
        self.copies.insert(id, copy);
        copy
    }

    fn untangled(&mut self, id: NodeId) -> NodeId {
        let (_, index) = beneath_views(&self.nodes, id, position(&self.nodes[id].shape));
        if is_tangled(&index) { self.copy(id) } else { id }
    }

    /// A node that is not a view, with the bytes of `id`. Its shape may differ.
    pub(super) fn dense(&mut self, id: NodeId) -> NodeId {
        same_storage(&self.nodes, id).unwrap_or_else(|| self.copy(id))
    }

    pub(super) fn with_operands(&mut self, mut node: LocalNode) -> NodeId {
        let strided = match node.op {
            LocalOp::ScatterAdd { .. } => 1..3,
            LocalOp::Take { .. } | LocalOp::Cumsum { .. } => 0..1,
            LocalOp::Contract(_) | LocalOp::Grouped(_) | LocalOp::Attention(..) | LocalOp::SetSize(_) => {
                0..node.inputs.len()
            }
            _ => 0..0,
        };
        if matches!(&node.op, LocalOp::View(map) if !is_affine(map)) {
            node.inputs[0] = self.untangled(node.inputs[0]);
        }
        // A loop updates its inputs, and to fill a second buffer with a constant is quicker than to copy the first.
        let mut filled = HashSet::new();
        for at in dense_inputs(&node) {
            let input = self.dense(node.inputs[at]);
            let is_repeated = matches!(self.nodes[input].op, LocalOp::Const(_)) && !filled.insert(input);
            node.inputs[at] = if is_repeated { self.copy(input) } else { input };
        }
        node.inputs[strided].iter_mut().for_each(|input| *input = self.strided(*input));
        match node.op.clone() {
            LocalOp::Contract(labels) => self.matmul(node, &labels),
            _ => self.push(node),
        }
    }

    /// Copies the tensors of a large matmul whose dimensions do not merge into batch, rows and columns, or whose start varies.
    fn matmul(&mut self, mut node: LocalNode, labels: &Contraction) -> NodeId {
        let operands = [0, 1].map(|side| self.nodes[node.inputs[side]].clone());
        let mut dot = DotDims::new(labels, &operands[0], &operands[1]);
        if dot.is_matrix_vector() {
            return self.push(node);
        }
        let views = [0, 1].map(|side| StridedView::find(&self.nodes, node.inputs[side]));
        // A library's addresses are frozen in a graph.
        let moves = |view: &StridedView| view.offset.uses(|var| var.role == Role::Size);
        let is_moving = views.each_ref().map(|view| view.as_ref().is_some_and(moves));
        let strides = views.map(|view| view.map(|view| view.strides).unwrap_or_default());
        let sides = [&labels.lhs, &labels.rhs];
        let sort = |group: &mut Vec<usize>, side: usize| {
            group.sort_by_key(|&label| Reverse(stride_of(sides[side], &strides[side], label)));
        };
        let larger = dot.larger_side();
        sort(&mut dot.summed, larger);
        sort(&mut dot.batch, larger);
        (0..2).for_each(|side| sort(&mut dot.free[side], side));

        let mut orders = sides.map(Vec::clone);
        for side in 0..2 {
            let groups = [&dot.batch[..], &dot.free[side], &dot.summed];
            if !is_matrix(&dot, sides[side], &strides[side], groups) {
                orders[side] = groups.concat();
            } else if is_moving[side] {
                sort(&mut orders[side], side);
            } else {
                continue;
            }
            let reordered = self.reorder(node.inputs[side], sides[side], &orders[side]);
            node.inputs[side] = self.copy(reordered);
        }
        let groups = [&dot.batch[..], &dot.free[0], &dot.free[1]];
        let fits = is_matrix(&dot, &labels.out, &storage(&node.shape).0, groups);
        let out = if fits { labels.out.clone() } else { groups.concat() };
        let [lhs, rhs] = orders;
        node.shape = dot.extents(&out);
        node.op = LocalOp::Contract(Contraction { lhs, rhs, out: out.clone() });
        let id = self.push(node);
        if fits { id } else { self.reorder(id, &out, &labels.out) }
    }

    /// A view of `id`, whose dimensions are labelled `from`, with its dimensions in the order `to`.
    fn reorder(&mut self, id: NodeId, from: &[usize], to: &[usize]) -> NodeId {
        let find = |labels: &[usize], label: &usize| labels.iter().position(|other| other == label);
        let old = &self.nodes[id].shape;
        let shape: Vec<_> = to.iter().filter_map(|label| find(from, label)).map(|d| old[d].clone()).collect();
        let at = position(&shape);
        let map = from.iter().filter_map(|label| find(to, label)).map(|d| at[d].clone()).collect();
        self.derive(id, LocalOp::View(map), shape)
    }
}

fn is_affine(map: &[Expr]) -> bool {
    map.iter().flat_map(Expr::terms).flat_map(|term| &term.atoms).all(|atom| matches!(atom, Atom::Var(_)))
}

/// Whether each group (batch, then the two sides of a matrix) is one run of memory, and a side is dense.
fn is_matrix(dot: &DotDims, labels: &[usize], strides: &[usize], groups: [&[usize]; 3]) -> bool {
    let [batch, rows, columns] = groups.map(|group| {
        let dims = group.iter().map(|&label| (dot.extent(label).bound(), stride_of(labels, strides, label)));
        let dims: Vec<_> = dims.filter(|(bound, _)| *bound > 1).collect();
        let one_run = dims.windows(2).all(|pair| pair[0].1 == pair[1].0.saturating_mul(pair[1].1));
        one_run.then(|| dims.last().map_or(1, |(_, stride)| *stride))
    });
    batch.is_some() && rows.zip(columns).is_some_and(|(a, b)| a.min(b) == 1)
}
