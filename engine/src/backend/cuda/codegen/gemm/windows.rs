//! The windows of an image as an operand that the TMA fetches. The warps that load compute any others from their slot.

use crate::{
    backend::cuda::codegen::{launch::Mapped, source::CudaSource, tensor_cores::panel},
    ir::{
        graph::op::Slide,
        kernel::Axis,
        program::{
            tiled::TiledMatmul,
            windows::{ImageWindows, Side},
        },
    },
};

/// Drivers up to 13.1 encode wrong maps for smaller tensors.
const LEAST_BYTES: usize = 128 << 10;
const MOST_STRIDE: usize = 8;
const MOST_SPAN: usize = 256;

/// What this `operand` of `shape` is a matrix of, if the TMA can fetch it.
pub(super) fn mapped(source: &CudaSource, shape: &TiledMatmul, operand: usize) -> Option<ImageWindows> {
    let own = shape.operand(operand);
    let windows = source.slot(own.start.buffer)?.image_windows(own.pitch)?;
    let dtype = source.dtype(windows.images);
    let fits = |side: &Side| {
        side.slide.stride <= MOST_STRIDE
            && side.slide.span() <= MOST_SPAN
            && side.corners().iter().all(|&corner| i8::try_from(corner).is_ok())
    };
    let pixels = windows.batch.bound() * windows.sides[0].len * windows.sides[1].len;
    let suits = source.target.warpgroups
        && windows.sides.iter().all(fits)
        && windows.channels.is_multiple_of(panel(dtype))
        && (LEAST_BYTES..=source.bytes(windows.images)).contains(&(pixels * windows.channels * dtype.bytes()))
        && own.start.at.known() == Some(0)
        && Axis::points(shape.line(operand)) == own.pitch
        && Axis::points(&shape.batch) == 1
        && (operand == 0 || shape.rights.len() == 1)
        // The windows past the live ones are not zeros, so they must not be summed.
        && (own.is_k_major || windows.batch.known().is_some());
    suits.then_some(windows)
}

/// The loader for tiles of so many `lines`.
pub(super) fn loader(source: &mut CudaSource, windows: &ImageWindows, lines: usize) -> String {
    source.include(include_str!("../slot.cuh"));
    source.include(include_str!("windows.cuh"));
    let [down, across] =
        windows.sides.map(|Side { windows, slide: Slide { taps, stride, dilation, before }, .. }| {
            format!("Slide<{windows}, {taps}, {stride}, {dilation}, {before}>")
        });
    let map = source.tensor_map(Mapped::Windows(windows.clone(), lines));
    format!("WindowLoader<{down}, {across}, {}>{{{map}}}", windows.channels)
}
