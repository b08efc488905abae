//! Reductions down the columns of a matrix, such as the gradient of a bias. A block takes a strip of neighbouring
//! columns and a part of their length. The last to arrive joins the parts, in a fixed order.

use super::{
    launch::{THREADS, WARP},
    point::{Point, PointWork},
    reduction::{BlockReduction, ReductionLoop},
    source::{CudaSource, emit},
};
use crate::ir::kernel::{Axis, Nest};

/// Shorter columns are left to a thread each.
const LEAST_LENGTH: usize = 128;
const LEAST_COLUMNS: usize = 16;
/// The columns of a block.
const STRIP: usize = 64;
/// The elements of a column that are worth a thread of their own.
const SHARE: usize = 4;

/// Whether the outer points of a nest are such columns.
pub(super) fn suits(nest: &Nest, passes: &[ReductionLoop]) -> bool {
    let fits = |pass: &ReductionLoop| {
        pass.point.given.is_empty()
            && pass.runs_across(&nest.outer)
            && Axis::points(pass.axes) >= LEAST_LENGTH
    };
    !passes.is_empty() && Axis::points(&nest.outer) >= LEAST_COLUMNS && passes.iter().all(fits)
}

/// Gives the number of blocks. `stores` writes what the one thread of a column does with the results.
pub(super) fn write(
    source: &mut CudaSource,
    nest: &Nest,
    passes: &[ReductionLoop],
    stores: impl Fn(&mut CudaSource),
) -> usize {
    let last = &nest.outer[nest.outer.len() - 1];
    let width = passes.iter().map(|pass| pass.point.width_along(source, last, STRIP)).min().unwrap_or(1);
    let (abreast, strips) = (STRIP / width, Axis::points(&nest.outer).div_ceil(STRIP));
    let depth = THREADS / abreast;
    let longest = passes.iter().map(|pass| Axis::points(pass.axes)).max().unwrap_or(1);
    let parts = (source.target.blocks() / 2 / strips).min(longest.div_ceil(depth * SHARE));
    let counters = if parts > 1 { source.reserve_counters(strips) } else { None };
    let parts = if counters.is_some() { parts } else { 1 };
    let reductions = passes.iter().flat_map(|pass| &pass.reductions);
    source.include(include_str!("columns.cuh"));
    source.reserve_stage(THREADS / WARP * STRIP * size_of::<f64>());

    let columns = source.points(&nest.outer);
    emit!(source, "const ix strip = block % {strips}, part = block / {strips};");
    for BlockReduction { id, dtype, start, .. } in reductions.clone() {
        emit!(source, "{dtype} c{id}[{width}] = {{{}}};", vec![&start[..]; width].join(", "));
    }
    emit!(
        source,
        "if (const ix row = strip * {STRIP} + threadIdx.x % {abreast} * {width}; row < {columns}) {{"
    );
    source.line("const int e = 0;");
    source.declare_point(&nest.outer, "row");
    for pass in passes {
        let (length, step) = (source.points(pass.axes), parts * depth);
        emit!(source, "#pragma unroll {SHARE}");
        emit!(
            source,
            "for (ix at = part * {depth} + threadIdx.x / {abreast}; at < {length}; at += {step}) {{"
        );
        source.declare_point(pass.axes, "at");
        Point::new(nest, PointWork::FoldApart(pass.ids()))
            .write_vectorised(source, Some((last, width)).filter(|_| width > 1));
        source.line("}");
    }
    source.line("}");
    for reduction @ BlockReduction { id, dtype, .. } in reductions.clone() {
        emit!(source, "{dtype} v{id} = join_threads<{STRIP}>(c{id}, {}, stage);", reduction.closure());
    }
    if let Some(counters) = counters {
        for BlockReduction { id, dtype, .. } in reductions.clone() {
            let shares = source.reserve_workspace(strips * parts * STRIP * size_of::<f64>());
            emit!(source, "{dtype}* const parts{id} = ({dtype}*){shares} + strip * {};", parts * STRIP);
            emit!(source, "if (threadIdx.x < {STRIP}) parts{id}[part * {STRIP} + threadIdx.x] = v{id};");
        }
        emit!(source, "if (!arrives_last({counters} + strip, {parts})) return;");
        for reduction @ BlockReduction { id, dtype, start, .. } in reductions {
            let closure = reduction.closure();
            emit!(
                source,
                "v{id} = join_parts<{STRIP}, {parts}, {dtype}>(parts{id}, {start}, {closure}, stage);"
            );
        }
    }
    emit!(source, "const ix row = strip * {STRIP} + threadIdx.x, lane = 0;");
    emit!(source, "const bool live = threadIdx.x < {STRIP} && row < {columns};");
    source.declare_point(&nest.outer, "row");
    stores(source);
    strips * parts
}
