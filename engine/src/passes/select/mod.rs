//! Selection: chooses the kernel of each instruction for the target, and records it with its reason.
//!
//! It runs on the program of one rank, whose coordinates are known, since they can fix an extent or align an offset.
//! It needs no GPU and no library.

mod attention;
mod early;
mod gemm;
#[cfg(test)]
mod tests;

use super::target::{GpuSpec, Processor};
use crate::ir::{
    local::volume,
    program::{
        Action, Indices, Instruction, Program, ScanScatter, Stream,
        choice::{KernelChoice, KernelKind},
    },
};

/// A warp scans this many elements of a line at once.
const SCAN_STEP: usize = 32;

pub(crate) fn select(program: &mut Program, processor: Processor) {
    for at in 0..program.instructions.len() {
        let instruction = &program.instructions[at];
        program.instructions[at].choice = match processor {
            Processor::Cpu => on_cpu(&instruction.action),
            Processor::Gpu(gpu) => on_gpu(program, instruction, gpu),
        };
    }
    if let Processor::Gpu(_) = processor {
        early::allow_early_reads(program);
    }
}

fn on_cpu(action: &Action) -> KernelChoice {
    match action {
        Action::Collective(_) | Action::Host(_) | Action::Control(_) => KernelChoice::default(),
        Action::Kernel(_) => KernelChoice::new(KernelKind::Cpu, "the CPU interprets fused loops"),
        _ => KernelChoice::new(KernelKind::Cpu, "the CPU has one kernel for this op"),
    }
}

fn on_gpu(program: &Program, instruction: &Instruction, gpu: GpuSpec) -> KernelChoice {
    match &instruction.action {
        Action::Collective(_) | Action::Host(_) | Action::Control(_) => KernelChoice::default(),
        Action::Kernel(_) if matches!(instruction.stream, Stream::Offload | Stream::Prefetch) => {
            KernelChoice::new(KernelKind::Copy, "the tensor is offloaded to the host")
        }
        Action::Kernel(kernel) if kernel.nests[0].vector().is_some() => gemm::fused(program, kernel, gpu),
        Action::Kernel(_) => KernelChoice::new(KernelKind::Loops, "the ops are elementwise or reductions"),
        Action::SetSize(_) => KernelChoice::new(KernelKind::SetSize, "a size comes from the data"),
        Action::Matmul(matmul) => match &matmul.groups {
            Some(groups) => gemm::grouped(program, matmul, groups, gpu),
            None => gemm::plain(program, matmul, gpu),
        },
        Action::Attend(attend) => attention::choose(program, attend, gpu),
        Action::Foreign(call) => {
            KernelChoice::new(KernelKind::Foreign, format!("`{}` brings it", call.foreign.kernel.name))
        }
        Action::ScanScatter(scan) => scan_or_scatter(program, scan, gpu),
    }
}

/// For each slice that it copies, a slice scatter reads all later indices. It may read so many for an element.
const SLICES_FOR_ELEMENT: usize = 64;

fn scan_or_scatter(program: &Program, scan: &ScanScatter, gpu: GpuSpec) -> KernelChoice {
    let lines = volume(scan.shape[..scan.dim].iter().chain(&scan.shape[scan.dim + 1..]));
    let slice = volume(scan.slice_dims().iter().map(|&dim| &scan.shape[dim]));
    match scan.scatter {
        Some(Indices { adds: false, .. })
            if scan.shape[scan.dim].bound() <= slice.saturating_mul(SLICES_FOR_ELEMENT) =>
        {
            KernelChoice::new(KernelKind::SliceScatter, "the slices are large or few")
        }
        Some(Indices { adds: false, .. }) => {
            KernelChoice::new(KernelKind::OrderedScatter, "the last of equal indices stays")
        }
        Some(_) if program.buffers[scan.out.buffer].dtype.is_float() => {
            KernelChoice::new(KernelKind::OrderedScatter, "floats are added in a fixed order")
        }
        Some(_) => KernelChoice::new(KernelKind::AtomicScatter, "sums of integers have no order"),
        None if scan.shape[scan.dim].bound() > SCAN_STEP && lines < gpu.blocks() * SCAN_STEP => {
            KernelChoice::new(KernelKind::WarpScan, "the lines are long and few")
        }
        None => KernelChoice::new(KernelKind::ThreadScan, "the lines are short or many"),
    }
}
