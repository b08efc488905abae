//! Nests without products: elementwise work, rows with reductions, and reductions spread over blocks.

use super::{
    THREADS, WARP,
    point::{Point, Task},
    scalar::{combiner, held_type, identity},
    source::{Source, emit},
};
use crate::{
    compile::nest::{Axis, Def, LONG_ROW, MANY_ROWS, Nest, ValueId},
    graph::ReduceOp,
};

/// The elements of a long reduction that are worth a block of their own.
const PART: usize = 8 * THREADS;

struct Reduction<'a> {
    id: ValueId,
    op: ReduceOp,
    axes: &'a [Axis],
    dtype: &'static str,
    start: String,
    point: Point<'a>,
}

/// Writes the code for at most `most_blocks` blocks, numbered by `block`, and gives how many it needs.
pub(super) fn write(source: &mut Source, nest: &Nest, most_blocks: usize) -> usize {
    let (reductions, stores) = (reductions(nest), Point::new(nest, Task::Store));
    if reductions.is_empty() {
        let points = Axis::points(&nest.outer);
        let busy = most_blocks.div_ceil(8) * THREADS;
        let blocks = points.div_ceil(THREADS * stores.width(source, &nest.outer, busy)).min(most_blocks);
        stores.write_loop(source, &nest.outer, "(block * THREADS + (ix)threadIdx.x)", blocks * THREADS, busy);
        return blocks;
    }
    source.reserve_stage(THREADS / WARP * size_of::<f64>());
    let rows = Rows { nest, reductions, stores };
    rows.write_spread(source, most_blocks).unwrap_or_else(|| rows.write(source, most_blocks))
}

fn reductions(nest: &Nest) -> Vec<Reduction<'_>> {
    let all = nest.values.iter().enumerate().filter_map(|(id, value)| {
        let Def::Reduce { op, ref axes, body } = value.def else { return None };
        let point = Point::new(nest, Task::Fold { into: id, body, function: combiner(op) });
        Some(Reduction {
            id,
            op,
            axes,
            dtype: held_type(value.dtype),
            start: identity(op, value.dtype),
            point,
        })
    });
    all.collect()
}

struct Rows<'a> {
    nest: &'a Nest,
    reductions: Vec<Reduction<'a>>,
    stores: Point<'a>,
}

impl Rows<'_> {
    /// A team of threads for each row.
    fn write(&self, source: &mut Source, most_blocks: usize) -> usize {
        let lanes = self.lanes(most_blocks);
        let teams = THREADS / lanes;
        let blocks = Axis::points(&self.nest.outer).div_ceil(teams).min(most_blocks);
        let rows = source.points(&self.nest.outer);
        emit!(source, "const ix lane = threadIdx.x % {lanes};");
        emit!(source, "for (ix tile = block * {teams}; tile < {rows}; tile += {}) {{", blocks * teams);
        emit!(source, "const ix row = tile + threadIdx.x / {lanes};");
        emit!(source, "const bool live = row < {rows};");
        source.declare_point(&self.nest.outer, "row");
        self.reductions.iter().for_each(|reduction| reduction.write(source, "lane", lanes, lanes));
        self.write_stores(source, lanes);
        source.line("}");
        blocks
    }

    /// The threads in a team: enough to fill the blocks, and to read a row in runs.
    fn lanes(&self, most_blocks: usize) -> usize {
        let rows = Axis::points(&self.nest.outer).max(1);
        let longest =
            self.nest.reductions().chain([&self.nest.inner[..]]).map(Axis::points).max().unwrap_or(1);
        let to_fill = (most_blocks * THREADS / rows).clamp(1, THREADS);
        let runs_along = |reduction: &Reduction, axes: &[Axis]| {
            let mut loads = reduction.point.loads();
            axes.last().is_some_and(|axis| loads.any(|(_, access)| access.at.stride(&axis.var) == Some(1)))
        };
        let across = |r: &Reduction| runs_along(r, &self.nest.outer) && !runs_along(r, r.axes);
        let for_runs = if self.reductions.iter().all(across) { 1 } else { (longest / 4).clamp(1, WARP) };
        1 << to_fill.min(longest.max(1)).max(for_runs).ilog2()
    }

    /// Several blocks for each of a few long rows. The last to arrive combines their parts, in a fixed order.
    fn write_spread(&self, source: &mut Source, most_blocks: usize) -> Option<usize> {
        let rows = Some(Axis::points(&self.nest.outer)).filter(|rows| (1..MANY_ROWS).contains(rows))?;
        let is_needed = |id: ValueId| self.reductions.iter().any(|other| other.point.given.contains(&id));
        let (long, short): (Vec<_>, Vec<_>) =
            self.reductions.iter().partition(|r| Axis::points(r.axes) > LONG_ROW && !is_needed(r.id));
        let longest = long.iter().map(|reduction| Axis::points(reduction.axes)).max()?;
        let parts = Some(longest.div_ceil(PART).min(most_blocks / rows)).filter(|&parts| parts > 1)?;
        let counters = source.reserve_counters(rows)?;

        emit!(source, "const ix row = block / {parts}, part = block % {parts}, lane = threadIdx.x;");
        emit!(source, "const bool live = row < {};", source.points(&self.nest.outer));
        source.line("if (!live) return;");
        source.declare_point(&self.nest.outer, "row");
        short.iter().for_each(|reduction| reduction.write(source, "lane", THREADS, THREADS));
        for reduction @ Reduction { id, dtype, .. } in &long {
            reduction.write(source, "(part * THREADS + lane)", parts * THREADS, THREADS);
            let shares = source.reserve_workspace(rows * parts * size_of::<f64>());
            emit!(source, "volatile {dtype}* const parts{id} = ({dtype}*){shares} + row * {parts};");
            emit!(source, "if (lane == 0) parts{id}[part] = v{id};");
        }
        emit!(source, "if (!arrives_last({counters} + row, {parts})) return;");
        for reduction @ Reduction { id, op, dtype, start, .. } in &long {
            emit!(source, "v{id} = {start};");
            emit!(source, "for (ix at = lane; at < {parts}; at += THREADS) {{");
            emit!(source, "v{id} = {}(v{id}, ({dtype})parts{id}[at]);", combiner(*op));
            source.line("}");
            reduction.combine(source, THREADS);
        }
        self.write_stores(source, THREADS);
        Some(rows * parts)
    }

    fn write_stores(&self, source: &mut Source, lanes: usize) {
        source.line("if (live) {");
        self.stores.write_loop(source, &self.nest.inner, "lane", lanes, lanes);
        source.line("}");
    }
}

impl Reduction<'_> {
    /// Shares the elements among `threads`, and combines those of each team of `lanes`.
    fn write(&self, source: &mut Source, thread: &str, threads: usize, lanes: usize) {
        emit!(source, "{} v{} = {};", self.dtype, self.id, self.start);
        source.line("if (live) {");
        self.point.write_loop(source, self.axes, thread, threads, lanes);
        source.line("}");
        self.combine(source, lanes);
    }

    fn combine(&self, source: &mut Source, lanes: usize) {
        let Reduction { id, op, dtype, .. } = self;
        let function = format!("[]({dtype} a, {dtype} b) {{ return {}(a, b); }}", combiner(*op));
        emit!(source, "v{id} = combine<{lanes}>(v{id}, {function}, stage);");
    }
}
