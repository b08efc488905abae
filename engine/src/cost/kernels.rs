//! How long one instruction takes. A kernel is bound by its arithmetic or by memory, and takes a while to start and to end.

use shardstep_sharding::{Expr, Flow, Mesh};

use super::{
    machine::{Machine, has_tensor_cores, seconds},
    traffic::{self, Sizes},
};
use crate::{
    ir::{
        local::{Parcel, Pattern, Pieces},
        program::{Action, Collective, Instruction, Program, Stream, choice::KernelKind},
    },
    passes::target::Target,
};

/// What each kind of kernel takes besides its work, as measured in graphs on an H100. A GEMV and a skinny GEMM load
/// weights while the kernel before them ends.
const LOOPS: f64 = 2.0e-6;
const GEMV: f64 = 1.3e-6;
const SKINNY_GEMM: f64 = 2.8e-6;
const GEMM: f64 = 5e-6;
const DECODE_ATTENTION: f64 = 3.5e-6;
const FLASH_ATTENTION: f64 = 6e-6;
/// A general kernel that stands in for one on the tensor cores reaches this share of the other arithmetic's speed.
const SLOW_SHARE: f64 = 0.1;
/// The softmax takes as long as the matmuls of this many more elements of a head would.
const SOFTMAX_WIDTH: f64 = 40.0;

impl Machine {
    /// The time of an instruction that is no collective, where `size` gives the value of each extent.
    pub fn seconds(&self, program: &Program, instruction: &Instruction, size: Sizes) -> f64 {
        let (start, work) = self.start_and_work(program, instruction, size);
        start + work
    }

    /// The same at the bounds of its sizes.
    pub fn most_seconds(&self, program: &Program, instruction: &Instruction) -> f64 {
        self.seconds(program, instruction, &|size| size.bound() as f64)
    }

    /// The part of that which grows with the work.
    pub fn work_seconds(&self, program: &Program, instruction: &Instruction) -> f64 {
        self.start_and_work(program, instruction, &|size| size.bound() as f64).1
    }

    /// The time of a copy to the host, or from it.
    pub fn copy_seconds(&self, bytes: f64) -> f64 {
        LOOPS + bytes / self.host.copied_bytes
    }

    fn start_and_work(&self, program: &Program, instruction: &Instruction, size: Sizes) -> (f64, f64) {
        let action = &instruction.action;
        let bytes = traffic::bytes(program, action, size);
        let speed = |factor: usize| match has_tensor_cores(program.buffers[factor].dtype) {
            _ if instruction.choice.is_slow => SLOW_SHARE * self.operations,
            true => self.tensor_core_operations,
            false => self.operations,
        };
        let (start, arithmetic) = match (action, action.large_factor()) {
            (Action::Control(_), _) => return (0.0, 0.0),
            _ if matches!(instruction.stream, Stream::Offload | Stream::Prefetch) => {
                return (0.0, self.copy_seconds(bytes / 2.0));
            }
            (Action::Attend(attend), _) => {
                let width = (attend.key_width + attend.value_width).max(1) as f64 / 2.0;
                // Without warpgroups, the tensor cores wait while the softmax runs.
                let softmax = SOFTMAX_WIDTH * if self.capability == 90 { 1.0 } else { 2.5 };
                let start = if instruction.choice.kind == KernelKind::DecodeAttention {
                    DECODE_ATTENTION
                } else {
                    FLASH_ATTENTION
                };
                (
                    start,
                    traffic::attention_work(attend, size) * (1.0 + softmax / width) / speed(attend.q.buffer),
                )
            }
            (_, Some(factor)) => (GEMM, action.multiply_adds(size) / speed(factor)),
            (Action::Kernel(kernel), None) if let Some(vector) = kernel.nests[0].vector() => (
                if kernel.nests[0].has_gemm() { SKINNY_GEMM } else { GEMV },
                action.multiply_adds(size) / speed(vector),
            ),
            _ => return (LOOPS, bytes / self.moved_bytes()),
        };
        (start, overlapped(arithmetic, bytes / self.streamed_bytes()))
    }
}

/// Loads and arithmetic hide each other well unless they take about equally long.
fn overlapped(a: f64, b: f64) -> f64 {
    (a * a * a * a + b * b * b * b).sqrt().sqrt()
}

/// The time of a collective on `mesh`, for the rank whose `program` has it.
pub(super) fn collective_seconds(
    program: &Program,
    collective: &Collective,
    mesh: &Mesh,
    target: &Target,
    size: Sizes,
) -> f64 {
    let ranks = mesh.group_size(&collective.axes);
    let total = |parcels: &[Parcel]| size(&parcels.iter().map(|parcel| parcel.count.clone()).sum::<Expr>());
    let (flow, elements) = match &collective.pieces {
        Pieces::Listed { send, receive } => (Flow::Direct, total(send).max(total(receive))),
        Pieces::Counted { count, usual, .. } => {
            (Flow::AllToAll(ranks), size(count) * (ranks - 1) as f64 * target.carried(*usual))
        }
        Pieces::Pitched { count, .. } => {
            let to_all = size(count) * (ranks - 1) as f64;
            match collective.pattern {
                Pattern::AllReduce(_) => (Flow::AllReduce(ranks), 2.0 * to_all / ranks as f64),
                Pattern::AllGather | Pattern::ReduceScatter(_) => (Flow::Ring(ranks), to_all),
                Pattern::AllToAll => (Flow::AllToAll(ranks), to_all),
                Pattern::Send(_) | Pattern::Receive(_) => (Flow::Direct, size(count)),
            }
        }
    };
    let element = program.buffers[collective.input].dtype.bytes() as f64;
    seconds(target.costs.collective(&collective.axes, flow, (elements * element) as u128))
}
