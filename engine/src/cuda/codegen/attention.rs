//! How threads share the queries and keys of attention, and the call of `attention.cuh`.

use super::{
    PACK_BYTES, THREADS, WARP,
    scalar::{constant, held_type, stored_type},
    source::{Source, emit, is_multiple},
};
use crate::{
    DType,
    compile::{
        nest::Axis,
        program::{Attend, Strided},
    },
    graph::Scalar,
};

/// Each warp of a block keeps a result in shared memory.
const MOST_RESULT_BYTES: usize = 4096;
/// The packs of keys that a thread loads, with as many of values, before it uses any.
const LOADS_IN_FLIGHT: usize = 6;
/// Merging a query's splits takes a pass over them.
const MOST_SPLITS: usize = 16;

/// Gives the number of blocks, or the limit that the instruction passes.
pub(super) fn write(source: &mut Source, attend: &Attend) -> Result<usize, String> {
    let &Attend { key_width, value_width, .. } = attend;
    let axes = Axis::over(&[&attend.batch[..], std::slice::from_ref(&attend.queries)].concat());
    let (rows, dtype) = (Axis::points(&axes), source.dtype(attend.out.buffer));
    if rows == 0 || value_width == 0 {
        return Ok(0);
    }
    let most_width = MOST_RESULT_BYTES / dtype.widened().bytes();
    if key_width.max(value_width) > most_width {
        return Err(format!("on a GPU, a head of {dtype} is at most {most_width} wide"));
    }

    let pack = pack(attend, dtype);
    let packs = key_width.max(value_width) / pack;
    let lanes = packs.next_power_of_two().min(WARP);
    let loads = (LOADS_IN_FLIGHT / packs.div_ceil(lanes)).max(1);
    // A query gets a whole block, and then several, only while there are too few to fill the device.
    let room = source.target.blocks() / 2;
    let team = if rows > room { WARP } else { THREADS };
    let rounds = attend.keys.bound().div_ceil(THREADS / lanes * loads);
    let splits = rounds.min(room / rows).clamp(1, MOST_SPLITS);
    let counters = if splits > 1 { source.reserve_counters(rows) } else { None };
    let (splits, counters) = counters.map_or((1, "nullptr".into()), |counters| (splits, counters));
    let share_bytes = (value_width + 2) * dtype.widened().bytes();
    let shares = source.reserve_workspace(if splits > 1 { rows * splits * share_bytes } else { 0 });
    source.reserve_stage(THREADS / WARP * share_bytes);
    source.include(include_str!("attention.cuh"));

    write_query(source, attend, &axes);
    let Attend { q, k, v, out, .. } = attend;
    let step = |tensor: &Strided, back: usize| tensor.strides[tensor.strides.len() - back].to_string();
    let steps = [step(q, 1), step(k, 1), step(v, 1), step(out, 1), step(k, 2), step(v, 2)].join(", ");
    let lowest = if dtype == DType::F64 { f64::MIN } else { f32::MIN.into() };
    let [scale, lowest] = [attend.options.scale, Scalar::float(lowest)].map(|x| constant(x, dtype));
    let early = attend.first_key.as_ref().is_none_or(|first| source.is_constant(first.buffer));
    let shape = format!("{key_width}, {value_width}, {pack}, {lanes}, {loads}, {team}, {splits}, {early}");
    let live = source.points(&axes);
    emit!(source, "attend<{}, {}, {shape}>(", stored_type(dtype), held_type(dtype));
    emit!(source, "    {live}, {scale}, {lowest}, Steps{{{steps}}}, stage, {counters}, {shares}, query);");
    Ok((rows * splits).div_ceil(THREADS / team).min(source.target.blocks()))
}

/// The most elements that every load of a query, key or value can take at once.
fn pack(attend: &Attend, dtype: DType) -> usize {
    let fits = |n: usize, tensor: &Strided, width: usize| {
        let [outer @ .., 1] = &tensor.strides[..] else { return false };
        is_multiple(&tensor.offset, n) && outer.iter().chain([&width]).all(|count| count.is_multiple_of(n))
    };
    let tensors =
        [(&attend.q, attend.key_width), (&attend.k, attend.key_width), (&attend.v, attend.value_width)];
    let fits_all =
        |n: usize| n.is_power_of_two() && tensors.iter().all(|&(tensor, width)| fits(n, tensor, width));
    (1..=PACK_BYTES / dtype.bytes()).rfind(|&n| fits_all(n)).unwrap_or(1)
}

/// Declares `query`, which finds the operands of the query at a point of `axes`.
fn write_query(source: &mut Source, attend: &Attend, axes: &[Axis]) {
    let (batch, query) = (&axes[..attend.batch.len()], &axes[attend.batch.len()]);
    source.line("const auto query = [&](ix row) {");
    source.declare_point(axes, "row");
    let end = match attend.options.causal {
        true => &attend.keys - &attend.queries + query.var + 1,
        false => attend.keys.clone(),
    };
    emit!(source, "const ix end = most({}, 0);", source.expr(&end));
    let first = attend.first_key.as_ref().map_or("0".into(), |first| {
        format!("(ix)lesser(greater(*{}, 0ll), (i64)end)", source.address(&first.at(batch)))
    });
    let operands = [attend.q.at(axes), attend.k.at(batch), attend.v.at(batch), attend.out.at(axes)];
    let operands = operands.map(|access| source.address(&access)).join(", ");
    let element = stored_type(source.dtype(attend.out.buffer));
    emit!(source, "return Query<{element}>{{{operands}, {first}, end}};");
    source.line("};");
}
