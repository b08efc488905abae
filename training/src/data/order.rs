//! The order in which rows are read.

use xxhash_rust::xxh3::xxh3_64;

/// Which row comes at each position of a run. Every pass over the data has each row once.
#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// That of the file.
    File,
    /// Another for each pass, which follows from this seed.
    Shuffled(u64),
}

impl Order {
    /// The row, among `count`, that follows `position` others.
    pub(super) fn row(self, position: u64, count: u64) -> u64 {
        let (pass, mut row) = (position / count, position % count);
        let Order::Shuffled(seed) = self else { return row };
        // A Feistel network permutes the numbers below a power of four, with no table. Applying it again and again
        // leads back below `count`.
        let bits = count.next_power_of_two().ilog2().div_ceil(2).max(2);
        let mask = (1 << bits) - 1;
        loop {
            let round = |(left, right): (u64, u64), round: u64| {
                (
                    right,
                    left ^ (xxh3_64([seed, pass, round, right].map(u64::to_le_bytes).as_flattened()) & mask),
                )
            };
            let (left, right) = (0..8).fold((row >> bits, row & mask), round);
            row = left << bits | right;
            if row < count {
                return row;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_pass_is_another_permutation() {
        for count in [1, 2, 3, 16, 17, 1000] {
            let pass = |seed, pass| {
                Vec::from_iter((0..count).map(|at| Order::Shuffled(seed).row(pass * count + at, count)))
            };
            let mut sorted = pass(7, 3);
            sorted.sort_unstable();
            assert_eq!(sorted, Vec::from_iter(0..count));
            assert!(
                count < 16 || (pass(7, 3) != sorted && pass(7, 3) != pass(7, 4) && pass(7, 3) != pass(8, 3))
            );
        }
    }
}
