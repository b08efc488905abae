//! The parts that the dimensions of a contraction play.

use shardstep_sharding::Expr;

use crate::ir::{
    graph::op::Contraction,
    kernel::MOST_VECTORS,
    local::{LocalNode, volume},
};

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

    /// Whether the other operand is just a few vectors.
    pub fn is_matrix_vector(&self) -> bool {
        self.rows(1 - self.larger_side()) <= MOST_VECTORS
    }

    fn rows(&self, side: usize) -> usize {
        volume(self.free[side].iter().map(|&label| self.extent(label)))
    }
}

/// The stride along `label` of a tensor with these labels and strides; 0 if it lacks the label.
pub(super) fn stride_of(labels: &[usize], strides: &[usize], label: usize) -> usize {
    labels.iter().position(|&other| other == label).map_or(0, |d| strides[d])
}
