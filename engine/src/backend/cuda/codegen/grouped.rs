//! Matmuls in groups, whose extents only the device knows.

use shardstep_sharding::Expr;

use super::{
    gemm::{self, Gemm, Spans},
    gemv::LOADS_IN_FLIGHT,
    launch::{THREADS, WARP},
    scalar::{held_type, stored_type},
    slot,
    source::{CudaSource, emit},
};
use crate::ir::{
    kernel::{Axis, VECTOR_LOAD_BYTES},
    local::index_along,
    program::{Groups, Matmul, Strided, choice::KernelKind},
};

const ROWS: usize = Groups::ROWS;
const COLUMNS: usize = Groups::COLUMNS;
const DEPTH: usize = Groups::DEPTH;

/// Gives the number of blocks, unless the selected kind is none of these. A kernel whose groups are settled knows them
/// from its start, and can load constant matrices while the kernels ahead of it end.
pub(super) fn write(source: &mut CudaSource, matmul: &Matmul, grouped: &Groups) -> Option<usize> {
    let Groups { dim, count: groups, starts, ends, .. } = grouped;
    let are_settled = [starts, ends].iter().all(|list| source.is_early(list.buffer));
    let early = are_settled && source.is_constant(matmul.rhs.buffer);
    let axes = Axis::over(std::slice::from_ref(groups));
    let [start, end] = [starts, ends].map(|list| format!("(ix){}", source.load(&list.at(&axes))));
    emit!(source, "const auto span = [&](ix {}) {{ return Span{{{start}, {end}}}; }};", axes[0].var);
    let KernelKind::TiledGemm { .. } = source.choice.kind else {
        return write_untiled(source, matmul, grouped, early);
    };
    let (nest, shape) =
        matmul.tiled(grouped, [&matmul.lhs, &matmul.out].map(|tensor| source.dtype(tensor.buffer))).ok()?;
    let groups = Some(Spans { by_depth: *dim == DEPTH, are_settled });
    let gemms = [Gemm { nest: &nest, shape, groups }];
    let fetchers = gemm::share_threads(source, &gemms);
    source.line("const ix block = blockIdx.x;");
    Some(gemms[0].write(source, fetchers, source.target.multiprocessors))
}

/// Each of these templates lets the next kernel start only after its own wait.
fn write_untiled(source: &mut CudaSource, matmul: &Matmul, grouped: &Groups, early: bool) -> Option<usize> {
    let &Groups { dim, count: ref groups, steps, .. } = grouped;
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
    let find = slot::finder(source, matmul.lhs.buffer);
    let arguments = format!("{}, span, whole, {find}", source.expr(groups));

    Some(match source.choice.kind {
        KernelKind::ScalarGemm => {
            let elements =
                rows.saturating_mul(columns).saturating_mul(if by_depth { count } else { count.min(1) });
            source.count_to(elements);
            emit!(source, "scalar_gemm<{element}, {}, {by_depth}>({arguments});", held_type(dtype));
            elements.div_ceil(THREADS).min(source.target.blocks())
        }
        KernelKind::GroupedGemv => {
            let packed = source.slot(matmul.rhs.buffer).and_then(|slot| slot.packed());
            let is_packed = packed.is_some();
            let width = packed.map_or(VECTOR_LOAD_BYTES / dtype.bytes(), |packed| packed.len());
            let matrix = slot::packed_loader(source, matmul.rhs.buffer, "stream")
                .unwrap_or_else(|| format!("[](const {element}* at) {{ return stream<{width}>(at); }}"));
            let step = WARP * width;
            let loads = matmul.shape[DEPTH].bound().div_ceil(step).clamp(1, LOADS_IN_FLIGHT);
            // Quantised weights need registers for their scales too.
            let abreast = (LOADS_IN_FLIGHT / if is_packed { 2 } else { 1 }).div_ceil(loads);
            source.include(include_str!("grouped_gemv.cuh"));
            source.resident_blocks = if is_packed { 3 } else { 4 };
            emit!(
                source,
                "grouped_gemv<{element}, {abreast}, {loads}, {width}, {early}>({arguments}, {matrix});"
            );
            rows * columns.div_ceil(abreast * THREADS / WARP)
        }
        _ => return None,
    })
}
