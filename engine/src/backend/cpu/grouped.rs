//! Matmuls in groups whose lengths come from the data, one group after another.

use super::{frame::Frame, matmul};
use crate::{
    error::Result,
    ir::program::{Grouped, Strided},
};

pub(super) fn run(grouped: &Grouped, frame: &Frame) -> Result {
    let Grouped { matmul, dim, groups, steps, starts, ends, .. } = grouped;
    let count = frame.extent(groups)?;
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
