//! The shape of a GEMM's tiles, chosen by an estimate of the time that each would take.

use crate::{
    backend::cuda::codegen::{
        source::CudaSource,
        tensor_cores::{self, FRAGMENT, TILE_ALIGNMENT, WARPGROUP, panel, tile_bytes},
    },
    dtype::DType,
};

/// The rows of a warpgroup, and of a block.
pub(super) const HALF_TILE: usize = WARPGROUP * FRAGMENT;
pub(super) const FULL_TILE: usize = 2 * HALF_TILE;
/// The bytes that a multiprocessor gets from the L2 cache in a cycle, and its share of those from memory.
const CACHE_RATE: usize = 44;
const MEMORY_RATE: usize = 13;
/// The cycles for which the last of several splits waits for memory.
const MERGE_LATENCY: usize = 1000;
const MOST_SPLITS: usize = 32;
/// Each has a counter of arrivals.
const MOST_SPLIT_WARPS: usize = 1024;
/// The workspace for the sums of all splits.
const MOST_SHARE_BYTES: usize = 40 << 20;
/// A smaller step would spend its time at the barriers.
const LEAST_STAGE_BYTES: usize = 32 << 10;
/// With more threads, none has the registers for the widest tile.
const MOST_THREADS_FOR_WIDE: usize = 384;
const MOST_STAGES: usize = 12;

/// The bounds of a GEMM.
pub(super) struct Extents {
    pub dtype: DType,
    pub dots: usize,
    /// The rows of a tile, and how many such rows of tiles there are.
    pub height: usize,
    pub down: usize,
    pub columns: usize,
    pub depth: usize,
    pub segments: usize,
    pub k_major: [bool; 2],
    pub may_split: bool,
}

/// The parameters that `gemm.cuh` explains.
#[derive(Clone, Copy)]
pub(super) struct GemmTiling {
    pub width: usize,
    pub depth: usize,
    pub stages: usize,
    pub splits: usize,
    pub tiles: usize,
    pub shared_bytes: usize,
}

impl Extents {
    /// For at most `blocks` blocks.
    pub fn tiling(&self, source: &CudaSource, blocks: usize) -> GemmTiling {
        let (dtype, panel) = (self.dtype, panel(self.dtype));
        let most_columns =
            if tensor_cores::by_warpgroups(source, dtype) && source.threads <= MOST_THREADS_FOR_WIDE {
                256
            } else {
                128
            };
        let unit = if self.k_major[1] { FRAGMENT } else { panel };
        let widths = (unit..=(most_columns / self.dots).max(unit)).step_by(unit);
        let most_splits = if self.may_split { MOST_SPLITS } else { 1 };
        let candidates = widths.flat_map(|width| (1..=most_splits).map(move |splits| (width, splits)));
        let fits = |&(width, splits): &(usize, usize)| {
            let warps = self.tiles(width).saturating_mul(self.height.div_ceil(FRAGMENT));
            splits == 1
                || (warps <= MOST_SPLIT_WARPS
                    && warps * splits * FRAGMENT * self.dots * width * size_of::<f32>() <= MOST_SHARE_BYTES)
        };
        let best =
            candidates.filter(fits).min_by_key(|&(width, splits)| self.cycles(source, width, splits, blocks));
        let (width, splits) = best.unwrap_or((unit, 1));

        let operand = |side: usize, rows: usize, depth: usize| match self.k_major[side] {
            true => tile_bytes(dtype, rows, depth),
            false => tile_bytes(dtype, depth, rows),
        };
        let stage = |depth: usize| operand(0, self.height, depth) + operand(1, self.dots * width, depth);
        let least_bytes = LEAST_STAGE_BYTES.min(source.target.shared_bytes_of_each(1) / 7);
        let is_enough = |&depth: &usize| stage(depth) >= least_bytes || 2 * depth * splits >= self.depth;
        let depth = [panel, 2 * panel].into_iter().find(is_enough).unwrap_or(4 * panel);
        // For the barriers, and for what a warpgroup reads past the rows that are loaded.
        let rest =
            TILE_ALIGNMENT + tile_bytes(dtype, self.height.next_multiple_of(HALF_TILE) - self.height, panel);
        let room = source.target.shared_bytes_of_each(1) - rest;
        let stages = (room / stage(depth)).clamp(2, MOST_STAGES);
        GemmTiling {
            width,
            depth,
            stages,
            splits,
            tiles: self.tiles(width),
            shared_bytes: stages * stage(depth) + rest,
        }
    }

    fn tiles(&self, width: usize) -> usize {
        self.down.saturating_mul(self.columns.div_ceil(width))
    }

    /// The estimate, and then the same if memory were as quick as the cache.
    fn cycles(&self, source: &CudaSource, width: usize, splits: usize, blocks: usize) -> [usize; 2] {
        let (columns, bytes, panel) = (self.dots * width, self.dtype.bytes(), panel(self.dtype));
        let steps = self.depth.div_ceil(panel).saturating_mul(self.segments).div_ceil(splits);
        // Small products wait for shared memory instead.
        let slowness = if tensor_cores::by_warpgroups(source, self.dtype) { 1 } else { bytes };
        let multiplying = self.height.div_ceil(HALF_TILE) * (2 * columns).max(64 + columns) * slowness;
        let loading = (self.height + columns) * panel * bytes / CACHE_RATE;
        let shares = self.height * columns * size_of::<f32>() / CACHE_RATE;
        let tile = steps
            .saturating_mul(multiplying.max(loading))
            .saturating_add(500 + 6 * columns + if splits > 1 { shares } else { 0 });
        let waves = self.tiles(width).saturating_mul(splits).div_ceil(blocks);
        let merging = if splits > 1 { MERGE_LATENCY + splits * shares } else { 0 };
        let matrices = [self.dots, self.columns, self.depth, self.segments, bytes]
            .into_iter()
            .fold(1, usize::saturating_mul);
        let working = waves.saturating_mul(tile);
        [working.max(matrices / (MEMORY_RATE * blocks)).saturating_add(merging), working]
    }
}
