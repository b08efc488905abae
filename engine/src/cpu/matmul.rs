//! General products. The result is cut into tiles by its shape alone, and one thread computes each, so
//! the number of threads does not change a bit.

use std::{ops::Range, rc::Rc, sync::OnceLock};

use super::{
    element::{Element, with_element},
    frame::Frame,
    gemm::{self, Panel},
    grid::Grid,
    memory::Bytes,
    product::{FEW_VECTORS, Matrix, Multiply, add_products},
};
use crate::{
    Error, Result,
    compile::{
        gemm::{Product, Run},
        program::{Grouped, Indices, Matmul, Strided},
    },
};

/// How much of the summed dimension is taken at once, so that widened copies stay in the cache.
const DEPTH: usize = 768;

pub(super) fn run(matmul: &Matmul, frame: &Frame) -> Result {
    with_element!(frame.span(matmul.out.buffer)?.dtype(), E => run_as::<E>(matmul, frame))
}

pub(super) fn run_groups(grouped: &Grouped, frame: &Frame) -> Result {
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
            None => run(&own, frame)?,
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
    run(&matmul, &Frame { buffers, sizes: frame.sizes.clone(), cores: frame.cores, fault: OnceLock::new() })
}

/// The product, and the summed dimensions that did not merge into its own.
fn arrange(matmul: &Matmul, mut extents: Vec<usize>) -> Result<(Product, Vec<Run>)> {
    let mut repeats = Vec::new();
    let mut summed = extents.len() - matmul.summed..extents.len();
    loop {
        if let Some(product) = Product::of(matmul, &extents) {
            return Ok((product, repeats));
        }
        let dim = summed.next().ok_or_else(|| Error::internal("a product has no arrangement"))?;
        let extent = std::mem::replace(&mut extents[dim], 1);
        repeats.push(Run { extent, lhs: matmul.lhs.strides[dim], rhs: matmul.rhs.strides[dim], out: 0 });
    }
}

fn grid(start: i64, runs: &[Run], stride: fn(&Run) -> usize) -> Grid {
    Grid::new(start, runs.iter().map(|run| (run.extent, stride(run) as i64)))
}

/// One input: a matrix for each member of the batch and each repeat.
struct Operand<'a, E> {
    first: Matrix<'a, E>,
    batch: Grid,
    repeats: Grid,
    /// The stride of its rows in the result.
    out_stride: i64,
    /// The rows in a whole tile.
    tile: usize,
}

impl<'a, E: Element> Operand<'a, E> {
    fn rows(&self) -> usize {
        self.first.rows.0
    }

    fn tiles(&self) -> usize {
        self.rows().div_ceil(self.tile)
    }

    fn rows_of(&self, tile: usize) -> Range<usize> {
        tile * self.tile..self.rows().min((tile + 1) * self.tile)
    }

    fn part(&self, member: usize, repeat: usize, rows: &Range<usize>, depth: &Range<usize>) -> Matrix<'a, E> {
        let start =
            self.first.start.wrapping_add(self.batch.at(member)).wrapping_add(self.repeats.at(repeat));
        Matrix { start, ..self.first }.part(rows, depth)
    }
}

/// Short enough to share out small products, and long enough to pay for packing in large ones.
fn tile_length(rows: usize, others: usize) -> usize {
    let least = if others > 2 * rows { 256 } else { 128 };
    let tiles = rows.div_ceil((rows / 4).clamp(least, 384));
    rows.div_ceil(tiles).next_multiple_of(16)
}

fn run_as<E: Multiply>(matmul: &Matmul, frame: &Frame) -> Result {
    let extents = frame.shape(&matmul.shape)?;
    if extents[..extents.len() - matmul.summed].contains(&0) {
        return Ok(());
    }
    let work = extents.iter().copied().fold(1, usize::saturating_mul);
    let (Product { batch, m, n, k }, repeats) = arrange(matmul, extents)?;
    let operand = |tensor: &Strided, own: Run, stride: fn(&Run) -> usize| {
        let (elements, start) = (frame.elements::<E>(tensor.buffer)?, frame.eval(&tensor.offset)?);
        let [rows, depth] = [own, k].map(|run| (run.extent, stride(&run) as i64));
        Ok::<_, Error>(Operand {
            first: Matrix { elements, start, rows, depth },
            batch: grid(0, &batch, stride),
            repeats: grid(0, &repeats, stride),
            out_stride: own.out as i64,
            tile: tile_length(own.extent, m.extent.max(n.extent)),
        })
    };
    let mut operands = [operand(&matmul.lhs, m, |run| run.lhs)?, operand(&matmul.rhs, n, |run| run.rhs)?];
    operands.sort_by_key(Operand::rows);
    let is_direct = operands[0].rows() <= FEW_VECTORS || !E::DTYPE.is_float();
    let longer = usize::from(is_direct || operands[0].out_stride != 1);
    // Packed tiles lie as the result does.
    operands.swap(longer, 1);
    let (short, long) = (&operands[1 - longer], &operands[longer]);
    let out = frame.elements::<E>(matmul.out.buffer)?;
    let members = grid(frame.eval(&matmul.out.offset)?, &batch, |run| run.out);

    // Neighbouring tasks share a part of the larger operand.
    let per_part = members.len() * short.tiles();
    frame.cores.share(per_part * long.tiles(), work, &|tasks| {
        let mut tile = Tile::<E>::default();
        for task in tasks {
            let member = task % per_part / short.tiles();
            let mut rows = [short.rows_of(task % short.tiles()), long.rows_of(task / per_part)];
            rows.swap(longer, 1);
            tile.compute(&operands, member, &rows, is_direct)?;
            let sides = [0, 1].map(|side| (rows[side].len(), operands[side].out_stride));
            let corner = [0, 1].map(|side| operands[side].out_stride.wrapping_mul(rows[side].start as i64));
            let start = corner.into_iter().fold(members.at(member), i64::wrapping_add);
            out.store(&Grid::new(start, sides), &tile.sums)?;
        }
        Ok(())
    })
}

/// One thread's sums, and its room for widened operands.
struct Tile<E: Element> {
    /// A row for each row of the first operand.
    sums: Vec<E::Lane>,
    copies: [Vec<E::Lane>; 2],
}

impl<E: Element> Default for Tile<E> {
    fn default() -> Self {
        Tile { sums: Vec::new(), copies: Default::default() }
    }
}

impl<E: Multiply> Tile<E> {
    fn compute(
        &mut self,
        operands: &[Operand<E>; 2],
        member: usize,
        rows: &[Range<usize>; 2],
        direct: bool,
    ) -> Result {
        self.sums.clear();
        self.sums.resize(rows[0].len() * rows[1].len(), Default::default());

        let depth = operands[0].first.depth.0;
        let step = if direct { depth.max(1) } else { DEPTH };
        for repeat in 0..operands[0].repeats.len() {
            for first in (0..depth).step_by(step) {
                let depths = first..depth.min(first + step);
                let [a, b] = [0, 1].map(|side| operands[side].part(member, repeat, &rows[side], &depths));
                let [first, second] = &mut self.copies;
                match direct {
                    true => add_products(&mut self.sums, a.widen(first)?, b)?,
                    false => gemm::add_product(&mut self.sums, Panel::of(a, first)?, Panel::of(b, second)?)?,
                }
            }
        }
        Ok(())
    }
}
