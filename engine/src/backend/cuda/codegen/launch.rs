//! A generated kernel, and the shape of its launch.

use crate::ir::{kernel::BufferId, program::windows::ImageWindows};

/// The name of the function in every generated source.
pub(crate) const ENTRY: &str = "run";

/// The threads in a block, unless a kernel sets its own number.
pub(super) const THREADS: usize = 256;

pub(super) const WARP: usize = 32;

pub(super) const MOST_BLOCKS: usize = 1 << 20;

/// The bytes in a line of a panel. A tile in shared memory is made of whole panels.
pub(crate) const PANEL_BYTES: usize = 128;

/// What one tensor map fetches: `lines` lines at a time of a buffer, which are `width` long and `pitch` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MappedLines {
    pub buffer: BufferId,
    pub pitch: usize,
    pub width: usize,
    pub lines: usize,
    /// Those that one instruction fetches. With several, `width` is a multiple of a panel.
    pub panels: usize,
    /// Whether a miss in the L2 cache also fetches the next panel, which helps a kernel that is bound by memory.
    pub reads_ahead: bool,
}

/// What a tensor map describes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Mapped {
    Lines(MappedLines),
    /// A panel of so many windows at a time.
    Windows(ImageWindows, usize),
}

impl Mapped {
    pub fn buffer(&self) -> BufferId {
        match self {
            Mapped::Lines(lines) => lines.buffer,
            Mapped::Windows(windows, _) => windows.images,
        }
    }
}

/// A kernel's source and how to launch it. Equal instructions on other buffers have equal sources.
///
/// Its parameters are a tensor map for each of `maps`, and the address of each of `buffers`; of the sizes (`i64`s in device memory); of the
/// status word of `faults.rs`; and of the workspace.
#[derive(Clone, Debug)]
pub(crate) struct KernelLaunch {
    pub source: String,
    pub maps: Vec<Mapped>,
    pub buffers: Vec<BufferId>,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// Zeroed once, and then shared by all kernels of a stream.
    pub workspace_bytes: usize,
}
