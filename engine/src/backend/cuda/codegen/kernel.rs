//! A kernel of several nests, each with its own range of blocks.

use std::collections::BTreeSet;

use super::{
    column_sums::ColumnSums,
    gemm::{self, Gemm},
    gemv::Gemv,
    nest::{self, Footprint},
    scalar::stored_type,
    source::{CudaSource, emit},
};
use crate::ir::{
    kernel::{Axis, BufferId, Kernel, MOST_SHARED_BYTES, Nest},
    program::tiled::TiledMatmul,
};

/// Blocks of a GEMV for each multiprocessor. They leave room for the next kernel to start its own loads.
const GEMV_BLOCKS: usize = 2;

/// Gives the number of blocks.
pub(super) fn write(source: &mut CudaSource, kernel: &Kernel) -> usize {
    let has_work = |nest: &&Nest| Axis::points(&nest.outer) > 0 && Axis::points(&nest.inner) > 0;
    let mut nests: Vec<_> = kernel.nests.iter().filter(has_work).map(|nest| (nest, Gemv::of(nest))).collect();
    let mut with_columns = Vec::new();
    for rows in &kernel.nests {
        let Some(at) = nests.iter().position(|(nest, _)| nest.reduces_columns_of(rows)) else { continue };
        let Some(sums) = ColumnSums::new(source, nests[at].0) else { continue };
        with_columns.push((rows, sums));
        nests.remove(at);
    }
    let room = if nests.len() == 1 { Footprint::Kernel } else { Footprint::Device };
    match kernel.nests[0].vector() {
        Some(vector) => write_prepare(source, kernel, vector),
        None => {
            prefetch_constants(source, &kernel.nests);
            source.line("await_earlier_kernels();");
        }
    }
    let shares: Vec<_> =
        nests.iter().map(|(_, gemv)| gemv.as_ref().map_or(0, |gemv| gemv.bytes(source))).collect();
    share_blocks(source, &shares, source.target.multiprocessors * GEMV_BLOCKS, |source, at, blocks| {
        match &nests[at] {
            (_, Some(gemv)) => gemv.write(source, blocks),
            &(nest, None) => match with_columns.iter().find(|(rows, _)| std::ptr::eq(*rows, nest)) {
                Some((_, sums)) => nest::write_with_columns(source, nest, sums),
                None => nest::write(source, nest, room),
            },
        }
    })
}

/// The same for nests whose matmuls go to the tensor cores; `None` if one cannot.
pub(super) fn write_tiled(source: &mut CudaSource, kernel: &Kernel) -> Option<usize> {
    let gemm = |nest| {
        let shape = TiledMatmul::of(nest, source.dtype(nest.vector()?)).ok()?;
        Some(Gemm { nest, shape, groups: None })
    };
    let gemms: Vec<_> =
        kernel.nests.iter().filter(|nest| Axis::points(&nest.outer) > 0).map(gemm).collect::<Option<_>>()?;
    let fetchers = gemm::share_threads(source, &gemms);
    let shares: Vec<_> = gemms.iter().map(|gemm| gemm.bytes(source)).collect();
    let blocks = source.target.multiprocessors;
    Some(share_blocks(source, &shares, blocks, |source, at, blocks| {
        gemms[at].write(source, fetchers, blocks)
    }))
}

/// Gives each part a range of blocks. `write` is offered its share of `blocks`, and says how many it needs.
fn share_blocks(
    source: &mut CudaSource,
    shares: &[usize],
    blocks: usize,
    write: impl Fn(&mut CudaSource, usize, usize) -> usize,
) -> usize {
    let per_share = blocks as f64 / shares.iter().map(|&share| share.max(1) as f64).sum::<f64>();
    source.line("ix block = blockIdx.x;");
    let mut total = 0;
    for (number, &share) in shares.iter().enumerate() {
        emit!(source, "if (block < BLOCKS_{number}) {{");
        let blocks = write(source, number, ((share.max(1) as f64 * per_share) as usize).max(1));
        source.define(&format!("BLOCKS_{number}"), blocks);
        source.line("return;");
        source.line("}");
        emit!(source, "block -= BLOCKS_{number};");
        total += blocks;
    }
    total
}

/// Small constants, such as the gains of a norm, set out for the cache before the kernels ahead have ended.
fn prefetch_constants(source: &mut CudaSource, nests: &[Nest]) {
    for buffer in BTreeSet::from_iter(nests.iter().flat_map(Nest::reads)) {
        if source.is_constant(buffer) && source.bytes(buffer) <= MOST_SHARED_BYTES {
            emit!(
                source,
                "if (blockIdx.x < 8) prefetch_all({}, {});",
                source.parameter(buffer),
                source.bytes(buffer)
            );
        }
    }
}

/// Declares `prepare`, which leaves a GEMV's vector in shared memory if it fits there.
fn write_prepare(source: &mut CudaSource, kernel: &Kernel, vector: BufferId) {
    source.include(include_str!("gemv.cuh"));
    if !(1..=MOST_SHARED_BYTES).contains(&source.bytes(vector)) {
        return source.line("const auto prepare = [] {};");
    }
    let len = source.len(vector);
    emit!(source, "__shared__ __align__(16) {} vector[{len}];", stored_type(source.dtype(vector)));
    prefetch_constants(source, kernel.prologue.as_slice());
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
    if kernel.stores_vector {
        emit!(source, "if (blockIdx.x == 0) copy_all<{len}>({}, vector);", source.parameter(vector));
    }
    source.line("};");
}
