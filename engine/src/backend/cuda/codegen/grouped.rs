//! Gemv whose extents only the device knows: grouped ones, and plain ones with a size from the data.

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
        program::{Action, Grouped, Indices, Instruction, Matmul, Program, Strided},
        size::is_multiple,
    },
    passes::target::{GpuSpec, VECTOR_LOAD_BYTES},
};

const ROWS: usize = 0;
const COLUMNS: usize = 1;
const DEPTH: usize = 2;
/// With so few rows in a group, a product is bound by reading the matrices, which takes many small tiles.
const FEW_ROWS: usize = 32;

/// With this many groups for each row, rows seldom share a matrix.
const GROUPS_FOR_ROW: usize = 4;

const PIPELINE_STAGES: usize = 4;
/// For a pipeline's barriers, and the rooms through which its warps write.
const PIPELINE_EXTRA_BYTES: usize = 19 << 10;

/// Whether our own kernel should run `matmul`, as a library would work for the bound of a size from the data.
pub(crate) fn follows_data(program: &Program, matmul: &Matmul, target: GpuSpec) -> bool {
    let source = CudaSource::new(program, target);
    (matmul.shape.len(), matmul.summed) == (3, 1)
        && (matmul.lhs.strides[COLUMNS], matmul.rhs.strides[ROWS]) == (0, 0)
        && matmul.shape.iter().any(|extent| source.is_from_data(extent))
        && directions(&source, matmul, [0; 3]).is_some()
}

/// If the tensor cores can run it, whether each operand is contiguous along the depth, and not along its own side.
fn directions(
    source: &CudaSource,
    Matmul { shape, lhs, rhs, out, .. }: &Matmul,
    steps: [usize; 3],
) -> Option<[bool; 2]> {
    let dtype = source.dtype(lhs.buffer);
    let runs_along = |tensor: &Strided, step: usize, [dim, other]: [usize; 2], pack: usize| {
        let steps = [tensor.strides[other].into(), step.into(), tensor.offset.clone(), shape[dim].clone()];
        tensor.strides[dim] == 1 && steps.iter().all(|step: &Expr| is_multiple(step, pack))
    };
    let direction = |tensor: &Strided, step: usize, side: usize| {
        let fits = |dims: &[usize; 2]| runs_along(tensor, step, *dims, VECTOR_LOAD_BYTES / dtype.bytes());
        [[DEPTH, side], [side, DEPTH]].into_iter().find(fits).map(|[dim, _]| dim == DEPTH)
    };
    let suits = source.target.tensor_cores
        && dtype != dtype.widened()
        && runs_along(out, steps[2], [COLUMNS, ROWS], 2);
    Some([direction(lhs, steps[0], ROWS)?, direction(rhs, steps[1], COLUMNS)?]).filter(|_| suits)
}

/// Writes a plain product as one group of all rows. Gives the number of blocks.
pub(super) fn write_whole(source: &mut CudaSource, matmul: &Matmul) -> usize {
    emit!(source, "const auto span = [&](ix) {{ return Span{{0, {}}}; }};", source.expr(&matmul.shape[ROWS]));
    write_call(source, matmul, ROWS, &1.into(), [0; 3], None, false).min(source.target.blocks())
}

/// Gives the number of blocks. All these kernels are gates. So a second product over the same groups knows them from its
/// start, and can load constant matrices while the kernels ahead of it end.
pub(super) fn write(source: &mut CudaSource, grouped: &Grouped, earlier: &[Instruction]) -> usize {
    let Grouped { matmul, dim, groups, steps, starts, ends, lookup } = grouped;
    let are_settled = earlier.iter().any(|instruction| match &instruction.action {
        Action::Grouped(other) => {
            let is_launched = other.matmul.shape.iter().chain([&other.groups]).all(|size| size.bound() > 0);
            is_launched && (&other.starts, &other.ends) == (starts, ends)
        }
        _ => false,
    });
    let early = are_settled && source.is_constant(matmul.rhs.buffer);
    // Without a wait, the first cache may hold what was there before.
    let read = if early { "__ldcg" } else { "*" };
    let axes = Axis::over(std::slice::from_ref(groups));
    let [start, end] = [starts, ends].map(|list| format!("(ix){read}{}", source.address(&list.at(&axes))));
    emit!(source, "const auto span = [&](ix {}) {{ return Span{{{start}, {end}}}; }};", axes[0].var);
    write_call(source, matmul, *dim, groups, *steps, lookup.as_ref(), early)
}

