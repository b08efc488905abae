//! CUDA source for the instructions of a program.

use crate::{
    Error, Result,
    compile::program::{BufferId, Program},
};

/// The name of the function in every generated source.
pub(crate) const ENTRY: &str = "run";

/// What the generator needs to know of a GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub multiprocessors: usize,
    /// Whether a kernel may start before the one ahead of it has ended (compute capability 9.0).
    pub overlap: bool,
}

/// A kernel's source and how to launch it. Equal instructions on other buffers have equal sources.
///
/// Its parameters are the address of each of `buffers`; of the sizes (`i64`s in device memory); of the
/// status word (an `i32`, which a fault sets to its number plus 1); and of the workspace.
#[derive(Clone, Debug)]
pub(crate) struct Launch {
    pub source: String,
    pub buffers: Vec<BufferId>,
    pub blocks: u32,
    pub threads: u32,
    /// Zeroed once, and then shared by all kernels of a stream.
    pub workspace_bytes: usize,
}

/// The kernel for instruction `index` of a program bound to a rank; `None` if it never has work to do.
/// With `Target::overlap`, every kernel is safe to launch as a programmatic dependent of any other.
pub(crate) fn generate(_program: &Program, index: usize, _target: Target) -> Result<Option<Launch>> {
    Err(Error::internal(format!("no kernel for instruction {index}")))
}
