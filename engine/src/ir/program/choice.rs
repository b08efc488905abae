//! The kernel that the selection pass has chosen for an instruction. A back end does what is recorded here.

use std::borrow::Cow;

use crate::ir::kernel::BufferId;

/// A family of kernels. Its generator still derives tile sizes and the like from the shapes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum KernelKind {
    /// A collective, a call on the host or the test of a loop. Every instruction has this kind until the selection has run.
    #[default]
    None,
    /// The CPU has one kernel for each kind of instruction.
    Cpu,
    /// Fused elementwise work and reductions.
    Loops,
    /// A copy engine's transfer of a whole buffer. Ranks that share a GPU as threads run it as `Loops`.
    Copy,
    SetSize,
    /// Products of matrices with a few vectors, with a fused prologue and epilogue.
    Gemv,
    /// A GEMM of the GPU's BLAS. `Gemv` stands in if the library refuses it, at all sizes or in one bucket.
    LibraryGemm,
    /// `LibraryGemm` while its sizes are at their bounds, so that nothing is padding, and else `TiledGemm`.
    BoundedGemm,
    /// A GEMV for each row, with the matrix of its group.
    GroupedGemv,
    /// A GEMM on the tensor cores, with a fused epilogue, whose extents are read on the device. A skinny one has so few
    /// rows that it is bound by reading its matrices.
    TiledGemm {
        is_skinny: bool,
    },
    /// A grouped GEMM at any strides and in any type, with a thread for each element.
    ScalarGemm,
    /// Attention or its gradients in tiles, on the tensor cores.
    FlashAttention,
    /// Attention's output alone, with a warp or several blocks for each query.
    DecodeAttention,
    /// Attention or its gradients at any strides and in any type, with a warp for each row.
    RowAttention,
    WarpScan,
    ThreadScan,
    AtomicScatter,
    OrderedScatter,
    /// Copies whole slices side by side, and leaves out each that a later one replaces.
    SliceScatter,
    /// One that is written by hand, for sorting or for an op of the user's.
    Foreign,
}

impl KernelKind {
    /// What a plan calls it.
    pub fn name(self) -> &'static str {
        match self {
            KernelKind::None => "no kernel",
            KernelKind::Cpu => "CPU kernel",
            KernelKind::Loops => "fused loops",
            KernelKind::Copy => "copy",
            KernelKind::SetSize => "size update",
            KernelKind::Gemv => "GEMV",
            KernelKind::LibraryGemm => "library GEMM",
            KernelKind::BoundedGemm => "library or tiled GEMM",
            KernelKind::GroupedGemv => "grouped GEMV",
            KernelKind::TiledGemm { is_skinny: true } => "skinny GEMM",
            KernelKind::TiledGemm { is_skinny: false } => "tiled GEMM",
            KernelKind::ScalarGemm => "scalar GEMM",
            KernelKind::FlashAttention => "flash attention",
            KernelKind::DecodeAttention => "decode attention",
            KernelKind::RowAttention => "row attention",
            KernelKind::WarpScan => "warp scan",
            KernelKind::ThreadScan => "thread scan",
            KernelKind::AtomicScatter => "atomic scatter",
            KernelKind::OrderedScatter => "ordered scatter",
            KernelKind::SliceScatter => "slice scatter",
            KernelKind::Foreign => "own kernel",
        }
    }
}

/// An instruction's kernel, the reason for it, and how it may overlap its neighbours.
#[derive(Clone, Debug, Default)]
pub(crate) struct KernelChoice {
    pub kind: KernelKind,
    /// A clause such as "a head of 72 is no multiple of 16".
    pub reason: Cow<'static, str>,
    /// Whether a slow general kernel does the work, because a fast one cannot.
    pub is_slow: bool,
    pub early: EarlyReads,
    /// Whether the kernel lets the next one start only once all earlier ones have ended. Others do so at once.
    pub triggers_late: bool,
}

impl KernelChoice {
    pub fn new(kind: KernelKind, reason: impl Into<Cow<'static, str>>) -> Self {
        KernelChoice { kind, reason: reason.into(), ..KernelChoice::default() }
    }

    pub fn slow(kind: KernelKind, reason: impl Into<Cow<'static, str>>) -> Self {
        KernelChoice { is_slow: true, ..KernelChoice::new(kind, reason) }
    }
}

/// With programmatic dependent launch, a kernel starts while earlier ones still run, and then waits for them.
/// This is all that it may read before that wait.
#[derive(Clone, Debug, Default)]
pub(crate) struct EarlyReads {
    /// Positions in the program's list of symbols.
    pub sizes: Vec<usize>,
    /// Buffers that the program never changes, such as weights. The compiler may move any load of them.
    pub constants: Vec<BufferId>,
    /// Buffers that were complete before an earlier kernel that triggers late.
    pub settled: Vec<BufferId>,
}
