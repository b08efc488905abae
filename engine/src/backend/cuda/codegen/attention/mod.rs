//! Flash attention and its gradients. [`flash`] runs them on the tensor cores. Otherwise [`queries`] computes an output
//! alone, and `rows.cuh` all else.

mod flash;
mod paged;
mod queries;
mod score;

use super::{
    launch::{MOST_BLOCKS, THREADS, WARP},
    scalar::{constant, held_type, stored_type},
    slot,
    source::{CudaSource, emit},
};
use crate::ir::{
    kernel::Axis,
    program::{Attend, FlashPass, Strided, choice::KernelKind},
};

/// Each warp keeps a row of the result in shared memory or in registers.
const MOST_RESULT_BYTES: usize = 4096;

/// Gives the number of blocks, or the limit that the instruction passes.
pub(super) fn write(source: &mut CudaSource, attend: &Attend) -> Result<usize, String> {
    let (heads, dtype) = (Axis::over(&attend.batch), source.dtype(attend.q.buffer));
    let (count, rows) = (Axis::points(&heads), attend.out_rows().bound());
    if !attend.has_work() {
        return Ok(0);
    }
    let most_width = MOST_RESULT_BYTES / dtype.widened().bytes();
    if attend.key_width.max(attend.value_width) > most_width {
        return Err(format!("on a GPU, a head of {dtype} is at most {most_width} wide"));
    }
    if let (KernelKind::DecodeAttention, [Some(out), None]) = (source.choice.kind, &attend.outs) {
        return Ok(queries::write(source, attend, out));
    }

    source.include(include_str!("heads.cuh"));
    source.count_to(count.saturating_mul(rows));
    write_head(source, attend, &heads);
    let [queries, keys, reach] =
        [&attend.queries, &attend.keys, &attend.reach].map(|count| source.expr(count));
    let lengths = format!("Lengths{{{queries}, {keys}, {reach}}}");
    if source.choice.kind == KernelKind::FlashAttention {
        return Ok(flash::write(source, attend, &heads, &lengths));
    }
    let &Attend { key_width, value_width, pass, scale, summed_heads, .. } = attend;
    let shape =
        format!("{}, {key_width}, {value_width}, FlashPass::{pass:?}, {summed_heads}", stored_type(dtype));
    let arguments =
        format!("{} / {summed_heads}, {lengths}, {}, head", source.points(&heads), constant(scale, dtype));
    let [is_seen, _, change] = score::declare(source, attend);
    let [find_key, find_value] = [&attend.k, &attend.v].map(|tensor| slot::finder(source, tensor.buffer));
    source.include(include_str!("rows.cuh"));
    let slots = [is_seen, change, &find_key, &find_value].join(", ");
    emit!(source, "attend_by_rows<{shape}, {}>({arguments}, {slots});", held_type(dtype));
    Ok((count / summed_heads).saturating_mul(rows).div_ceil(THREADS / WARP).min(MOST_BLOCKS))
}

/// Whether the kernel can find its keys before the kernels ahead have ended.
fn reads_early(source: &CudaSource, attend: &Attend) -> bool {
    attend.key_lists().is_some_and(|lists| lists.into_iter().all(|list| source.is_early(list)))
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
        let (first, keys) = (source.load(&first.at(heads)), source.expr(&attend.keys));
        format!("(ix)lesser(greater({first}, 0ll), (i64)({keys}))")
    });
    let element = source.dtype(attend.q.buffer);
    let second = if attend.pass == FlashPass::Forward { element.widened() } else { element };
    let types = [stored_type(element), held_type(element), stored_type(second)].join(", ");
    emit!(source, "return Head<{types}>{{{}, {first}}};", matrices.join(", "));
    source.line("};");
}
