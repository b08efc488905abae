//! Matrix products, and the product of any two tensors whose dimensions have labels.

use shardstep_sharding::Expr;

use super::{elementwise::numeric, operand::common_type};
use crate::{
    error::{Error, Result},
    ir::graph::op::{Contraction, Op},
    trace::{
        build::{is_one, node, op, show_size},
        handle::Tensor,
    },
};

impl Tensor {
    /// The matrix product, as in NumPy: dimensions before the last two broadcast, and a 1-d operand is a
    /// row on the left or a column on the right, whose dimension the result lacks.
    #[track_caller]
    pub fn matmul(self, other: Tensor) -> Tensor {
        op("matmul", &[self, other], || {
            let (left, right) = (self.extents()?.len(), other.extents()?.len());
            ensure!(left > 0 && right > 0, "both operands need at least one dimension");
            let batch = left.max(right).saturating_sub(2);
            let (row, inner, column) = (batch, batch + 1, batch + 2);
            let labels = |count: usize, matrix: [usize; 2]| match count {
                1 => vec![inner],
                _ => (batch + 2 - count..batch).chain(matrix).collect(),
            };
            let out = (0..batch).chain((left > 1).then_some(row)).chain((right > 1).then_some(column));
            let lhs = Labelled { tensor: self, labels: labels(left, [row, inner]) };
            contract(lhs, Labelled { tensor: other, labels: labels(right, [inner, column]) }, out.collect())
        })
    }
}

/// An operand of a product, with a label for each dimension.
struct Labelled {
    tensor: Tensor,
    labels: Vec<usize>,
}

impl Labelled {
    fn find(&self, label: usize) -> Option<usize> {
        self.labels.iter().position(|&other| other == label)
    }

    fn extent(&self, label: usize) -> Result<Option<Expr>> {
        let shape = self.tensor.extents()?;
        Ok(self.find(label).map(|dim| shape[dim].clone()))
    }

    /// Removes the dimensions that the primitive cannot have: those that broadcast against `other`, and
    /// those that are summed in this operand alone.
    fn simplify(&mut self, other: &Labelled, out: &[usize]) -> Result {
        for (dim, extent) in self.tensor.extents()?.iter().enumerate().rev() {
            let kept = out.contains(&self.labels[dim]);
            self.tensor = match other.extent(self.labels[dim])? {
                None if !kept => self.tensor.sum(dim as isize),
                Some(theirs) if theirs != *extent && kept && is_one(extent) => {
                    self.tensor.squeeze(dim as isize)
                }
                Some(theirs) if theirs != *extent && !(kept && is_one(&theirs)) => {
                    let (ours, theirs) = (show_size(extent), show_size(&theirs));
                    return Err(Error::new(format!("the sizes {ours} and {theirs} must be equal")));
                }
                _ => continue,
            };
            self.labels.remove(dim);
        }
        Ok(())
    }
}

/// The product of two tensors with these labels, which has the labels `out`.
pub(crate) fn contraction(
    lhs: (Tensor, Vec<usize>),
    rhs: (Tensor, Vec<usize>),
    out: Vec<usize>,
) -> Result<Tensor> {
    let [lhs, rhs] = [lhs, rhs].map(|(tensor, labels)| Labelled { tensor, labels });
    contract(lhs, rhs, out)
}

fn contract(mut lhs: Labelled, mut rhs: Labelled, out: Vec<usize>) -> Result<Tensor> {
    let dtype = numeric(common_type(&[lhs.tensor, rhs.tensor])?)?;
    (lhs.tensor, rhs.tensor) = (lhs.tensor.cast(dtype), rhs.tensor.cast(dtype));
    lhs.simplify(&rhs, &out)?;
    rhs.simplify(&lhs, &out)?;
    let mut shape = Vec::new();
    for &label in &out {
        shape.extend(lhs.extent(label)?.or(rhs.extent(label)?));
    }
    // Labels are numbered as they appear, so that two spellings of a product are one node.
    let mut seen = lhs.labels.clone();
    seen.extend(rhs.labels.iter().filter(|&&label| lhs.find(label).is_none()));
    let number = |labels: &[usize]| labels.iter().filter_map(|l| seen.iter().position(|s| s == l)).collect();
    let labels = Contraction { lhs: number(&lhs.labels), rhs: number(&rhs.labels), out: number(&out) };
    node(Op::Contract(labels), &[lhs.tensor, rhs.tensor], shape, dtype)
}
