//! Adds nodes to a rank graph, with their operands in forms that they can read.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    ops::Range,
};

use shardstep_sharding::{Atom, Expr, Role};

use super::{
    dot_dims::{DotDims, is_fused, stride_of},
    storage::Nodes,
    views::{StridedView, beneath_views, is_tangled, same_storage},
};
use crate::dtype::DType;
use crate::ir::{
    dag::NodeId,
    graph::{op::Contraction, scalar::MapOp, score::Formula},
    kernel::VECTOR_LOAD_BYTES,
    local::{LocalNode, LocalOp, position, storage, volume},
};
use crate::passes::target::Processor;

/// An operand is copied for the tensor cores only if at least so many rows of another meet it.
const LEAST_COPIED_ROWS: usize = 8;
/// The same for a matmul that a library could run, and the multiplications that it must have.
const LEAST_ROWS_FOR_LIBRARY: usize = 256;
const LEAST_ALIGNED_VOLUME: usize = 1 << 27;

/// The inputs that a node needs in row-major order.
pub(super) fn dense_inputs(node: &LocalNode) -> Range<usize> {
    match node.op {
        LocalOp::Host(_) | LocalOp::Update { .. } | LocalOp::Scatter { .. } => 0..1,
        LocalOp::Exchange(_) | LocalOp::Outlined(_) | LocalOp::Foreign(_) => 0..node.inputs.len(),
        _ => 0..0,
    }
}

pub(super) struct Rewriter {
    pub processor: Processor,
    pub nodes: Nodes,
    /// The [grain](Self::grain) of each node.
    pub(super) grains: Vec<Option<usize>>,
    /// The copies of views that their readers cannot take as they are.
    pub(super) copies: HashMap<NodeId, NodeId>,
    /// Those of matrices whose rows are not aligned.
    aligned: HashMap<NodeId, NodeId>,
    /// The cover of each mask, by its operands and the shape of the scores. Layers share them.
    pub(super) covers: HashMap<(Formula, Vec<NodeId>, Vec<Expr>), NodeId>,
}

impl Rewriter {
    pub fn new(given_sizes: usize, processor: Processor) -> Self {
        Rewriter {
            processor,
            nodes: Nodes::new(given_sizes),
            grains: Vec::new(),
            copies: HashMap::new(),
            aligned: HashMap::new(),
            covers: HashMap::new(),
        }
    }

    pub fn push(&mut self, node: LocalNode) -> NodeId {
        self.grains.push(self.grain(&node));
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
        if StridedView::find(&self.nodes, id).is_some() { id } else { self.shared_copy(id) }
    }

    pub(super) fn shared_copy(&mut self, id: NodeId) -> NodeId {
        let copy = self.copies.get(&id).copied().unwrap_or_else(|| self.copy(id));
        self.copies.insert(id, copy);
        copy
    }

    /// `id`, or a copy of it, with rows that the tensor cores can load.
    fn with_aligned_rows(&mut self, id: NodeId) -> NodeId {
        let pack = VECTOR_LOAD_BYTES / self.nodes[id].dtype.bytes();
        if StridedView::find(&self.nodes, id)
            .is_some_and(|view| view.strides.last() == Some(&1) && view.is_aligned(pack))
        {
            return id;
        }
        if !self.aligned.contains_key(&id) {
            let copy = self.copy(id);
            self.nodes.pad_runs(copy, 1, pack);
            self.aligned.insert(id, copy);
        }
        self.aligned[&id]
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
            LocalOp::Scatter { .. } => 1..3,
            LocalOp::Take { .. } | LocalOp::Cumsum { .. } => 0..1,
            LocalOp::Contract(_) | LocalOp::Grouped(..) | LocalOp::Attention(..) | LocalOp::SetSize(_) => {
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
            LocalOp::Attention(options, _) => {
                let queries = self.nodes[node.inputs[0]].shape.iter().nth_back(1).map_or(0, Expr::bound);
                if self.processor.fuses_gemms() && queries >= LEAST_COPIED_ROWS {
                    let matrices = &mut node.inputs[..options.float_inputs().min(4)];
                    matrices.iter_mut().for_each(|input| *input = self.with_aligned_rows(*input));
                }
                let cover = options
                    .function
                    .mask
                    .as_ref()
                    .map(|mask| self.cover(mask, &node, options.first_operand()));
                node.inputs.extend(cover);
                self.push(node)
            }
            _ => self.push(node),
        }
    }

