//! Nests without a GEMV: elementwise work, rows with reductions, and reductions spread over blocks.

use super::{
    column_sums::ColumnSums,
    columns,
    kept_row::KeptRow,
    launch::{MOST_BLOCKS, THREADS, WARP},
    point::{Point, PointWork},
    reduction::{BlockReduction, ReductionLoop},
    source::{CudaSource, emit},
};
use crate::ir::kernel::{Axis, LONG_ROW, MANY_ROWS, Nest, VECTOR_LOAD_BYTES, ValueId};

/// The elements of a long reduction that are worth a block of their own.
const PART: usize = 8 * THREADS;
/// A thread takes about this many elements of a long row, so that few rows at a time fill the caches.
const SHARE_OF_ROW: usize = 128;
/// The half floats of the widest load. A thread takes that many of a short row.
const PACK: usize = VECTOR_LOAD_BYTES / 2;
const HUGE_ROW: usize = 32 << 10;
const MOST_THREADS: usize = 1024;
const FEW_PASSES: usize = 2;

/// What a nest may occupy.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Footprint {
    Block,
    Device,
    /// The device, and no other nest shares its kernel.
    Kernel,
}

/// Writes the code for blocks that are numbered by `block`, and gives how many it needs.
pub(super) fn write(source: &mut CudaSource, nest: &Nest, room: Footprint) -> usize {
    let enough = if room != Footprint::Block { source.target.blocks() } else { 1 };
    // Short blocks leave no tail. But where a size is far below its bound, most would start only to end.
    let most = if room != Footprint::Block && Axis::are_fixed(&nest.outer) { MOST_BLOCKS } else { enough };
    if nest.reductions().next().is_none() && nest.inner.is_empty() {
        let (stores, busy) =
            (Point::new(nest, PointWork::Store(nest.stores.clone())), enough.div_ceil(8) * THREADS);
        let blocks =
            Axis::points(&nest.outer).div_ceil(THREADS * stores.width(source, &nest.outer, busy)).min(most);
        stores.write_loop(source, &nest.outer, "(block * THREADS + (ix)threadIdx.x)", blocks * THREADS, busy);
        return blocks;
    }
    let mut rows = RowReductions::new(source, nest);
    if room != Footprint::Block && columns::suits(nest, &rows.passes) {
        return columns::write(source, nest, &rows.passes, |source| rows.write_stores(source, 1));
    }
    rows.write_spread(source, enough).unwrap_or_else(|| {
        let kept = KeptRow::of(source, nest).filter(|_| room != Footprint::Block);
        // Few rows at a time stay in the L2 cache from one pass to the next.
        if room == Footprint::Kernel && kept.is_none() && rows.rereads_huge_rows() {
            source.threads = MOST_THREADS;
        }
        let lanes =
            if kept.is_some() || source.threads > THREADS { source.threads } else { rows.lanes(enough) };
        let blocks = Axis::points(&nest.outer).div_ceil(source.threads / lanes).min(most);
        rows.write(source, lanes, blocks, kept, None);
        blocks
    })
}

/// The same for a nest whose threads also do `sums`.
pub(super) fn write_with_columns(source: &mut CudaSource, nest: &Nest, sums: &ColumnSums) -> usize {
    sums.start(source);
    RowReductions::new(source, nest).write(source, sums.lanes, sums.blocks, None, Some(sums));
    sums.finish(source);
    sums.blocks
}

struct RowReductions<'a> {
    nest: &'a Nest,
    passes: Vec<ReductionLoop<'a>>,
    stores: Point<'a>,
    /// The stores that are made once for a row.
    of_row: Option<Point<'a>>,
}

impl<'a> RowReductions<'a> {
    fn new(source: &mut CudaSource, nest: &'a Nest) -> Self {
        source.reserve_stage(MOST_THREADS / WARP * size_of::<f64>());
        let (of_row, of_point): (Vec<_>, Vec<_>) =
            nest.stores.iter().cloned().partition(|(at, _)| nest.is_of_row(at));
        let point = |stores| Point::new(nest, PointWork::Store(stores));
        let of_row = (!of_row.is_empty()).then(|| point(of_row));
        RowReductions { nest, passes: ReductionLoop::all(nest), stores: point(of_point), of_row }
    }

    /// A group of `lanes` threads for each row.
    fn write(
        &mut self,
        source: &mut CudaSource,
        lanes: usize,
        blocks: usize,
        kept: Option<KeptRow>,
        sums: Option<&ColumnSums>,
    ) {
        let groups = source.threads / lanes;
        let rows = source.points(&self.nest.outer);
        emit!(source, "const ix lane = threadIdx.x % {lanes};");
        emit!(source, "for (ix tile = block * {groups}; tile < {rows}; tile += {}) {{", blocks * groups);
        emit!(source, "const ix row = tile + threadIdx.x / {lanes};");
        emit!(source, "const bool live = row < {rows};");
        source.declare_point(&self.nest.outer, "row");
        kept.iter().for_each(|kept| kept.write(source));
        sums.iter().for_each(|sums| sums.fold(source, self.nest));
        self.passes.iter().for_each(|pass| pass.write(source, "lane", lanes, lanes));
        if kept.is_some() {
            // So few blocks fit that nothing would hide the wait for these in each turn.
            self.stores.declare_unvarying(source, &self.nest.inner[0]);
        }
        self.write_stores(source, lanes);
        source.line("}");
    }

