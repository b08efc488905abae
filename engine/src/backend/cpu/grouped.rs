//! Matmuls in groups whose lengths come from the data, one group after another.

use super::{frame::Frame, matmul};
use crate::{
    error::Result,
    ir::program::{Groups, Matmul, Strided},
};

/// `matmul` has no groups of its own.
pub(super) fn run(matmul: &Matmul, groups: &Groups, frame: &Frame) -> Result {
    let Groups { dim, count, steps, starts, ends, .. } = groups;
    let count = frame.extent(count)?;
    for group in 0..count {
        let read =
            |list: &Strided| frame.elements::<i64>(list.buffer)?.get(frame.grid(list, &[count])?.at(group));
        let (start, mut own) = (read(starts)?, matmul.clone());
        let end = read(ends)?;
        own.shape[*dim] = (end - start).into();
        for (tensor, step) in [&mut own.lhs, &mut own.rhs, &mut own.out].into_iter().zip(steps) {
            tensor.offset = &tensor.offset + start * tensor.strides[*dim] as i64 + group * step;
        }
        matmul::run(&own, frame)?;
    }
    Ok(())
}
