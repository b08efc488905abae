//! The memory that one thread's chains work in.

use crate::backend::cpu::{grid::Grid, lines::Lines};

#[derive(Default)]
pub(super) struct ChainRoom {
    pub chunks: Lines,
    /// Those of the tile's loads and stores, in their order.
    pub grids: Vec<Grid>,
    /// How many of them earlier chains have used.
    pub used: usize,
}