fn write_call(
    source: &mut CudaSource,
    matmul: &Matmul,
    dim: usize,
    groups: &Expr,
    steps: [usize; 3],
    lookup: Option<&Indices>,
    early: bool,
) -> usize {
    source.is_gate = true;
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
    emit!(source, "return Product<{element}, {result}>{{{}, {}}};", matrices.join(", "), extents.join(", "));
    source.line("};");
    source.include(include_str!("grouped.cuh"));
    match lookup {
        Some(indices) => source.declare_lookup("find", &Axis::over(&matmul.shape[..1])[0], indices),
        None => source.line("const InOrder find = {};"),
    }
    let arguments = format!("{}, span, whole, find", source.expr(groups));

    let directions = directions(source, matmul, steps).filter(|&[is_along, _]| is_along || lookup.is_none());
    let Some([left, right]) = directions else {
        let elements =
            rows.saturating_mul(columns).saturating_mul(if by_depth { count } else { count.min(1) });
        source.count_to(elements);
        emit!(source, "multiply_by_elements<{element}, {}, {by_depth}>({arguments});", held_type(dtype));
        return elements.div_ceil(THREADS).min(source.target.blocks());
    };
    let pack = VECTOR_LOAD_BYTES / dtype.bytes();
    if !by_depth && left && right && rows.saturating_mul(GROUPS_FOR_ROW) <= count {
        let loads = matmul.shape[DEPTH].bound().div_ceil(WARP * pack).clamp(1, LOADS_IN_FLIGHT);
        let abreast = LOADS_IN_FLIGHT.div_ceil(loads);
        source.include(include_str!("product.cuh"));
        source.include(include_str!("grouped_vectors.cuh"));
        source.resident_blocks = 4;
        emit!(source, "multiply_by_vectors<{element}, {abreast}, {loads}, {early}>({arguments});");
        return rows * columns.div_ceil(abreast * THREADS / WARP);
    }
    let is_few = !by_depth && rows <= FEW_ROWS * count;
    let in_packs = [
        matmul.out.strides[ROWS].into(),
        steps[2].into(),
        matmul.out.offset.clone(),
        matmul.shape[COLUMNS].clone(),
    ];
    let tiles = |height: usize, width: usize| {
        let whole = rows.div_ceil(height);
        let down = if by_depth || count == 0 { count * whole } else { rows.min(whole + count - 1) };
        down.saturating_mul(columns.div_ceil(width))
    };
    if source.target.warpgroups
        && !is_few
        && columns > 2 * PANEL
        && in_packs.iter().all(|step| is_multiple(step, pack))
    {
        tensor_cores::include(source, &[PANEL]);
        source.include(include_str!("grouped_tiles.cuh"));
        source.include(include_str!("grouped_pipeline.cuh"));
        source.threads = 3 * 4 * WARP;
        source.reserve_stage(PIPELINE_STAGES * 6 * PANEL * PANEL * dtype.bytes() + PIPELINE_EXTRA_BYTES);
        emit!(
            source,
            "multiply_in_pipeline<{element}, {by_depth}, {left}, {right}, {PIPELINE_STAGES}>({arguments}, stage);"
        );
        source.count_to(tiles(2 * PANEL, 4 * PANEL));
        return tiles(2 * PANEL, 4 * PANEL).min(source.target.multiprocessors);
    }
    let (teams, most_panels, stages) = match (source.target.warpgroups, is_few) {
        (true, true) => (1, 1, 6),
        (true, false) => (2, 2, 4),
        (false, true) => (1, 1, 4),
        (false, false) => (2, 2, 2),
    };
    let panels = columns.div_ceil(PANEL).clamp(1, most_panels);
    let padding = tensor_cores::include(source, &[PANEL]);
    source.include(include_str!("grouped_tiles.cuh"));
    source.threads = teams * 4 * WARP;
    source.reserve_stage(stages * (teams + panels) * PANEL * (PANEL * dtype.bytes() + padding));
    let shape = format!("{element}, {by_depth}, {left}, {right}, {panels}, {stages}");
    emit!(source, "multiply_in_tiles<{shape}>({arguments}, stage);");
    let jobs = tiles(teams * PANEL, panels * PANEL);
    source.count_to(jobs);
    jobs.min(MOST_BLOCKS)
}
