//! CUDA source for the instructions of a program.
//!
//! The algorithms are templates in the `.cuh` files. The Rust beside each picks its parameters, and writes
//! the addresses and scalar code that differ from one instruction to the next.

mod attention;
mod column_sums;
mod columns;
mod foreign;
mod gemm;
mod gemv;
mod grouped;
mod kept_row;
mod kernel;
pub(super) mod launch;
pub(super) mod loop_test;
mod nest;
mod point;
mod reduction;
mod scalar;
mod scan;
mod slot;
mod source;
mod tensor_cores;
#[cfg(test)]
mod tests;
mod value;

use shardstep_sharding::Expr;

use self::{
    launch::KernelLaunch,
    loop_test::LoopDriver,
    source::{CudaSource, emit},
};
use crate::{
    error::{Error, Result},
    ir::{
        kernel::Kernel,
        program::{Action, Matmul, Program, SetSize, choice::KernelKind, control::LoopTest},
        size::Symbol,
    },
    passes::target::GpuSpec,
};

/// The kernel for instruction `index` of a program bound to a rank; `None` if it never has work to do.
///
/// It is of the kind that was selected, or the GEMV that stands in for a library's GEMM. With programmatic dependent
/// launch it may start while earlier generated kernels run, and makes only its recorded early reads before it waits.
pub(crate) fn generate(program: &Program, index: usize, target: GpuSpec) -> Result<Option<KernelLaunch>> {
    let instruction = &program.instructions[index];
    let mut source = CudaSource::new(program, index, target);
    let mismatch =
        || Error::internal(format!("{instruction} cannot run as {}", instruction.choice.kind.name()));
    let blocks = match (&instruction.action, instruction.choice.kind) {
        (Action::Collective(_) | Action::Host(_) | Action::Control(_), _)
        | (_, KernelKind::None | KernelKind::Cpu) => {
            return Err(mismatch());
        }
        (Action::Kernel(kernel), _) => write_kernel(&mut source, kernel).ok_or_else(mismatch)?,
        (Action::Matmul(matmul @ Matmul { groups: Some(groups), .. }), _) => {
            grouped::write(&mut source, matmul, groups).ok_or_else(mismatch)?
        }
        (Action::Matmul(matmul), _) => {
            let kernel =
                Kernel { nests: vec![matmul.as_nest(source.dtype(matmul.out.buffer))], ..Kernel::default() };
            write_kernel(&mut source, &kernel).ok_or_else(mismatch)?
        }
        (Action::SetSize(set), _) => set_size(&mut source, set, &program.symbols[set.symbol]),
        (Action::Attend(attend), _) => attention::write(&mut source, attend)
            .map_err(|why| Error::new(format!("attention at {}: {why}", instruction.source.line)))?,
        (Action::ScanScatter(scan), _) => scan::write(&mut source, scan),
        (Action::Foreign(call), _) => foreign::write(&mut source, call),
    };
    // Later kernels count on the wait of one that triggers late.
    if blocks == 0 && instruction.choice.triggers_late {
        return Err(mismatch());
    }
    Ok((blocks > 0).then(|| source.finish(blocks)))
}

fn write_kernel(source: &mut CudaSource, kernel: &Kernel) -> Option<usize> {
    match source.choice.kind {
        KernelKind::TiledGemm { .. } | KernelKind::BoundedGemm => kernel::write_tiled(source, kernel),
        _ => Some(kernel::write(source, kernel)),
    }
}

/// The kernel for `test`, which is instruction `index`.
pub(super) fn test_loop(
    program: &Program,
    index: usize,
    test: &LoopTest,
    driver: LoopDriver,
    target: GpuSpec,
) -> KernelLaunch {
    let mut source = CudaSource::new(program, index, target);
    loop_test::write(&mut source, test, driver);
    source.finish(1)
}

fn set_size(
    source: &mut CudaSource,
    SetSize { symbol: id, input, output }: &SetSize,
    symbol: &Symbol,
) -> usize {
    source.threads = 1;
    source.line("await_earlier_kernels();");
    emit!(source, "const i64 value = *{} = *{};", source.parameter(*output), source.address(&input.at(&[])));
    emit!(source, "((i64*)sizes)[{id}] = lesser(greater(value, {}ll), {}ll);", symbol.min, symbol.greatest());
    1
}

/// The kernel that works out the `counts` of collective `index`, if any depends on the data.
/// It leaves them behind the sizes.
pub(super) fn write_counts(
    program: &Program,
    index: usize,
    counts: &[Expr],
    target: GpuSpec,
) -> Option<KernelLaunch> {
    let mut source = CudaSource::new(program, index, target);
    counts.iter().find(|count| source.is_from_data(count))?;
    source.threads = 1;
    for (at, count) in (program.symbols.len()..).zip(counts) {
        emit!(source, "((i64*)sizes)[{at}] = most({}, 0);", source.expr(count));
    }
    Some(source.finish(1))
}
