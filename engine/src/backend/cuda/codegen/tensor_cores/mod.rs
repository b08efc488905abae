//! The templates with which kernels load tiles and multiply them on the tensor cores.

use super::{
    launch::{Mapped, MappedLines, PANEL_BYTES},
    scalar::stored_type,
    slot,
    source::CudaSource,
};
use crate::{dtype::DType, ir::kernel::BufferId};

/// The side of a warp's products.
pub(super) const FRAGMENT: usize = 16;
/// The warps of a warpgroup.
pub(super) const WARPGROUP: usize = 4;
/// Tiles start at multiples of this in shared memory.
pub(super) const TILE_ALIGNMENT: usize = 1024;
/// The TMA counts in packs of 16 bytes, with 32-bit coordinates.
const MOST_MAPPED_BYTES: usize = 15 << 30;

/// The elements in a line of a panel.
pub(super) fn panel(dtype: DType) -> usize {
    PANEL_BYTES / dtype.bytes()
}

/// The shared memory of a tile.
pub(super) fn tile_bytes(dtype: DType, lines: usize, width: usize) -> usize {
    lines * width.div_ceil(panel(dtype)) * PANEL_BYTES
}

/// Whether warpgroups multiply this type, and not each warp alone.
pub(super) fn by_warpgroups(source: &CudaSource, dtype: DType) -> bool {
    source.target.warpgroups && dtype.is_half()
}

/// Includes `start_mma` for results of the widths `multiplied`, and `start_mix` for those of the widths `mixed`.
pub(super) fn include(source: &mut CudaSource, dtype: DType, multiplied: &[usize], mixed: &[usize]) {
    source.has_large_stage = true;
    source.include(include_str!("fragments.cuh"));
    source.include(include_str!("ring.cuh"));
    if !by_warpgroups(source, dtype) {
        return source.include(include_str!("warps.cuh"));
    }
    multiplied.iter().for_each(|&width| source.include(&wgmma(dtype, width, false)));
    mixed.iter().for_each(|&width| source.include(&wgmma(dtype, width, true)));
    source.include(include_str!("warpgroups.cuh"));
}

/// The instruction for a result of `width`, which names each of its registers.
fn wgmma(dtype: DType, width: usize, from_registers: bool) -> String {
    let count = width / 2;
    let list = |item: &dyn Fn(usize) -> String| Vec::from_iter((0..count).map(item)).join(", ");
    let (sums, outputs) = (list(&|at| format!("%{at}")), list(&|at| format!("\"+f\"(sums[{at}])")));
    let [a, b, c, d, e, f] = std::array::from_fn(|at| format!("%{}", count + at));
    let name = format!("wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{dtype}.{dtype} {{{sums}}}");
    match from_registers {
        true => format!(
            "template <int ACROSS>\n\
             __device__ __forceinline__ void wgmma(Sums<{width}>& sums, unsigned (&left)[4], u64 right) {{\n    \
             asm volatile(\"{name}, {{{a}, {b}, {c}, {d}}}, {e}, 1, 1, 1, {f};\" : {outputs}\n        \
             : \"r\"(left[0]), \"r\"(left[1]), \"r\"(left[2]), \"r\"(left[3]), \"l\"(right), \"n\"(ACROSS));\n}}\n"
        ),
        false => format!(
            "template <int LEFT_ACROSS, int RIGHT_ACROSS>\n\
             __device__ __forceinline__ void wgmma(Sums<{width}>& sums, u64 left, u64 right, int adds) {{\n    \
             asm volatile(\"{{ .reg .pred p; setp.ne.b32 p, {c}, 0; {name}, {a}, {b}, p, 1, 1, {d}, {e}; }}\" : {outputs}\n        \
             : \"l\"(left), \"l\"(right), \"r\"(adds), \"n\"(LEFT_ACROSS), \"n\"(RIGHT_ACROSS));\n}}\n"
        ),
    }
}

/// Whether the TMA can fetch these lines.
pub(super) fn can_map(source: &CudaSource, lines: &MappedLines) -> bool {
    source.target.warpgroups
        && source.slot(lines.buffer).is_none()
        && lines.pitch > 0
        && lines.width > 0
        && source.bytes(lines.buffer) <= MOST_MAPPED_BYTES
        && lines.pitch <= source.len(lines.buffer)
}

/// Those of the panels of a whole tile that one instruction can fetch, from lines of `width`.
pub(super) fn joined_panels(dtype: DType, width: usize, tile_width: usize) -> usize {
    if width.is_multiple_of(panel(dtype)) { tile_width.div_ceil(panel(dtype)).max(1) } else { 1 }
}

/// A loader of `ring.cuh`: the TMA for `mapped` lines, and else the threads' own copies.
pub(super) fn loader(source: &mut CudaSource, mapped: Option<MappedLines>, is_read_once: bool) -> String {
    let Some(lines) = mapped else { return "copy_loader(InLines{})".into() };
    let (element, buffer) = (stored_type(source.dtype(lines.buffer)), source.parameter(lines.buffer));
    format!(
        "MapLoader<{element}, {}, {is_read_once}>{{{}, {buffer}}}",
        lines.panels,
        source.tensor_map(Mapped::Lines(lines))
    )
}

/// The loader for a buffer whose slot finds each line in a table.
pub(super) fn lookup_loader(source: &mut CudaSource, buffer: BufferId) -> String {
    let find = slot::finder(source, buffer);
    format!("LookupLoader<decltype({find})>{{{{{find}}}}}")
}