    fn rereads_huge_rows(&self) -> bool {
        let passes = self.passes.len() + usize::from(!self.nest.inner.is_empty());
        passes > 1
            && self
                .passes
                .iter()
                .all(|pass| Axis::points(pass.axes) >= HUGE_ROW && !pass.runs_across(&self.nest.outer))
    }

    /// The threads in a group: enough to fill the blocks, and to read a row in runs.
    fn lanes(&self, enough_blocks: usize) -> usize {
        let rows = Axis::points(&self.nest.outer).max(1);
        let longest =
            self.nest.reductions().chain([&self.nest.inner[..]]).map(Axis::points).max().unwrap_or(1);
        // A group of several warps pays for barriers in each pass.
        let most = if self.passes.len() > FEW_PASSES && longest <= 4 * WARP { WARP } else { THREADS };
        let to_fill = (enough_blocks * THREADS / rows).clamp(1, most);
        let is_across =
            !self.passes.is_empty() && self.passes.iter().all(|pass| pass.runs_across(&self.nest.outer));
        let share = if longest.is_multiple_of(PACK) { PACK } else { PACK / 2 };
        let for_runs = match is_across {
            true => 1,
            false => even_lanes(longest / share).max(THREADS.min(longest / SHARE_OF_ROW)),
        };
        1 << to_fill.min(longest.max(1)).max(for_runs).ilog2()
    }

    /// Several blocks for each of a few long rows. The last to arrive combines their parts, in a fixed order.
    fn write_spread(&self, source: &mut CudaSource, most_blocks: usize) -> Option<usize> {
        let rows = Some(Axis::points(&self.nest.outer)).filter(|rows| (1..MANY_ROWS).contains(rows))?;
        let is_needed = |id: ValueId| self.passes.iter().any(|other| other.point.given.contains(&id));
        let is_long = |pass: &&ReductionLoop| {
            Axis::points(pass.axes) > LONG_ROW && !pass.ids().into_iter().any(is_needed)
        };
        let (long, short): (Vec<_>, Vec<_>) = self.passes.iter().partition(is_long);
        let longest = long.iter().map(|pass| Axis::points(pass.axes)).max()?;
        let parts = Some(longest.div_ceil(PART).min(most_blocks / rows)).filter(|&parts| parts > 1)?;
        let counters = source.reserve_counters(rows)?;

        emit!(source, "const ix row = block / {parts}, part = block % {parts}, lane = threadIdx.x;");
        emit!(source, "const bool live = row < {};", source.points(&self.nest.outer));
        source.line("if (!live) return;");
        source.declare_point(&self.nest.outer, "row");
        short.iter().for_each(|pass| pass.write(source, "lane", THREADS, THREADS));
        long.iter().for_each(|pass| pass.write(source, "(part * THREADS + lane)", parts * THREADS, THREADS));
        let long = long.iter().flat_map(|pass| &pass.reductions);
        for BlockReduction { id, dtype, .. } in long.clone() {
            let shares = source.reserve_workspace(rows * parts * size_of::<f64>());
            emit!(source, "volatile {dtype}* const parts{id} = ({dtype}*){shares} + row * {parts};");
            emit!(source, "if (lane == 0) parts{id}[part] = v{id};");
        }
        emit!(source, "if (!arrives_last({counters} + row, {parts})) return;");
        for reduction @ BlockReduction { id, function, dtype, start } in long {
            emit!(source, "v{id} = {start};");
            emit!(source, "for (ix at = lane; at < {parts}; at += THREADS) {{");
            emit!(source, "v{id} = {function}(v{id}, ({dtype})parts{id}[at]);");
            source.line("}");
            reduction.combine(source, THREADS);
        }
        self.write_stores(source, THREADS);
        Some(rows * parts)
    }

    fn write_stores(&self, source: &mut CudaSource, lanes: usize) {
        source.line("if (live) {");
        self.stores.write_loop(source, &self.nest.inner, "lane", lanes, lanes);
        if let Some(of_row) = &self.of_row {
            source.line("if (lane == 0) {");
            of_row.write(source);
            source.line("}");
        }
        source.line("}");
    }
}

/// The most lanes of a warp that share so many packs of a row, with few of them idle in the last turn.
fn even_lanes(packs: usize) -> usize {
    let is_even = |&lanes: &usize| 5 * packs >= 4 * packs.next_multiple_of(lanes);
    [WARP, WARP / 2, WARP / 4].into_iter().find(is_even).unwrap_or(WARP).min(packs).max(1)
}
