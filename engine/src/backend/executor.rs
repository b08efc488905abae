//! What the run layer needs from a device. The CPU and CUDA executors implement it.

use std::{any::Any, ffi::c_void, fmt::Display, rc::Rc};

use crate::{
    error::{Error, Result},
    ir::program::Program,
};

/// Memory on a rank's device. Only the executor that made it can use it.
pub(crate) trait Memory: Any {
    fn bytes(&self) -> usize;
    fn pointer(&self) -> *mut c_void;
    /// Whether a program can use it where it lies. Any block can be copied.
    fn is_aligned(&self) -> bool;
    /// False if the device can tell that it has been freed.
    fn is_mapped(&self) -> bool;
}

pub(crate) type Block = Rc<dyn Memory>;

/// `rows` runs of `bytes` bytes each, copied between two blocks. Each pair is an offset and a row pitch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub from: (usize, usize),
    pub to: (usize, usize),
    pub bytes: usize,
    pub rows: usize,
}

/// The arguments of one run of a program.
pub(crate) struct Invocation<'a> {
    pub inputs: &'a [Block],
    pub results: &'a [Block],
    /// The value of each unbacked size that the caller gives, within its range and the graph's guards.
    pub sizes: &'a [i64],
}

/// Counts that show what a job has cost so far on one rank.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ExecutorUsage {
    pub captures: usize,
    /// The memory in blocks, the arena and workspaces, and the most that it has been.
    pub held_bytes: usize,
    pub peak_bytes: usize,
    pub scratch_bytes: usize,
    pub sent_bytes: u64,
}

/// A pool: one queue of work on a rank's device, and the arena that its programs share.
/// Work happens in the order of the calls, but may still be under way when they return.
pub(crate) trait Executor {
    /// A block with unspecified contents.
    fn alloc(&self, bytes: usize) -> Result<Block>;
    /// A block of the user's memory, which it neither counts nor frees.
    ///
    /// # Safety
    /// The range must be memory of this device, and outlive the block and all work on it.
    unsafe fn wrap(&self, pointer: *mut c_void, bytes: usize) -> Result<Block>;
    /// Waits for all work, and sends later work to the `CUstream` `stream`, or back to its own for `None`.
    /// Gives the choice that this replaces. Going back cannot fail.
    ///
    /// # Safety
    /// The stream must be one of this device, and last until it is replaced.
    unsafe fn redirect(&self, stream: Option<*mut c_void>) -> Result<Option<*mut c_void>>;
    /// `data` may be reused as soon as this returns.
    fn write(&self, to: &Block, offset: usize, data: &[u8]) -> Result;
    /// Waits only for the work that last wrote `from`, so later work keeps the device busy.
    /// Fails if any work up to there reported a fault.
    fn read(&self, from: &Block, offset: usize, data: &mut [u8]) -> Result;
    fn copy(&self, from: &Block, to: &Block, rows: &[Rows]) -> Result;
    /// Makes a program, already bound to this rank, ready to run. All ranks call this together.
    fn load(&self, program: Program) -> Result<Box<dyn Executable>>;
    /// Waits for all work, and reports any fault.
    fn finish(&self) -> Result;
    fn usage(&self) -> ExecutorUsage;
}

/// A loaded program.
pub(crate) trait Executable {
    /// Whether `call` needs [`Executable::prepare`] first: a block has moved, or a size is in a new bucket.
    fn is_stale(&self, call: &Invocation) -> bool;
    /// Warms up and captures, leaving the inputs untouched. All ranks call this if any one is stale.
    fn prepare(&mut self, call: &Invocation) -> Result;
    /// Starts the work. All ranks call this together, with equal sizes.
    fn launch(&mut self, call: &Invocation) -> Result;
}

/// Says what an allocation that failed was for.
pub(crate) fn no_scratch(program: &str, cause: impl Display) -> Error {
    Error::new(format!("no room for the scratch space of {program}: {cause}"))
}
