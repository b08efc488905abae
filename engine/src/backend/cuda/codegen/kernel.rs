//! A kernel of several nests, each with its own range of blocks.

use super::{
    gemv::Gemv,
    nest::{self, Footprint},
    scalar::stored_type,
    source::{CudaSource, emit},
};
use crate::ir::{
    kernel::{Axis, BufferId, Def, Kernel, MOST_SHARED_BYTES, Nest},
    program::{Matmul, Program},
};

/// Blocks of a GEMV for each multiprocessor. They leave room for the next kernel to start its own loads.
const GEMV_BLOCKS: usize = 2;

/// Gives the number of blocks.
pub(super) fn write(source: &mut CudaSource, kernel: &Kernel) -> usize {
    let has_work = |nest: &&Nest| Axis::points(&nest.outer) > 0 && Axis::points(&nest.inner) > 0;
    let nests: Vec<_> = kernel.nests.iter().filter(has_work).map(|nest| (nest, Gemv::of(nest))).collect();
    match kernel.nests[0].vector() {
        Some(vector) => write_prepare(source, kernel, vector),
        None => source.line("await_earlier_kernels();"),
    }
    let bytes = |gemv: &Option<Gemv>| gemv.as_ref().map_or(0, |p| p.bytes(source)).max(1) as f64;
    let shares: Vec<_> = nests.iter().map(|(_, gemv)| bytes(gemv)).collect();
    let per_share = (source.target.multiprocessors * GEMV_BLOCKS) as f64 / shares.iter().sum::<f64>();

    source.line("ix block = blockIdx.x;");
    let mut total = 0;
    for (number, ((nest, gemv), share)) in nests.iter().zip(&shares).enumerate() {
        emit!(source, "if (block < BLOCKS_{number}) {{");
        let blocks = match gemv {
            Some(gemv) => gemv.write(source, ((share * per_share) as usize).max(1)),
            None => nest::write(source, nest, Footprint::Device),
        };
        source.define(&format!("BLOCKS_{number}"), blocks);
        source.line("return;");
        source.line("}");
        emit!(source, "block -= BLOCKS_{number};");
        total += blocks;
    }
    total
}

/// Declares `prepare`, which leaves a GEMV's vector in shared memory if it fits there.
fn write_prepare(source: &mut CudaSource, kernel: &Kernel, vector: BufferId) {
    source.include(include_str!("gemv.cuh"));
    if !(1..=MOST_SHARED_BYTES).contains(&source.bytes(vector)) {
        return source.line("const auto prepare = [] {};");
    }
    let len = source.len(vector);
    emit!(source, "__shared__ __align__(16) {} vector[{len}];", stored_type(source.dtype(vector)));
    for buffer in kernel.prologue.iter().flat_map(Nest::reads) {
        if source.is_constant(buffer) && source.bytes(buffer) <= MOST_SHARED_BYTES {
            emit!(source, "prefetch_all({}, {});", source.parameter(buffer), source.bytes(buffer));
        }
    }
    source.shared = Some(vector);
    source.line("const auto prepare = [&] {");
    match &kernel.prologue {
        Some(prologue) => {
            source.line("const ix block = 0;");
            nest::write(source, prologue, Footprint::Block);
        }
        None => emit!(source, "copy_all<{len}>(vector, {});", source.parameter(vector)),
    }
    source.line("__syncthreads();");
    source.line("};");
}

/// A GEMM that no library takes, as a GEMV that treats the rows of one side as vectors.
pub(super) fn of_matmul(program: &Program, matmul: &Matmul) -> Kernel {
    let dot = |outer: &[Axis], axes: Vec<Axis>| {
        let [matrix, vector] = [&matmul.rhs, &matmul.lhs].map(|tensor| tensor.at(&[outer, &axes].concat()));
        Def::Dot { axes, matrix, vector }
    };
    Kernel { prologue: None, nests: vec![matmul.nest(program.buffers[matmul.out.buffer].dtype, dot)] }
}
