//! A generated kernel, and the shape of its launch.

use crate::ir::kernel::BufferId;

/// The name of the function in every generated source.
pub(crate) const ENTRY: &str = "run";

/// The threads in a block, unless a kernel sets its own number.
pub(super) const THREADS: usize = 256;

pub(super) const WARP: usize = 32;

pub(super) const MOST_BLOCKS: usize = 1 << 20;

/// A kernel's source and how to launch it. Equal instructions on other buffers have equal sources.
///
/// Its parameters are the address of each of `buffers`; of the sizes (`i64`s in device memory); of the
/// status word (an `i32`, which a fault sets to its number plus 1); and of the workspace.
#[derive(Clone, Debug)]
pub(crate) struct KernelLaunch {
    pub source: String,
    pub buffers: Vec<BufferId>,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// Zeroed once, and then shared by all kernels of a stream.
    pub workspace_bytes: usize,
}
