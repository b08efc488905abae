//! Where a job stands in its stream of random numbers.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// All ranks have the same. It does not depend on the mesh, nor on the order in which steps were made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct RandomState {
    pub seed: u64,
    /// How many calls have drawn random numbers since the seed was set.
    pub calls: u64,
}

impl RandomState {
    /// What the next such call draws its numbers from.
    pub fn key(self) -> u64 {
        xxh3_64([self.seed, self.calls].map(u64::to_le_bytes).as_flattened())
    }

    pub fn advanced(self) -> Self {
        RandomState { calls: self.calls.wrapping_add(1), ..self }
    }

    /// This state, or `stored` if that is further along the same stream.
    pub fn caught_up(self, stored: Option<RandomState>) -> Self {
        stored.filter(|stored| stored.seed == self.seed && stored.calls > self.calls).unwrap_or(self)
    }
}
