//! Regular patterns of addresses.

use std::ops::Range;

/// A count, and the distance between neighbours.
pub(super) type GridAxis = (usize, i64);

/// The addresses of a box of points, in row-major order.
#[derive(Clone, Debug)]
pub(super) struct Grid {
    pub start: i64,
    /// All dimensions but the last.
    outer: Vec<GridAxis>,
    /// The last dimension, joined with all those that continue it.
    pub run: GridAxis,
}

impl Grid {
    pub fn new(start: i64, dims: impl IntoIterator<Item = GridAxis>) -> Self {
        let mut grid = Grid { start, outer: Vec::new(), run: (1, 1) };
        for (count, stride) in dims.into_iter().filter(|&(count, _)| count != 1) {
            if grid.run.0 == 1 || stride.checked_mul(count as i64) == Some(grid.run.1) {
                grid.run = (grid.run.0.saturating_mul(count), stride);
            } else {
                grid.outer.push(std::mem::replace(&mut grid.run, (count, stride)));
            }
        }
        grid
    }

    pub fn len(&self) -> usize {
        self.outer.iter().fold(self.run.0, |len, &(count, _)| len.saturating_mul(count))
    }

    /// Whether all points have one address.
    pub fn is_uniform(&self) -> bool {
        self.outer.is_empty() && (self.run.0 == 1 || self.run.1 == 0)
    }

    /// The least and the greatest address of a grid that has points.
    pub fn bounds(&self) -> (i64, i64) {
        self.outer.iter().chain([&self.run]).fold(
            (self.start, self.start),
            |(least, most), &(count, stride)| {
                let reach = stride.saturating_mul(i64::try_from(count.saturating_sub(1)).unwrap_or(i64::MAX));
                (least.saturating_add(reach.min(0)), most.saturating_add(reach.max(0)))
            },
        )
    }

    /// The address of point `index`.
    pub fn at(&self, index: usize) -> i64 {
        let in_run = self.run.1.wrapping_mul((index % self.run.0) as i64);
        offset(&self.outer, index / self.run.0).wrapping_add(in_run).wrapping_add(self.start)
    }

    /// The first address of each run, and which points it holds.
    #[inline(always)]
    pub fn runs(&self) -> Runs<'_> {
        let (&row, planes) = self.outer.split_last().unwrap_or((&(1, 0), &[]));
        Runs { grid: self, planes, row, plane: 0, rows_left: 0, address: 0, points: 0..self.len() }
    }
}

fn offset(dims: &[GridAxis], mut index: usize) -> i64 {
    dims.iter().rev().fold(0, |offset, &(count, stride)| {
        let position = index % count;
        index /= count;
        stride.wrapping_mul(position as i64).wrapping_add(offset)
    })
}

/// See [`Grid::runs`]. It divides only once per plane, as runs can be very short.
pub(super) struct Runs<'a> {
    grid: &'a Grid,
    planes: &'a [GridAxis],
    row: GridAxis,
    plane: usize,
    rows_left: usize,
    address: i64,
    points: Range<usize>,
}

impl Iterator for Runs<'_> {
    type Item = (i64, Range<usize>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.points.is_empty() {
            return None;
        }
        if self.rows_left == 0 {
            self.address = self.grid.start.wrapping_add(offset(self.planes, self.plane));
            (self.plane, self.rows_left) = (self.plane + 1, self.row.0);
        }
        let run = (self.address, self.points.start..self.points.start + self.grid.run.0);
        self.address = self.address.wrapping_add(self.row.1);
        (self.points.start, self.rows_left) = (run.1.end, self.rows_left - 1);
        Some(run)
    }
}
