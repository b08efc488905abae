//! GEMMs whose extents only the device knows: grouped ones, and plain ones with a size from the data.

use shardstep_sharding::Expr;

use super::{
    gemv::LOADS_IN_FLIGHT,
    launch::{MOST_BLOCKS, THREADS, WARP},
    scalar::{held_type, stored_type},
    source::{CudaSource, emit},
    tensor_cores::{self, PANEL},
};
use crate::{
    ir::{
        kernel::Axis,
        local::index_along,
        program::{Grouped, Indices, Matmul, Strided, choice::KernelKind},
    },
    passes::target::VECTOR_LOAD_BYTES,
};

const ROWS: usize = Grouped::ROWS;
const COLUMNS: usize = Grouped::COLUMNS;
const DEPTH: usize = Grouped::DEPTH;
const WARPGROUP: usize = 4 * WARP;
const PIPELINE_STAGES: usize = 4;
/// For a pipeline's barriers, and the rooms through which its warps write.
const PIPELINE_EXTRA_BYTES: usize = 19 << 10;

/// Writes a plain GEMM as one group of all rows. Gives the number of blocks, unless the selected kind is none of these.
pub(super) fn write_whole(source: &mut CudaSource, matmul: &Matmul) -> Option<usize> {
    emit!(source, "const auto span = [&](ix) {{ return Span{{0, {}}}; }};", source.expr(&matmul.shape[ROWS]));
    Some(write_call(source, matmul, ROWS, &1.into(), [0; 3], None, false)?.min(source.target.blocks()))
}

/// As [`write_whole`]. A kernel whose groups are settled knows them from its start, and can load constant matrices
/// while the kernels ahead of it end.
pub(super) fn write(source: &mut CudaSource, grouped: &Grouped) -> Option<usize> {
    let Grouped { matmul, dim, groups, steps, starts, ends, lookup } = grouped;
    let are_settled = [starts, ends].iter().all(|list| source.choice.early.settled.contains(&list.buffer));
    let early = are_settled && source.is_constant(matmul.rhs.buffer);
    // Without a wait, the L1 cache may hold what was there before.
    let read = if early { "__ldcg" } else { "*" };
    let axes = Axis::over(std::slice::from_ref(groups));
    let [start, end] = [starts, ends].map(|list| format!("(ix){read}{}", source.address(&list.at(&axes))));
    emit!(source, "const auto span = [&](ix {}) {{ return Span{{{start}, {end}}}; }};", axes[0].var);
    write_call(source, matmul, *dim, groups, *steps, lookup.as_ref(), early)
}

/// Each of these templates lets the next kernel start only after its own wait.
fn write_call(
    source: &mut CudaSource,
    matmul: &Matmul,
    dim: usize,
    groups: &Expr,
    steps: [usize; 3],
    lookup: Option<&Indices>,
    early: bool,
) -> Option<usize> {
    let (dtype, count) = (source.dtype(matmul.lhs.buffer), groups.bound());
    let [rows, columns] = [ROWS, COLUMNS].map(|dim| matmul.shape[dim].bound());
    let (element, by_depth, group) = (stored_type(dtype), dim == DEPTH, index_along(0, groups));
    let operands =
        [(&matmul.lhs, [ROWS, DEPTH]), (&matmul.rhs, [COLUMNS, DEPTH]), (&matmul.out, [ROWS, COLUMNS])];
    let matrix = |((tensor, [row, column]), step): ((&Strided, [usize; 2]), usize)| {
        let start = source.pointer(tensor.buffer, &(Expr::from(group) * step + &tensor.offset));
        format!("{{{start}, {}, {}}}", tensor.strides[row], tensor.strides[column])
    };
    let matrices: Vec<_> = operands.into_iter().zip(steps).map(matrix).collect();
    let extents: Vec<_> = matmul.shape.iter().map(|extent| source.expr(extent)).collect();
    emit!(source, "const auto whole = [&](ix {group}) {{");
    let result = stored_type(source.dtype(matmul.out.buffer));
    emit!(source, "return Gemm<{element}, {result}>{{{}, {}}};", matrices.join(", "), extents.join(", "));
    source.line("};");
    source.include(include_str!("grouped.cuh"));
    match lookup {
        Some(indices) => source.declare_lookup("find", &Axis::over(&matmul.shape[..1])[0], indices),
        None => source.line("const InOrder find = {};"),
    }
    let arguments = format!("{}, span, whole, find", source.expr(groups));

    let tiles = |height: usize, width: usize| {
        let whole = rows.div_ceil(height);
        let down = if by_depth || count == 0 { count * whole } else { rows.min(whole + count - 1) };
        down.saturating_mul(columns.div_ceil(width))
    };
    Some(match source.choice.kind {
        KernelKind::ScalarGemm => {
            let elements =
                rows.saturating_mul(columns).saturating_mul(if by_depth { count } else { count.min(1) });
            source.count_to(elements);
            emit!(source, "scalar_gemm<{element}, {}, {by_depth}>({arguments});", held_type(dtype));
            elements.div_ceil(THREADS).min(source.target.blocks())
        }
        KernelKind::GroupedGemv => {
            let step = WARP * VECTOR_LOAD_BYTES / dtype.bytes();
            let loads = matmul.shape[DEPTH].bound().div_ceil(step).clamp(1, LOADS_IN_FLIGHT);
            let abreast = LOADS_IN_FLIGHT.div_ceil(loads);
            source.include(include_str!("gemv.cuh"));
            source.include(include_str!("grouped_gemv.cuh"));
            source.resident_blocks = 4;
            emit!(source, "grouped_gemv<{element}, {abreast}, {loads}, {early}>({arguments});");
            rows * columns.div_ceil(abreast * THREADS / WARP)
        }
        KernelKind::PipelinedGemm { k_major: [left, right] } => {
            tensor_cores::include(source, &[PANEL]);
            source.include(include_str!("grouped_tiles.cuh"));
            source.include(include_str!("grouped_pipeline.cuh"));
            source.threads = 3 * WARPGROUP;
            source.reserve_stage(PIPELINE_STAGES * 6 * PANEL * PANEL * dtype.bytes() + PIPELINE_EXTRA_BYTES);
            let shape = format!("{element}, {by_depth}, {left}, {right}, {PIPELINE_STAGES}");
            emit!(source, "pipelined_gemm<{shape}>({arguments}, stage);");
            source.count_to(tiles(2 * PANEL, 4 * PANEL));
            tiles(2 * PANEL, 4 * PANEL).min(source.target.multiprocessors)
        }
        KernelKind::TiledGemm { k_major: [left, right], is_skinny } => {
            let (warpgroups, most_panels, stages) = match (source.target.warpgroups, is_skinny) {
                (true, true) => (1, 1, 6),
                (true, false) => (2, 2, 4),
                (false, true) => (1, 1, 4),
                (false, false) => (2, 2, 2),
            };
            let panels = columns.div_ceil(PANEL).clamp(1, most_panels);
            let padding = tensor_cores::include(source, &[PANEL]);
            source.include(include_str!("grouped_tiles.cuh"));
            source.threads = warpgroups * WARPGROUP;
            source.reserve_stage(stages * (warpgroups + panels) * PANEL * (PANEL * dtype.bytes() + padding));
            let shape = format!("{element}, {by_depth}, {left}, {right}, {panels}, {stages}");
            emit!(source, "tiled_gemm<{shape}>({arguments}, stage);");
            let jobs = tiles(warpgroups * PANEL, panels * PANEL);
            source.count_to(jobs);
            jobs.min(MOST_BLOCKS)
        }
        _ => return None,
    })
}
