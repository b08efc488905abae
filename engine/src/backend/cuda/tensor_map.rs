//! How the TMA finds any lines of a buffer, whose number and place only the device knows.
//!
//! A map has five dimensions: the columns, `FAR` lines, the panels if a tile takes several at once, a way back over the
//! lines, and the packs of 16 bytes in the buffer.
//! To fetch `count` lines that end at pack `end`, a kernel names the line `FAR - count`, the whole way back, and that
//! pack. The rest of the tile then lies outside the map, so it is zeros and is not read.
//!
//! Strides cannot be negative, so the way back goes forward until addresses wrap. Starting the map before the buffer
//! instead would fault, as the TMA needs the map's own start to be mapped.

use shardstep_device::{Address, TensorMap};

use super::codegen::launch::{MappedLines, PANEL_BYTES};
use crate::{
    error::Result,
    ir::{kernel::VECTOR_LOAD_BYTES, program::Buffer},
};

/// `ring.cuh` has the same number.
const FAR: usize = 1 << 30;
/// `FAR` of these strides are a multiple of 2^64.
const WRAPPING_STRIDE: usize = 1 << 35;

/// The map of `lines` in `buffer`, which lies at `start`.
pub(super) fn encode(
    &MappedLines { pitch, width, lines, panels, reads_ahead, .. }: &MappedLines,
    buffer: &Buffer,
    start: Address,
) -> Result<TensorMap> {
    let size = buffer.dtype.bytes();
    let packs = (buffer.bytes() + pitch * size) / VECTOR_LOAD_BYTES + 1;
    let columns = if panels > 1 { PANEL_BYTES / size } else { width };
    Ok(TensorMap::new(
        start,
        size,
        [columns, FAR, width / columns, FAR + 1, packs].map(|count| count as u64),
        [pitch * size, PANEL_BYTES, WRAPPING_STRIDE - pitch * size, VECTOR_LOAD_BYTES]
            .map(|bytes| bytes as u64),
        [PANEL_BYTES / size, lines, panels, 1, 1].map(|count| count as u32),
        reads_ahead,
    )?)
}
