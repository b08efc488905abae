//! How the TMA finds any lines of a buffer, whose number and place only the device knows.
//!
//! A map has five dimensions: the columns, `FAR` lines, the panels if a tile takes several at once, a way back over the
//! lines, and the packs of 16 bytes in the buffer.
//! To fetch `count` lines that end at pack `end`, a kernel names the line `FAR - count`, the whole way back, and that
//! pack. The rest of the tile then lies outside the map, so it is zeros and is not read.
//!
//! Strides cannot be negative, so the way back goes forward until addresses wrap. Starting the map before the buffer
//! instead would fault, as the TMA needs the map's own start to be mapped.

use shardstep_device::{Address, SlidingWindows, TensorMap};

use super::codegen::launch::{Mapped, MappedLines, PANEL_BYTES};
use crate::{
    error::Result,
    ir::{
        kernel::VECTOR_LOAD_BYTES,
        program::{Buffer, windows::Side},
    },
};

/// `ring.cuh` has the same number.
const FAR: usize = 1 << 30;
/// `FAR` of these strides are a multiple of 2^64.
const WRAPPING_STRIDE: usize = 1 << 35;

/// The map of what is `mapped` in `buffer`, which lies at `start`.
pub(super) fn encode(mapped: &Mapped, buffer: &Buffer, start: Address) -> Result<TensorMap> {
    let (windows, lines) = match mapped {
        Mapped::Lines(lines) => return of_lines(lines, buffer, start),
        Mapped::Windows(windows, lines) => (windows, *lines),
    };
    let sides = windows.sides.map(|side @ Side { len, slide, .. }| SlidingWindows {
        len: len as u64,
        stride: slide.stride as u32,
        corners: side.corners().map(|corner| corner as i32),
    });
    let [batch, channels] = [windows.batch.bound(), windows.channels].map(|count| count as u64);
    Ok(TensorMap::of_windows(start, buffer.dtype.bytes(), batch, sides, channels, lines as u32)?)
}

fn of_lines(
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
