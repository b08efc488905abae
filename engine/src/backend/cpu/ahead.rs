//! Asking for memory before it is used, so that it arrives while a thread computes.

use super::{element::CpuElement, grid::Grid, lines::LINE, memory::Elements};

/// The lines that a thread will soon use. It asks for a few at a time, as a core that waits for many stalls.
#[derive(Default)]
pub(super) struct Ahead {
    lines: Vec<usize>,
    /// The first address of each grid.
    starts: Vec<usize>,
    taken: usize,
}

impl Ahead {
    pub fn clear(&mut self) {
        self.lines.clear();
        self.starts.clear();
        self.taken = 0;
    }

    pub fn len(&self) -> usize {
        self.lines.len()
    }

    /// Adds the runs of `grid`, if they are contiguous and no other grid starts there. They need not lie in the buffer.
    pub fn add<E: CpuElement>(&mut self, elements: Elements<E>, grid: &Grid) {
        let start = elements.pointer(grid.start).addr();
        if grid.run.1 == 1 && !self.starts.contains(&start) {
            self.starts.push(start);
            for (address, points) in grid.runs() {
                let start = elements.pointer(address).addr();
                let end = self.lines.len() + (start % LINE + points.len() * size_of::<E>()).div_ceil(LINE);
                // Most runs have a few lines, and a loop over just those would take longer to start than to run.
                let mut next = start;
                while self.lines.len() < end {
                    self.lines.extend_from_slice(&[0, 1, 2, 3].map(|line| next.wrapping_add(line * LINE)));
                    next = next.wrapping_add(4 * LINE);
                }
                self.lines.truncate(end);
            }
        }
    }

    /// The addresses of the next `count` lines, or of all that are left.
    #[inline(always)]
    pub fn take(&mut self, count: usize) -> &[usize] {
        let first = self.taken;
        self.taken = self.lines.len().min(first + count);
        &self.lines[first..self.taken]
    }
}
