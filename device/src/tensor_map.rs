//! The descriptions of tensors by which the tensor memory accelerator (TMA) of compute capability 9.0 copies tiles.

use std::ptr;

use cudarc::driver::sys::{
    self, CUtensorMapDataType::*, CUtensorMapFloatOOBfill::*, CUtensorMapInterleave::*,
    CUtensorMapL2promotion::*, CUtensorMapSwizzle::*,
};

use crate::{Address, Result, driver::call::driver};

/// A kernel parameter that describes a tensor of five dimensions, of which the first is contiguous.
/// Tiles land in shared memory with the swizzle of 128 bytes, and what lies outside the tensor is zeros.
pub struct TensorMap(sys::CUtensorMap);

impl TensorMap {
    /// Elements have 2 or 4 bytes. The `strides` of the later dimensions count bytes, and like `start` are multiples of 16.
    /// If it `reads_ahead`, the L2 cache fetches 256 bytes at a time, and not 128.
    pub fn new(
        start: Address,
        element_bytes: usize,
        shape: [u64; 5],
        strides: [u64; 4],
        tile: [u32; 5],
        reads_ahead: bool,
    ) -> Result<Self> {
        let element =
            if element_bytes == 2 { CU_TENSOR_MAP_DATA_TYPE_UINT16 } else { CU_TENSOR_MAP_DATA_TYPE_UINT32 };
        let (mut map, steps) = (sys::CUtensorMap { opaque: [0; 16] }, [1u32; 5]);
        // SAFETY: the lists have the lengths that five dimensions need, and the driver does not read the tensor.
        unsafe {
            driver!(cuTensorMapEncodeTiled(
                &mut map,
                element,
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

    pub(crate) fn as_ptr(&self) -> *const sys::CUtensorMap {
        &self.0
    }
}
