//! The templates with which kernels multiply half floats on the tensor cores.

use super::source::CudaSource;
use crate::passes::target::VECTOR_LOAD_BYTES;

/// A warpgroup's products read rows in panels of this width.
pub(super) const PANEL: usize = 64;

/// Includes the products for rows of these `widths`, and gives the bytes that pad each row in shared memory.
pub(super) fn include(source: &mut CudaSource, widths: &[usize]) -> usize {
    let by_warpgroups = source.target.warpgroups && widths.iter().all(|width| width.is_multiple_of(PANEL));
    source.has_large_stage = true;
    source.include(include_str!("fragments.cuh"));
    source.include(if by_warpgroups { include_str!("warpgroups.cuh") } else { include_str!("warps.cuh") });
    if by_warpgroups { 0 } else { VECTOR_LOAD_BYTES }
}
