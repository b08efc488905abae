//! CUDA source for the instructions of a program.
//!
//! The algorithms are templates in the `.cuh` files. The Rust beside each picks its parameters, and writes
//! the addresses and scalar code that differ from one instruction to the next.

pub(crate) mod attention;
pub(crate) mod columns;
pub(crate) mod gemv;
pub(crate) mod grouped;
pub(crate) mod kept_row;
pub(crate) mod kernel;
pub(crate) mod launch;
pub(crate) mod nest;
pub(crate) mod point;
pub(crate) mod reduction;
pub(crate) mod scalar;
pub(crate) mod scan;
pub(crate) mod source;
pub(crate) mod tensor_cores;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod value;

use shardstep_sharding::Expr;

use self::{
    grouped::follows_data,
    launch::KernelLaunch,
    source::{CudaSource, emit},
};
use crate::{
    error::{Error, Result},
    ir::{
        program::{Action, Program, SetSize},
        size::Symbol,
    },
    passes::target::GpuSpec,
};

/// The kernel for instruction `index` of a program bound to a rank; `None` if it never has work to do.
///
/// With `GpuSpec::overlap`, it may be launched as a programmatic dependent of a generated kernel of the same
/// run. It reads the caller's sizes, the inputs that the program never writes, and what was written ahead of
/// a [gate](CudaSource::is_gate), without waiting for that one.
pub(crate) fn generate(program: &Program, index: usize, target: GpuSpec) -> Result<Option<KernelLaunch>> {
    let instruction = &program.instructions[index];
    let mut source = CudaSource::new(program, target);
    let blocks = match &instruction.action {
        Action::Kernel(kernel) => kernel::write(&mut source, kernel),
        Action::Matmul(matmul) if follows_data(program, matmul, target) => {
            grouped::write_whole(&mut source, matmul)
        }
        Action::Grouped(grouped) => grouped::write(&mut source, grouped, &program.instructions[..index]),
        Action::SetSize(set) => set_size(&mut source, set, &program.symbols[set.symbol]),
        Action::Matmul(matmul) => kernel::write(&mut source, &kernel::of_matmul(program, matmul)),
        Action::Attend(attend) => attention::write(&mut source, attend)
            .map_err(|why| Error::new(format!("attention at {}: {why}", instruction.source.line)))?,
        Action::ScanScatter(scan) => scan::write(&mut source, scan),
        Action::Collective(_) | Action::Host(_) => {
            return Err(Error::internal(format!("{instruction} has no kernel")));
        }
    };
    Ok((blocks > 0).then(|| source.finish(blocks)))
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

/// The kernel that works out a collective's `counts`, if any depends on the data. It leaves them behind the sizes.
pub(super) fn write_counts(program: &Program, counts: &[Expr], target: GpuSpec) -> Option<KernelLaunch> {
    let mut source = CudaSource::new(program, target);
    counts.iter().find(|count| source.is_from_data(count))?;
    source.threads = 1;
    for (at, count) in (program.symbols.len()..).zip(counts) {
        emit!(source, "((i64*)sizes)[{at}] = most({}, 0);", source.expr(count));
    }
    Some(source.finish(1))
}
