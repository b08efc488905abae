//! Matmuls (GEMM). The result is cut into tiles, and one thread computes each. The order of a sum does not
//! depend on its tile, so the number of threads does not change a bit.

mod tile;

use std::cell::Cell;

use half::f16;

use self::tile::{MatmulRoom, MatmulSide, MatmulTile, part_of};
use super::{
    element::CpuElement,
    frame::Frame,
    gemv::{FEW_VECTORS, Matrix, Multiply},
    grid::Grid,
    packed::STRIP,
    simd::vector::WIDTH,
};
use crate::{
    dtype::{DType, with_dtype},
    error::{Error, Result},
    ir::program::{
        Matmul, Strided,
        gemm::{BatchedGemm, Run},
    },
};

/// The most rows that a tile takes of each operand. What is packed of the first stays in the second cache.
const TILE: [usize; 2] = [384, 768];

thread_local! {
    /// Kept between matmuls, as fresh memory would cost a page fault for each page.
    static ROOM: Cell<MatmulRoom> = Cell::default();
}

pub(super) fn run(matmul: &Matmul, frame: &Frame) -> Result {
    match (frame.dtype(matmul.lhs.buffer)?, frame.dtype(matmul.out.buffer)?) {
        (DType::F16, DType::F32) => run_as::<f16, f32>(matmul, frame),
        (dtype, _) => with_dtype!(dtype, plain E => run_as::<E, E>(matmul, frame)),
    }
}

/// The product, and the summed dimensions that did not merge into its own.
fn arrange(matmul: &Matmul, mut extents: Vec<usize>) -> Result<(BatchedGemm, Vec<Run>)> {
    let mut repeats = Vec::new();
    let mut summed = extents.len() - matmul.summed..extents.len();
    loop {
        if let Some(product) = BatchedGemm::of(matmul, &extents) {
            return Ok((product, repeats));
        }
        let dim = summed.next().ok_or_else(|| Error::internal("a matmul has no arrangement"))?;
        let extent = std::mem::replace(&mut extents[dim], 1);
        repeats.push(Run { extent, lhs: matmul.lhs.strides[dim], rhs: matmul.rhs.strides[dim], out: 0 });
    }
}

fn grid(start: i64, runs: &[Run], stride: fn(&Run) -> usize) -> Grid {
    Grid::new(start, runs.iter().map(|run| (run.extent, stride(run) as i64)))
}

/// The rows that a tile takes of each operand. Large tiles pack less, so they are cut only to even out the threads.
fn tile_lengths(rows: [usize; 2], members: usize, threads: usize) -> [usize; 2] {
    let mut tiles = [0, 1].map(|side| rows[side].div_ceil(TILE[side]));
    loop {
        let lengths =
            [0, 1].map(|side| rows[side].div_ceil(tiles[side]).next_multiple_of([WIDTH, STRIP][side]));
        let tasks = members * rows[0].div_ceil(lengths[0]) * rows[1].div_ceil(lengths[1]);
        let longer = usize::from(lengths[1] >= lengths[0]);
        if tasks.is_multiple_of(threads) || tasks >= 4 * threads || lengths[longer] <= STRIP {
            return lengths;
        }
        tiles[longer] += 1;
    }
}

fn run_as<E: Multiply, Out: CpuElement<Lane = E::Lane>>(matmul: &Matmul, frame: &Frame) -> Result {
    let extents = frame.shape(&matmul.shape)?;
    if extents[..extents.len() - matmul.summed].contains(&0) {
        return Ok(());
    }
    let work = extents.iter().copied().fold(1, usize::saturating_mul);
    let (BatchedGemm { batch, m, n, k }, repeats) = arrange(matmul, extents)?;
    let operand = |tensor: &Strided, own: Run, stride: fn(&Run) -> usize| {
        let (elements, start) = (frame.elements::<E>(tensor.buffer)?, frame.eval(&tensor.offset)?);
        let [rows, depth] = [own, k].map(|run| (run.extent, stride(&run) as i64));
        Ok::<_, Error>(MatmulSide {
            first: Matrix { elements, start, rows, depth },
            batch: grid(0, &batch, stride),
            repeats: grid(0, &repeats, stride),
            out_stride: own.out as i64,
        })
    };
    let mut operands = [operand(&matmul.lhs, m, |run| run.lhs)?, operand(&matmul.rhs, n, |run| run.rhs)?];
    operands.sort_by_key(MatmulSide::rows);
    let is_direct = operands[0].rows() <= FEW_VECTORS || work == 0;
    // Packed tiles lie as the result does.
    if !is_direct && operands[0].out_stride == 1 {
        operands.reverse();
    }
    let out = frame.elements::<Out>(matmul.out.buffer)?;
    let members = grid(frame.eval(&matmul.out.offset)?, &batch, |run| run.out);
    let rows = operands.each_ref().map(MatmulSide::rows);
    let lengths = tile_lengths(rows, members.len(), frame.cores.threads(work));
    let tiles = [0, 1].map(|side| rows[side].div_ceil(lengths[side]));

    // Neighbouring tasks share a part of the second operand.
    let per_part = members.len() * tiles[0];
    frame.cores.share(per_part * tiles[1], work, &|mut tasks| {
        let mut room = ROOM.take();
        let result = tasks.try_for_each(|task| {
            let (member, index) = (task % per_part / tiles[0], [task % tiles[0], task / per_part]);
            let rows = [0, 1].map(|side| part_of(&(0..rows[side]), lengths[side], index[side]));
            let tile = MatmulTile { operands: &operands, member, rows, out, origin: members.at(member) };
            // SAFETY: each task has a tile of its own, and tiles share no address since the result is a whole
            // buffer. A verified program's matmul reads no buffer that overlaps it.
            unsafe { if is_direct { tile.multiply_directly() } else { tile.multiply_packed(&mut room) } }
        });
        ROOM.set(room);
        result
    })
}
