//! A [`Matmul`] as calls of a BLAS's strided, batched GEMM. Each error is the reason why there are no such calls.

use super::{
    Buffer, Matmul,
    gemm::{BatchedGemm, Run},
};

/// A call has one batch dimension, and the others repeat it. Beyond this many calls a generated kernel is better.
const MOST_CALLS: usize = 256;

/// Fails unless `matmul` can run at frozen extents and addresses, as a captured call does.
/// Padding along a summed dimension would reach the result, so those must be fixed.
pub(crate) fn check_frozen(matmul: &Matmul, buffers: &[Buffer]) -> Result<(), &'static str> {
    if [&matmul.lhs, &matmul.out].iter().any(|operand| !buffers[operand.buffer].dtype.is_float()) {
        return Err("the operands are no floats");
    }
    if matmul.shape.iter().rev().take(matmul.summed).any(|extent| extent.known().is_none()) {
        return Err("a summed dimension varies");
    }
    if [&matmul.lhs, &matmul.rhs, &matmul.out].iter().any(|operand| operand.offset.known().is_none()) {
        return Err("an operand starts at an offset that varies");
    }
    Ok(())
}

/// The dimensions of one call, and those along which it is repeated.
pub(crate) struct BlasCalls {
    pub repeats: Vec<Run>,
    pub batch: Run,
    pub m: Run,
    pub n: Run,
    pub k: Run,
}

impl BlasCalls {
    /// `matmul` with `extents` for its shape.
    pub fn of(matmul: &Matmul, buffers: &[Buffer], extents: &[usize]) -> Result<Self, &'static str> {
        check_frozen(matmul, buffers)?;
        if extents.contains(&0) {
            return Err("a dimension is empty");
        }
        for operand in [&matmul.lhs, &matmul.rhs, &matmul.out] {
            let steps =
                extents.iter().zip(&operand.strides).map(|(n, stride)| (n - 1).saturating_mul(*stride));
            if steps.fold(operand.offset.bound(), usize::saturating_add) >= buffers[operand.buffer].len {
                return Err("a view's padding lies past the end of its buffer");
            }
        }
        let BatchedGemm { batch: mut repeats, m, n, k } =
            BatchedGemm::of(matmul, extents).ok_or("the summed dimensions are not contiguous")?;
        repeats.sort_by_key(|run| run.extent);
        let batch = repeats.pop().unwrap_or(Run::UNIT);
        if repeats.iter().map(|run| run.extent).fold(1, usize::saturating_mul) > MOST_CALLS {
            return Err("the batch dimensions do not merge");
        }
        let matrices = [[(m, m.lhs), (k, k.lhs)], [(k, k.rhs), (n, n.rhs)], [(m, m.out), (n, n.out)]];
        if !matrices.iter().all(|sides| sides.iter().any(|&(run, stride)| run.extent == 1 || stride == 1)) {
            return Err("a matrix has neither contiguous rows nor contiguous columns");
        }
        // A bias runs along the contiguous side, and is the same in every call.
        if let Some(bias) = &matmul.bias {
            let row = extents.iter().zip(&bias.strides).filter(|(_, stride)| **stride > 0);
            if row.map(|(extent, _)| extent).product::<usize>()
                != if n.out == 1 { n.extent } else { m.extent }
            {
                return Err("the bias is not one row of the result");
            }
        }
        Ok(BlasCalls { repeats, batch, m, n, k })
    }
}