    /// Copies the tensors of a large matmul whose dimensions do not merge into batch, rows and columns, or whose start varies.
    fn matmul(&mut self, mut node: LocalNode, labels: &Contraction) -> NodeId {
        let operands = [0, 1].map(|side| self.nodes[node.inputs[side]].clone());
        let mut dot = DotDims::new(labels, &operands[0], &operands[1]);
        let windows = self.nodes.windows_of(&node);
        if windows.is_none() && is_fused(&self.nodes, &node, self.processor) {
            return self.push(node);
        }
        let views = [0, 1].map(|side| StridedView::find(&self.nodes, node.inputs[side]));
        // A library's addresses are frozen in a graph.
        let moves = |view: &StridedView| view.offset.uses(|var| var.role == Role::Size);
        let is_moving = views.each_ref().map(|view| view.as_ref().is_some_and(moves));
        let pack = VECTOR_LOAD_BYTES / operands[0].dtype.bytes();
        let is_aligned = views.each_ref().map(|view| view.as_ref().is_some_and(|view| view.is_aligned(pack)));
        let strides = views.map(|view| view.map(|view| view.strides).unwrap_or_default());
        let sides = [&labels.lhs, &labels.rhs];
        let sort = |group: &mut Vec<usize>, side: usize| {
            group.sort_by_key(|&label| Reverse(stride_of(sides[side], &strides[side], label)));
        };
        let larger = windows.unwrap_or(dot.larger_side());
        sort(&mut dot.summed, larger);
        sort(&mut dot.batch, larger);
        (0..2).for_each(|side| sort(&mut dot.free[side], side));

        let mut orders = sides.map(Vec::clone);
        let aligns = self.gains_by_aligning(&dot, operands[0].dtype)
            || (windows.is_some() && self.processor.fuses_gemms());
        for side in 0..2 {
            let mut groups = [&dot.batch[..], &dot.free[side], &dot.summed];
            if is_matrix(&dot, sides[side], &strides[side], groups) {
                if !is_moving[side] && (!aligns || is_aligned[side]) {
                    continue;
                }
                // The copy's lines run as the operand's do.
                let is_contiguous = |&label: &usize| {
                    dot.extent(label).bound() > 1 && stride_of(sides[side], &strides[side], label) == 1
                };
                if groups[1].iter().any(is_contiguous) {
                    groups.swap(1, 2);
                }
            }
            orders[side] = groups.concat();
            let reordered = self.reorder(node.inputs[side], sides[side], &orders[side]);
            node.inputs[side] = self.copy(reordered);
            if let Some(line) = groups.iter().rfind(|group| aligns && volume(&dot.extents(group)) > 1) {
                let after = orders[side].iter().rev().take_while(|&&label| label != line[0]).count();
                self.nodes.pad_runs(node.inputs[side], after + 1, pack);
            }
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

    /// Whether a matmul is so much quicker from aligned rows that copying its operands pays.
    fn gains_by_aligning(&self, dot: &DotDims, dtype: DType) -> bool {
        let summed = dot.extents(&dot.summed);
        let work = [volume(&dot.extents(&dot.labels.out)), volume(&summed)]
            .into_iter()
            .fold(1, usize::saturating_mul);
        let needs_own_kernel = summed.iter().any(|extent| extent.known().is_none());
        let is_slow_in_library = dtype.is_half() && dot.rows(0).min(dot.rows(1)) >= LEAST_ROWS_FOR_LIBRARY;
        self.processor.fuses_gemms()
            && (dtype.is_half() || dtype == DType::F32)
            && if needs_own_kernel {
                work >= LEAST_ALIGNED_VOLUME / 64
            } else {
                is_slow_in_library && work >= LEAST_ALIGNED_VOLUME
            }
    }

    /// A view of `id`, whose dimensions are labelled `from`, with its dimensions in the order `to`.
    pub(super) fn reorder(&mut self, id: NodeId, from: &[usize], to: &[usize]) -> NodeId {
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
