//! How threads share the queries and keys of attention's output, and the call of `queries.cuh`.

use super::reads_early;
use crate::{
    backend::cuda::codegen::{
        launch::{THREADS, WARP},
        scalar::{constant, held_type, stored_type},
        slot,
        source::{CudaSource, emit},
    },
    dtype::DType,
    ir::{
        graph::scalar::Scalar,
        kernel::{Axis, VECTOR_LOAD_BYTES},
        program::{Attend, Strided},
    },
};

/// The packs of keys that a thread loads, with as many of values, before it uses any.
const LOADS_IN_FLIGHT: usize = 6;
/// Merging a query's splits takes a pass over them.
const MOST_SPLITS: usize = 16;

/// Gives the number of blocks. There must be work to do.
pub(super) fn write(source: &mut CudaSource, attend: &Attend, out: &Strided) -> usize {
    let &Attend { key_width, value_width, .. } = attend;
    let axes = Axis::over(&[&attend.batch[..], std::slice::from_ref(&attend.queries)].concat());
    let (rows, dtype) = (Axis::points(&axes), source.dtype(out.buffer));
    let pack = pack(attend, dtype);
    let packs = key_width.max(value_width) / pack;
    let lanes = packs.next_power_of_two().min(WARP);
    let loads = (LOADS_IN_FLIGHT / packs.div_ceil(lanes)).max(1);
    // A query gets a whole block, and then several, only while there are too few to fill the device.
    let room = source.target.blocks() / 2;
    let query_threads = if rows > room { WARP } else { THREADS };
    let rounds = attend.keys.bound().div_ceil(THREADS / lanes * loads);
    let splits = rounds.min(room / rows).clamp(1, MOST_SPLITS);
    let counters = if splits > 1 { source.reserve_counters(rows) } else { None };
    let (splits, counters) = counters.map_or((1, "nullptr".into()), |counters| (splits, counters));
    let share_bytes = (value_width + 2) * dtype.widened().bytes();
    let shares = source.reserve_workspace(if splits > 1 { rows * splits * share_bytes } else { 0 });
    source.reserve_stage(THREADS / WARP * share_bytes);
    let finders = [&attend.k, &attend.v].map(|tensor| slot::finder(source, tensor.buffer)).join(", ");
    source.include(include_str!("queries.cuh"));

    write_query(source, attend, out, &axes);
    let Attend { q, k, v, .. } = attend;
    let step = |tensor: &Strided, back: usize| tensor.strides[tensor.strides.len() - back].to_string();
    let steps = [step(q, 1), step(k, 1), step(v, 1), step(out, 1), step(k, 2), step(v, 2)].join(", ");
    let lowest = if dtype == DType::F64 { f64::MIN } else { f32::MIN.into() };
    let [scale, lowest] = [attend.scale, Scalar::float(lowest)].map(|x| constant(x, dtype));
    let early = reads_early(source, attend);
    let shape =
        format!("{key_width}, {value_width}, {pack}, {lanes}, {loads}, {query_threads}, {splits}, {early}");
    let live = source.points(&axes);
    emit!(source, "attend<{}, {}, {shape}>(", stored_type(dtype), held_type(dtype));
    emit!(
        source,
        "    {live}, {scale}, {lowest}, Steps{{{steps}}}, stage, {counters}, {shares}, query, {finders});"
    );
    (rows * splits).div_ceil(THREADS / query_threads).min(source.target.blocks())
}

/// The most elements that every load of a query, key or value can take at once.
fn pack(attend: &Attend, dtype: DType) -> usize {
    let tensors =
        [(&attend.q, attend.key_width), (&attend.k, attend.key_width), (&attend.v, attend.value_width)];
    let fits_all = |n: usize| {
        n.is_power_of_two() && tensors.iter().all(|&(tensor, width)| tensor.has_vectorised_rows(width, n))
    };
    (1..=VECTOR_LOAD_BYTES / dtype.bytes()).rfind(|&n| fits_all(n)).unwrap_or(1)
}

/// Declares `query`, which finds the operands of the query at a point of `axes`.
fn write_query(source: &mut CudaSource, attend: &Attend, out: &Strided, axes: &[Axis]) {
    let (batch, query) = (&axes[..attend.batch.len()], &axes[attend.batch.len()]);
    source.line("const auto query = [&](ix row) {");
    source.declare_point(axes, "row");
    let end = (&attend.reach + query.var + 1).at_most(&attend.keys);
    emit!(source, "const ix end = most({}, 0);", source.expr(&end));
    let first = attend.first_key.as_ref().map_or("0".into(), |first| {
        format!("(ix)lesser(greater({}, 0ll), (i64)end)", source.load(&first.at(batch)))
    });
    let operands = [attend.q.at(axes), attend.k.at(batch), attend.v.at(batch), out.at(axes)];
    let operands = operands.map(|access| source.address(&access)).join(", ");
    let element = stored_type(source.dtype(out.buffer));
    emit!(source, "return Query<{element}>{{{operands}, {first}, end}};");
    source.line("};");
}
