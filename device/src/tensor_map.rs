//! The descriptions of tensors by which the tensor memory accelerator (TMA) of compute capability 9.0 copies tiles.

use std::ptr;

use cudarc::driver::sys::{
    self, CUtensorMapDataType::*, CUtensorMapFloatOOBfill::*, CUtensorMapInterleave::*,
    CUtensorMapL2promotion::*, CUtensorMapSwizzle::*,
};

use crate::{Address, Result, driver::call::driver};

/// A kernel parameter that describes a tensor, of which the first dimension is contiguous.
/// Tiles land in shared memory with the swizzle of 128 bytes, and what lies outside the tensor is zeros.
pub struct TensorMap(sys::CUtensorMap);

/// How windows slide along one side of an image.
#[derive(Clone, Copy)]
pub struct SlidingWindows {
    /// The side's positions.
    pub len: u64,
    /// From one window to the next. It is at most 8.
    pub stride: u32,
    /// How far the first window starts past the first position, and the last past the last. Each fits in an `i8`.
    pub corners: [i32; 2],
}

fn element_type(bytes: usize) -> sys::CUtensorMapDataType {
    if bytes == 2 { CU_TENSOR_MAP_DATA_TYPE_UINT16 } else { CU_TENSOR_MAP_DATA_TYPE_UINT32 }
}

impl TensorMap {
    /// For five dimensions. Elements have 2 or 4 bytes. The `strides` of the later dimensions count bytes, and like `start` are multiples of 16.
    /// If it `reads_ahead`, the L2 cache fetches 256 bytes at a time, and not 128.
    pub fn new(
        start: Address,
        element_bytes: usize,
        shape: [u64; 5],
        strides: [u64; 4],
        tile: [u32; 5],
        reads_ahead: bool,
    ) -> Result<Self> {
        let (mut map, steps) = (sys::CUtensorMap { opaque: [0; 16] }, [1u32; 5]);
        // SAFETY: the lists have the lengths that five dimensions need, and the driver does not read the tensor.
        unsafe {
            driver!(cuTensorMapEncodeTiled(
                &mut map,
                element_type(element_bytes),
                5,
                ptr::without_provenance_mut(start as usize),
                shape.as_ptr(),
                strides.as_ptr(),
                tile.as_ptr(),
                steps.as_ptr(),
                CU_TENSOR_MAP_INTERLEAVE_NONE,
                CU_TENSOR_MAP_SWIZZLE_128B,
                if reads_ahead {
                    CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                } else {
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B
                },
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))
        }?;
        Ok(TensorMap(map))
    }

    /// The im2col mode, for dense images `[batch, height, width, channels]`. A tile has 128 bytes of channels for one tap of
    /// each of so many `windows` in a row.
    pub fn of_windows(
        start: Address,
        element_bytes: usize,
        batch: u64,
        [height, width]: [SlidingWindows; 2],
        channels: u64,
        windows: u32,
    ) -> Result<Self> {
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        let (shape, steps) = ([channels, width.len, height.len, batch], [1, width.stride, height.stride, 1]);
        let strides =
            [1, width.len, width.len * height.len].map(|pixels| pixels * channels * element_bytes as u64);
        let [lower, upper] = [0, 1].map(|end| [width.corners[end], height.corners[end]]);
        // SAFETY: the lists have the lengths that four dimensions need, and the driver does not read the tensor.
        unsafe {
            driver!(cuTensorMapEncodeIm2col(
                &mut map,
                element_type(element_bytes),
                4,
                ptr::without_provenance_mut(start as usize),
                shape.as_ptr(),
                strides.as_ptr(),
                lower.as_ptr(),
                upper.as_ptr(),
                128 / element_bytes as u32,
                windows,
                steps.as_ptr(),
                CU_TENSOR_MAP_INTERLEAVE_NONE,
                CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))
        }?;
        Ok(TensorMap(map))
    }

    pub(crate) fn as_ptr(&self) -> *const sys::CUtensorMap {
        &self.0
    }
}
