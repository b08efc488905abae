//! Products in groups whose lengths come from the data, one group after another.

use std::{ops::Range, rc::Rc, sync::OnceLock};

use super::{element::with_element, frame::Frame, grid::Grid, matmul, memory::Bytes};
use crate::{
    error::Result,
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
            Some(lookup) => run_on_copy(own, &matmul.lhs, lookup, start..end, frame)?,
            None => matmul::run(&own, frame)?,
        }
    }
    Ok(())
}

/// Runs `matmul` on a copy of the rows of `table` that these `positions` of the lookup name.
fn run_on_copy(
    mut matmul: Matmul,
    table: &Strided,
    lookup: &Indices,
    positions: Range<i64>,
    frame: &Frame,
) -> Result {
    let ([rows, depth], dtype) = (
        [frame.extent(&matmul.shape[0])?, frame.extent(&matmul.shape[2])?],
        frame.span(table.buffer)?.dtype(),
    );
    let (indices, locate) =
        (frame.elements::<i64>(lookup.index.buffer)?, frame.locate(&lookup.window, lookup.fault)?);
    let (first_index, first_row) = (frame.eval(&lookup.index.offset)?, frame.eval(&table.offset)?);
    let bytes = Bytes::new(rows * depth * dtype.bytes(), &Rc::default())?;
    let copy = bytes.span(0, rows * depth, dtype)?;
    with_element!(dtype, E => {
        let mut values = vec![Default::default(); depth];
        for (row, position) in positions.enumerate() {
            let along = |start| Grid::new(start, [(depth, 1)]);
            match locate(indices.get(first_index + position * lookup.index.strides[0] as i64)?) {
                Some(found) => frame.elements::<E>(table.buffer)?.load(&along(first_row + found * table.strides[0] as i64), &mut values)?,
                None => values.fill(Default::default()),
            }
            copy.elements::<E>()?.store(&along((row * depth) as i64), &values)?;
        }
    });
    matmul.lhs = Strided { buffer: frame.buffers.len(), offset: 0.into(), strides: vec![depth, 0, 1] };
    let buffers = [&frame.buffers[..], &[copy]].concat();
    matmul::run(
        &matmul,
        &Frame { buffers, sizes: frame.sizes.clone(), cores: frame.cores, fault: OnceLock::new() },
    )
}
