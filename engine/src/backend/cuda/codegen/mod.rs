//! CUDA source for the instructions of a program.
//!
//! The algorithms are templates in the `.cuh` files. The Rust beside each picks its parameters, and writes
//! the addresses and scalar code that differ from one instruction to the next.

mod attention;
mod columns;
pub(crate) mod grouped;
mod kept_row;
mod kernel;
mod nest;
mod point;
mod product;
mod reduction;
mod scalar;
mod source;
mod sweep;
mod tensor_cores;
#[cfg(test)]
mod tests;
mod value;

use shardstep_sharding::Expr;

use self::{
    grouped::follows_data,
    source::{Source, emit},
};
use crate::{
    error::{Error, Result},
    ir::{
        kernel::BufferId,
        program::{Action, Program, SetSize},
        size::Symbol,
    },
};

/// The name of the function in every generated source.
pub(crate) const ENTRY: &str = "run";

/// The threads in a block, unless a kernel sets its own number.
const THREADS: usize = 256;
const WARP: usize = 32;
const MOST_BLOCKS: usize = 1 << 20;
/// The most bytes that one instruction loads.
const PACK_BYTES: usize = 16;

/// What the generator needs to know of a GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub multiprocessors: usize,
    /// Whether a kernel may start before the one ahead of it has ended (compute capability 9.0).
    pub overlap: bool,
    /// Whether it has the tensor cores of compute capability 8.0.
    pub tensor_cores: bool,
    /// Whether four warps can run them together, beside other work (only compute capability 9.0).
    pub warp_groups: bool,
}

impl Target {
    pub fn new(capability: u32, multiprocessors: usize) -> Self {
        Target {
            multiprocessors,
            overlap: capability >= 90,
            tensor_cores: capability >= 80,
            warp_groups: capability == 90,
        }
    }

    /// How many blocks fill the device.
    fn blocks(self) -> usize {
        self.multiprocessors * 8
    }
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
    pub shared_bytes: u32,
    /// Zeroed once, and then shared by all kernels of a stream.
    pub workspace_bytes: usize,
}

/// The kernel for instruction `index` of a program bound to a rank; `None` if it never has work to do.
///
/// With `Target::overlap`, it may be launched as a programmatic dependent of a generated kernel of the same
/// run. It reads the caller's sizes, the inputs that the program never writes, and what was written ahead of
/// a [gate](Source::is_gate), without waiting for that one.
pub(crate) fn generate(program: &Program, index: usize, target: Target) -> Result<Option<Launch>> {
    let instruction = &program.instructions[index];
    let mut source = Source::new(program, target);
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
        Action::Sweep(sweep) => sweep::write(&mut source, sweep),
        Action::Collective(_) | Action::Host(_) => {
            return Err(Error::internal(format!("{instruction} has no kernel")));
        }
    };
    Ok((blocks > 0).then(|| source.finish(blocks)))
}

fn set_size(source: &mut Source, SetSize { symbol: id, input, output }: &SetSize, symbol: &Symbol) -> usize {
    source.threads = 1;
    source.line("await_earlier_kernels();");
    emit!(source, "const i64 value = *{} = *{};", source.parameter(*output), source.address(&input.at(&[])));
    emit!(source, "((i64*)sizes)[{id}] = lesser(greater(value, {}ll), {}ll);", symbol.min, symbol.greatest());
    1
}

/// The kernel that works out a collective's `counts`, if any depends on the data. It leaves them behind the sizes.
pub(super) fn write_counts(program: &Program, counts: &[Expr], target: Target) -> Option<Launch> {
    let mut source = Source::new(program, target);
    counts.iter().find(|count| source.is_from_data(count))?;
    source.threads = 1;
    for (at, count) in (program.symbols.len()..).zip(counts) {
        emit!(source, "((i64*)sizes)[{at}] = most({}, 0);", source.expr(count));
    }
    Some(source.finish(1))
}
