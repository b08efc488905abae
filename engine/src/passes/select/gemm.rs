//! Chooses among the kernels of matmuls.

use shardstep_sharding::Expr;

use crate::{
    ir::{
        kernel::{Axis, Kernel, Nest, VECTOR_LOAD_BYTES},
        program::{
            Groups, Matmul, Program, Strided,
            blas::{self, BlasCalls},
            choice::{KernelChoice, KernelKind},
            gemm::BatchedGemm,
            slot::Slot,
            tiled::{LARGE_VOLUME, MOST_SKINNY_ROWS, SMALL_VOLUME, TiledMatmul},
        },
        size::{is_from_data, is_multiple},
    },
    passes::target::GpuSpec,
};

/// With this many groups for each row, rows seldom share a matrix.
const GROUPS_FOR_ROW: usize = 4;

/// For a kernel whose nests have matmuls.
pub(super) fn fused(program: &Program, kernel: &Kernel, gpu: GpuSpec) -> KernelChoice {
    if !kernel.nests.iter().any(Nest::has_gemm) {
        return KernelChoice::new(KernelKind::Gemv, "few vectors share each matrix");
    }
    match kernel.nests.iter().try_for_each(|nest| tiled(program, nest, gpu).map(drop)) {
        Ok(()) if kernel.nests.iter().all(|nest| Axis::points(&nest.outer) == 0) => {
            KernelChoice::new(KernelKind::Gemv, "there is no result")
        }
        Ok(()) if kernel.slots.iter().filter_map(|nest| Slot::of(nest, 1)).any(|slot| slot.has_windows()) => {
            on_tiles(false, "it loads the windows of an image")
        }
        Ok(()) if kernel.nests.iter().all(|nest| nest.vectors() <= MOST_SKINNY_ROWS) => {
            on_tiles(true, "it is bound by reading its matrices")
        }
        Ok(()) => on_tiles(false, "a size varies"),
        Err(obstacle) => KernelChoice::slow(KernelKind::Gemv, obstacle),
    }
}

pub(super) fn plain(program: &Program, matmul: &Matmul, gpu: GpuSpec) -> KernelChoice {
    let bounds: Vec<_> = matmul.shape.iter().map(Expr::bound).collect();
    let library = BlasCalls::of(matmul, &program.buffers, &bounds).map(drop);
    let own = tiled(program, &matmul.as_nest(program.buffers[matmul.out.buffer].dtype), gpu);
    let is_half = program.buffers[matmul.lhs.buffer].dtype.is_half();
    let volume = bounds.iter().copied().fold(1, usize::saturating_mul);
    let is_large = volume > SMALL_VOLUME;
    let varies = matmul.shape.iter().any(|extent| extent.known().is_none());
    let pack = VECTOR_LOAD_BYTES / program.buffers[matmul.out.buffer].dtype.bytes();
    let follows_data = matmul.shape.iter().any(|extent| is_from_data(extent, &program.symbols));
    let reason = match library {
        _ if volume == 0 || (!is_large && !is_half) => None,
        // A library would work for the bound of that size.
        _ if follows_data => Some("a size comes from the data"),
        _ if varies && own.is_ok() && volume > LARGE_VOLUME => {
            return KernelChoice::new(KernelKind::BoundedGemm, "a size varies");
        }
        Err(obstacle) => Some(obstacle),
        _ if is_large && varies => Some("a size varies"),
        _ if is_half
            && is_large
            && matmul.out.strides.iter().any(|&step| step > 1 && !step.is_multiple_of(pack)) =>
        {
            Some("the result's rows are not aligned")
        }
        _ => None,
    };
    match (reason, own, library) {
        (Some(reason), Ok(shape), _) => {
            on_tiles(Axis::points(&shape.rows) <= MOST_SKINNY_ROWS && shape.batch.len() < 2, reason)
        }
        (.., Ok(())) => KernelChoice::new(KernelKind::LibraryGemm, "it is a plain GEMM"),
        (.., Err(obstacle))
            if varies
                && blas::check_frozen(matmul, &program.buffers).is_ok()
                && BatchedGemm::of(matmul, &bounds).is_some() =>
        {
            KernelChoice::slow(
                KernelKind::LibraryGemm,
                format!("at the largest sizes a GEMV stands in, as {obstacle}"),
            )
        }
        (.., Err(obstacle)) => KernelChoice::slow(KernelKind::Gemv, obstacle),
    }
}

pub(super) fn grouped(program: &Program, matmul: &Matmul, grouped: &Groups, gpu: GpuSpec) -> KernelChoice {
    let Matmul { shape, lhs, rhs, out, .. } = matmul;
    let (dtype, by_rows) = (program.buffers[lhs.buffer].dtype, grouped.dim == Groups::ROWS);
    let [rows, columns, groups] =
        [&shape[Groups::ROWS], &shape[Groups::COLUMNS], &grouped.count].map(Expr::bound);
    let has_work = ![rows, columns, groups].contains(&0);
    let is_along_depth = |matrix: &Strided, side: usize, step: usize| {
        let pack = VECTOR_LOAD_BYTES / dtype.bytes();
        matrix.strides[Groups::DEPTH] == 1
            && [matrix.strides[side], step].iter().all(|stride| stride.is_multiple_of(pack))
            && [&matrix.offset, &shape[Groups::DEPTH]].iter().all(|size| is_multiple(size, pack))
    };
    let are_rows_alone = by_rows
        && rows.saturating_mul(GROUPS_FOR_ROW) <= groups
        && is_along_depth(lhs, Groups::ROWS, 0)
        && is_along_depth(rhs, Groups::COLUMNS, grouped.steps[1]);
    let tiled = gpu
        .check_tensor_cores(dtype)
        .and_then(|()| Ok(matmul.tiled(grouped, [dtype, program.buffers[out.buffer].dtype])?));
    let choice = match tiled {
        _ if are_rows_alone && dtype.is_half() && gpu.tensor_cores => {
            KernelChoice::new(KernelKind::GroupedGemv, "rows seldom share a group")
        }
        Ok(_) if has_work => {
            on_tiles(by_rows && rows / groups <= MOST_SKINNY_ROWS / 4, "the groups come from the data")
        }
        Ok(_) => KernelChoice::new(KernelKind::ScalarGemm, "there is no result"),
        Err(obstacle) => KernelChoice::slow(KernelKind::ScalarGemm, obstacle),
    };
    // All these kernels trigger late, but one without a result is never launched.
    KernelChoice { triggers_late: has_work, ..choice }
}

/// Such a kernel lets the next one start once its last loads are under way.
fn on_tiles(is_skinny: bool, reason: &'static str) -> KernelChoice {
    KernelChoice { triggers_late: true, ..KernelChoice::new(KernelKind::TiledGemm { is_skinny }, reason) }
}

/// Fails with what keeps the matmuls of `nest` off the tensor cores.
fn tiled(program: &Program, nest: &Nest, gpu: GpuSpec) -> Result<TiledMatmul, String> {
    let dtype = program.buffers[nest.vector().ok_or("there is no matmul")?].dtype;
    gpu.check_tensor_cores(dtype)?;
    Ok(TiledMatmul::of(nest, dtype)?)
}
