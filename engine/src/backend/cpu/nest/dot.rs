//! The GEMVs of a tile, gathered into as few passes over the matrix as their addresses allow.

use super::step::TileGemv;
use crate::{
    backend::cpu::{
        frame::Frame,
        gemv::{Column, Matrix, Multiply},
        grid::{Grid, GridAxis},
    },
    error::Result,
};

/// Neighbouring lanes that share a vector, and whose rows of the matrix are evenly spaced.
struct Group<'a, L> {
    /// The first address in the matrix, and the rows from there.
    rows: (i64, GridAxis),
    vector: i64,
    sums: &'a mut [L],
}

/// Fills `out`, given where each lane starts in the matrix and in the vector.
pub(super) fn run<E: Multiply>(
    dot: &TileGemv,
    frame: &Frame,
    starts: [&[i64]; 2],
    out: &mut [E::Lane],
) -> Result {
    let (elements, vector) = (frame.elements::<E>(dot.matrix)?, frame.elements::<E>(dot.vector)?);
    let extents = dot.axes.iter().map(|(extent, ..)| frame.extent(extent)).collect::<Result<Vec<_>>>()?;
    let in_matrix = Grid::new(0, extents.iter().zip(&dot.axes).map(|(&extent, axis)| (extent, axis.1)));
    let mut in_vector = Grid::new(0, extents.iter().zip(&dot.axes).map(|(&extent, axis)| (extent, axis.2)));
    let depth = in_matrix.len();
    out.fill(Default::default());
    if depth == 0 {
        return Ok(());
    }

    let mut groups = groups(starts, out);
    groups.sort_by_key(|group| group.rows);
    let mut vectors = Vec::new();
    for batch in groups.chunk_by_mut(|a, b| a.rows == b.rows).flat_map(|batch| batch.chunks_mut(16)) {
        vectors.resize(batch.len() * depth, E::Lane::default());
        for (group, lanes) in batch.iter().zip(vectors.chunks_mut(depth)) {
            in_vector.start = group.vector;
            vector.load(&in_vector, lanes)?;
        }
        let (start, rows) = batch[0].rows;
        for (offset, points) in in_matrix.runs() {
            let columns = batch.iter_mut().zip(vectors.chunks(depth));
            let columns =
                columns.map(|(group, lanes)| Column { vector: &lanes[points.clone()], sums: group.sums });
            let matrix = Matrix { elements, start: start.wrapping_add(offset), rows, depth: in_matrix.run };
            E::multiply(matrix, &mut columns.collect::<Vec<_>>())?;
        }
    }
    Ok(())
}

fn groups<'a, L>([mut matrix, mut vector]: [&[i64]; 2], mut out: &'a mut [L]) -> Vec<Group<'a, L>> {
    let mut groups = Vec::new();
    while !out.is_empty() {
        let stride = matrix.get(1).map_or(0, |next| next.wrapping_sub(matrix[0]));
        let continues = |&lane: &usize| {
            vector[lane] == vector[0] && matrix[lane].wrapping_sub(matrix[lane - 1]) == stride
        };
        let len = 1 + (1..out.len()).take_while(continues).count();
        let (sums, rest) = out.split_at_mut(len);
        groups.push(Group {
            rows: (matrix[0], (len, if len > 1 { stride } else { 0 })),
            vector: vector[0],
            sums,
        });
        (matrix, vector, out) = (&matrix[len..], &vector[len..], rest);
    }
    groups
}
