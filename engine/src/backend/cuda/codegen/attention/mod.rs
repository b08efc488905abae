//! Flash attention and its gradients. Many queries of half floats go to the tensor cores in `tiles.cuh`. Otherwise
//! [`queries`] computes an output alone, and `rows.cuh` all else.

mod queries;

use super::{
    launch::{MOST_BLOCKS, THREADS, WARP},
    scalar::{constant, held_type, stored_type},
    source::{CudaSource, emit},
    tensor_cores,
};
use crate::ir::{
    kernel::Axis,
    program::{Attend, FlashPass, Strided, choice::KernelKind},
};

/// Each warp keeps a row of the result in shared memory or in registers.
const MOST_RESULT_BYTES: usize = 4096;
/// The side of the tensor cores' products, and so a warp's rows in a tile.
const FRAGMENT: usize = 16;
/// Up to this width of a key and a value together, the registers hold more rows.
const NARROW_WIDTH: usize = 128;
const STAGE_ALIGNMENT: usize = 1024;
/// The steps' worth of other rows in shared memory.
const STAGES: usize = 3;
/// Small blocks hide each other's waits better than the warps of a large one do.
const TILE_WARPS: usize = 4;
/// The tiles of so many heads start together that their other rows take up this much of the cache.
const CACHED_BYTES: usize = 4 << 20;

/// Gives the number of blocks, or the limit that the instruction passes.
pub(super) fn write(source: &mut CudaSource, attend: &Attend) -> Result<usize, String> {
    let (heads, dtype) = (Axis::over(&attend.batch), source.dtype(attend.q.buffer));
    let (count, rows) = (Axis::points(&heads), attend.out_rows().bound());
    let has_width =
        attend.outs.iter().zip(attend.out_widths()).any(|(out, width)| out.is_some() && width > 0);
    if count == 0 || rows == 0 || !has_width {
        return Ok(0);
    }
    let most_width = MOST_RESULT_BYTES / dtype.widened().bytes();
    if attend.key_width.max(attend.value_width) > most_width {
        return Err(format!("on a GPU, a head of {dtype} is at most {most_width} wide"));
    }
    let is_tiled = source.choice.kind == KernelKind::FlashAttention;
    if let (KernelKind::DecodeAttention, [Some(out), None]) = (source.choice.kind, &attend.outs) {
        return Ok(queries::write(source, attend, out));
    }

    source.include(include_str!("heads.cuh"));
    source.count_to(count.saturating_mul(rows));
    write_head(source, attend, &heads);
    let &Attend { key_width, value_width, pass, scale, .. } = attend;
    let shape = format!("{}, {key_width}, {value_width}, FlashPass::{pass:?}", stored_type(dtype));
    let [queries, keys, reach] =
        [&attend.queries, &attend.keys, &attend.reach].map(|count| source.expr(count));
    let lengths = format!("Lengths{{{queries}, {keys}, {reach}}}");
    let arguments = format!("{}, {lengths}, {}, head", source.points(&heads), constant(scale, dtype));
    if !is_tiled {
        source.include(include_str!("rows.cuh"));
        emit!(source, "attend_by_rows<{shape}, {}>({arguments});", held_type(dtype));
        return Ok(count.saturating_mul(rows).div_ceil(THREADS / WARP).min(MOST_BLOCKS));
    }
    let (is_narrow, row_bytes) =
        (key_width + value_width <= NARROW_WIDTH, (key_width + value_width) * dtype.bytes());
    // As many blocks and other rows as the registers allow.
    let (resident_blocks, others) = match (is_narrow, pass) {
        (true, FlashPass::Forward) => (4, 64),
        (true, FlashPass::Dq) => (3, 64),
        (true, _) => (2, 64),
        (false, _) => (2, 32),
    };
    let head_bytes = attend.queries.bound().max(attend.keys.bound()).saturating_mul(row_bytes);
    let together = CACHED_BYTES.div_ceil(head_bytes).saturating_mul(sharers(attend)).min(MOST_BLOCKS);
    (source.threads, source.resident_blocks) = (TILE_WARPS * WARP, resident_blocks);
    let padding = 2 * tensor_cores::include(source, &[key_width, value_width]);
    source.reserve_stage(
        STAGES * (others * (row_bytes + padding + 2 * size_of::<f32>())).next_multiple_of(STAGE_ALIGNMENT),
    );
    source.include(include_str!("tiles.cuh"));
    emit!(source, "attend_in_tiles<{shape}, {others}, {STAGES}, {together}>({arguments}, stage);");
    Ok(count.saturating_mul(rows.div_ceil(TILE_WARPS * FRAGMENT)).min(MOST_BLOCKS))
}

/// How many heads in a row meet the same other rows, as the queries of a group in GQA do its keys and values.
fn sharers(attend: &Attend) -> usize {
    let is_shared = |&dim: &usize| {
        attend.pass != FlashPass::DkDv && attend.k.strides[dim] == 0 && attend.v.strides[dim] == 0
    };
    let shared = (0..attend.batch.len()).rev().take_while(is_shared);
    shared.map(|dim| attend.batch[dim].bound()).fold(1, usize::saturating_mul)
}

/// Declares `head`, which finds the operands at a point of `heads`.
fn write_head(source: &mut CudaSource, attend: &Attend, heads: &[Axis]) {
    source.line("const auto head = [&](ix number) {");
    source.declare_point(heads, "number");
    let mut matrix =
        |tensor: Option<&Strided>| match tensor.map(|tensor| (tensor, &tensor.strides[heads.len()..])) {
            Some((tensor, [row, column])) => {
                format!("{{{}, {row}, {column}}}", source.address(&tensor.at(heads)))
            }
            _ => "{}".into(),
        };
    let given = [0, 1, 2].map(|at| attend.given.as_ref().map(|given| &given[at]));
    let inputs = [Some(&attend.q), Some(&attend.k), Some(&attend.v)].into_iter().chain(given);
    let matrices: Vec<_> = inputs.chain(attend.outs.iter().map(Option::as_ref)).map(&mut matrix).collect();
    let first = attend.first_key.as_ref().map_or("0".into(), |first| {
        let (address, keys) = (source.address(&first.at(heads)), source.expr(&attend.keys));
        format!("(ix)lesser(greater(*{address}, 0ll), (i64)({keys}))")
    });
    let element = source.dtype(attend.q.buffer);
    let second = if attend.pass == FlashPass::Forward { element.widened() } else { element };
    let types = [stored_type(element), held_type(element), stored_type(second)].join(", ");
    emit!(source, "return Head<{types}>{{{}, {first}}};", matrices.join(", "));
    source.line("};");
}
