//! The parts that the dimensions of a contraction play.

use shardstep_sharding::Expr;

use super::{storage::Nodes, views::StridedView};
use crate::{
    dtype::DType,
    ir::{
        dag::NodeId,
        graph::op::Contraction,
        kernel::{Access, Axis, MOST_VECTORS},
        local::{LocalNode, LocalOp, volume},
        program::tiled::{LARGE_VOLUME, MOST_SKINNY_ROWS, SMALL_VOLUME, TiledMatmul},
    },
    passes::target::Processor,
};

/// A smaller matrix takes no longer than a launch, on any kernel.
const LEAST_SKINNY_MATRIX: usize = 1 << 14;
/// A batch of shallower matmuls is bound by memory, so it gains most by its epilogue, and by reading operands where they lie.
const MOST_BATCHED_DEPTH: usize = 256;
/// Each of a batch takes a tile of its own, of which a smaller matmul would use too little.
const LEAST_BATCHED_VOLUME: usize = 1 << 17;

/// Whether nests compute the matmul `node`, as no library would be quicker. It is then bound by memory, as a GEMV, a skinny GEMM
/// or a batch of shallow ones is, or a library would have to run it at more than its live sizes, or on windows that are stored.
pub(super) fn is_fused(nodes: &Nodes, node: &LocalNode, processor: Processor) -> bool {
    let (LocalOp::Contract(labels), &[lhs, rhs]) = (&node.op, &node.inputs[..]) else { return false };
    let dot = DotDims::new(labels, &nodes[lhs], &nodes[rhs]);
    let (vectors, rows) = (dot.vectors(), dot.rows(dot.larger_side()));
    if vectors <= MOST_VECTORS {
        return true;
    }
    let summed = dot.extents(&dot.summed);
    let (sizes, matrix) = (|| node.shape.iter().chain(&summed), rows.saturating_mul(volume(&summed)));
    let is_skinny = vectors <= MOST_SKINNY_ROWS && matrix >= LEAST_SKINNY_MATRIX;
    let varies = volume(sizes()) > SMALL_VOLUME
        && sizes().any(|size| {
            nodes.is_from_data(size) || (size.known().is_none() && volume(sizes()) <= LARGE_VOLUME)
        });
    let dtype = nodes[lhs].dtype;
    let is_shallow = vectors <= MOST_SKINNY_ROWS
        && volume(&summed) <= MOST_BATCHED_DEPTH
        && vectors.saturating_mul(matrix) >= LEAST_BATCHED_VOLUME
        && volume(sizes()) > SMALL_VOLUME;
    processor.fuses_gemms()
        && if nodes.windows_of(node).is_some() {
            dtype.widened() == DType::F32
        } else {
            dtype.is_half() && if dot.batch.is_empty() { is_skinny || varies } else { is_shallow }
        }
        && dot.can_tile(nodes, [lhs, rhs])
}

/// A contraction's labels, by which of its three tensors have them.
pub(super) struct DotDims<'a> {
    pub labels: &'a Contraction,
    shapes: [&'a [Expr]; 2],
    pub batch: Vec<usize>,
    /// The labels that only the left, and only the right, operand shares with the result.
    pub free: [Vec<usize>; 2],
    pub summed: Vec<usize>,
}

impl<'a> DotDims<'a> {
    pub fn new(labels: &'a Contraction, lhs: &'a LocalNode, rhs: &'a LocalNode) -> Self {
        let pick =
            |from: &[usize], test: &dyn Fn(&usize) -> bool| from.iter().copied().filter(test).collect();
        DotDims {
            labels,
            shapes: [&lhs.shape, &rhs.shape],
            batch: pick(&labels.out, &|l| labels.lhs.contains(l) && labels.rhs.contains(l)),
            free: [&labels.rhs, &labels.lhs].map(|other| pick(&labels.out, &|l| !other.contains(l))),
            summed: pick(&labels.lhs, &|l| !labels.out.contains(l)),
        }
    }

    /// The labels of the left (0) or right (1) operand.
    pub fn side(&self, side: usize) -> &'a [usize] {
        [&self.labels.lhs, &self.labels.rhs][side]
    }

    pub fn extent(&self, label: usize) -> &'a Expr {
        let dims = (0..2).flat_map(|side| self.side(side).iter().zip(self.shapes[side]));
        let mut found = dims.filter(|(other, _)| **other == label);
        found.next().expect("every label of a contraction is on an operand").1
    }

    pub fn extents(&self, labels: &[usize]) -> Vec<Expr> {
        labels.iter().map(|&label| self.extent(label).clone()).collect()
    }

    /// The operand with more rows of its own.
    pub fn larger_side(&self) -> usize {
        usize::from(self.rows(1) >= self.rows(0))
    }

    /// The rows of the other operand.
    pub fn vectors(&self) -> usize {
        self.rows(1 - self.larger_side())
    }

    /// Whether the tensor cores can read these operands where they lie.
    pub fn can_tile(&self, nodes: &Nodes, operands: [NodeId; 2]) -> bool {
        let all = [&self.labels.out[..], &self.summed].concat();
        let axes = Axis::over(&self.extents(&all));
        let access = |side: usize| {
            let view = StridedView::find(nodes, operands[side])?;
            let steps = all.iter().zip(&axes).map(|(&label, axis)| {
                Expr::from(axis.var) * stride_of(self.side(side), &view.strides, label)
            });
            Some(Access { buffer: side, at: steps.sum::<Expr>() + view.offset })
        };
        let (outer, summed) = axes.split_at(self.labels.out.len());
        access(0).zip(access(1)).is_some_and(|(left, right)| {
            TiledMatmul::of_operands(outer, summed, &left, &[right], nodes[operands[0]].dtype).is_ok()
        })
    }

    /// Those that only this operand has.
    pub fn rows(&self, side: usize) -> usize {
        volume(self.free[side].iter().map(|&label| self.extent(label)))
    }
}

/// The stride along `label` of a tensor with these labels and strides; 0 if it lacks the label.
pub(super) fn stride_of(labels: &[usize], strides: &[usize], label: usize) -> usize {
    labels.iter().position(|&other| other == label).map_or(0, |d| strides[d])
}
