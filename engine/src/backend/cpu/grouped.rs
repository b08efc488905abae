//! Matmuls in groups whose lengths come from the data, one group after another.

use std::ops::Range;

use super::{element::CpuElement, frame::Frame, matmul};
use crate::{
    dtype::with_dtype,
    error::{Error, Result},
    ir::program::{Grouped, Indices, Matmul, Strided},
};

pub(super) fn run(grouped: &Grouped, frame: &Frame) -> Result {
    let Grouped { matmul, dim, groups, steps, starts, ends, lookup } = grouped;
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
        match lookup {
            Some(lookup) => with_dtype!(frame.dtype(matmul.lhs.buffer)?, plain E => {
                run_on_copy::<E>(own, &matmul.lhs, lookup, start..end, frame)?
            }),
            None => matmul::run(&own, frame)?,
        }
    }
    Ok(())
}

/// Runs `matmul` on a copy of the rows of `table` that these `positions` of the lookup name.
fn run_on_copy<E: CpuElement>(
    mut matmul: Matmul,
    table: &Strided,
    lookup: &Indices,
    positions: Range<i64>,
    frame: &Frame,
) -> Result {
    let (rows, depth) = (frame.extent(&matmul.shape[0])?, frame.extent(&matmul.shape[2])?);
    let (indices, locate) =
        (frame.elements::<i64>(lookup.index.buffer)?, frame.locate(&lookup.window, lookup.fault)?);
    let (first_index, first_row) = (frame.eval(&lookup.index.offset)?, frame.eval(&table.offset)?);
    let (elements, mut copy) = (frame.elements::<E>(table.buffer)?, Vec::new());
    copy.try_reserve_exact(rows * depth)
        .map_err(|_| Error::new(format!("out of memory: cannot copy {rows} rows on the CPU")))?;
    for position in positions {
        match locate(indices.get(first_index + position * lookup.index.strides[0] as i64)?) {
            Some(found) if depth > 0 => {
                let first = first_row + found * table.strides[0] as i64;
                copy.extend_from_slice(elements.slice((first, first + depth as i64 - 1))?);
            }
            _ => copy.resize(copy.len() + depth, E::zeroed()),
        }
    }
    let (buffers, buffer) = frame.buffers.with(&copy);
    matmul.lhs = Strided { buffer, offset: 0.into(), strides: vec![depth, 0, 1] };
    matmul::run(&matmul, &Frame { buffers, ..*frame })
}
