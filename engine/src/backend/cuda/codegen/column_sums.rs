//! Reductions down the columns of the rows that another nest works along, as the gradient of a norm's gain is beside that
//! of its input. The threads of that nest do them too, so that the rows are read once.
//!
//! Each block leaves a part. The last of a team of blocks to arrive joins the team's parts, and the last of those joins
//! the teams', each in a fixed order.

use super::{
    launch::THREADS,
    point::{Point, PointWork},
    reduction::{BlockReduction, ReductionLoop},
    source::{CudaSource, emit},
};
use crate::ir::kernel::{Axis, Nest};

/// On each multiprocessor. They all start at once, and each has registers for its threads' partial results.
const RESIDENT_BLOCKS: usize = 3;
const TEAM: usize = 20;
/// The columns that a thread takes of each row, unless a whole block has too few threads for that.
const SHARE: usize = 16;
const MOST_IN_PACK: usize = 8;

pub(super) struct ColumnSums<'a> {
    nest: &'a Nest,
    pass: ReductionLoop<'a>,
    /// The threads that share a row.
    pub lanes: usize,
    pub blocks: usize,
    width: usize,
    /// That of the teams, and then one for each team.
    counters: String,
}

impl<'a> ColumnSums<'a> {
    /// `nest` must [reduce the columns](Nest::reduces_columns_of) of another.
    pub fn new(source: &mut CudaSource, nest: &'a Nest) -> Option<Self> {
        let [pass] = <[_; 1]>::try_from(ReductionLoop::all(nest)).ok()?;
        let lanes = Axis::points(&nest.outer).div_ceil(SHARE).next_power_of_two().min(THREADS);
        let most = source.target.multiprocessors * RESIDENT_BLOCKS;
        let blocks = Axis::points(pass.axes).div_ceil(THREADS / lanes).min(most);
        let counters = source.reserve_counters(1 + blocks.div_ceil(TEAM))?;
        let width = pass.point.width_along(source, &nest.outer[0], MOST_IN_PACK);
        source.resident_blocks = RESIDENT_BLOCKS;
        Some(ColumnSums { nest, pass, lanes, blocks, width, counters })
    }

    fn columns(&self) -> usize {
        Axis::points(&self.nest.outer)
    }

    fn turns(&self) -> usize {
        self.columns().div_ceil(self.lanes * self.width)
    }

    /// Declares each thread's partial results.
    pub fn start(&self, source: &mut CudaSource) {
        let (turns, width) = (self.turns(), self.width);
        for BlockReduction { id, start, .. } in &self.pass.reductions {
            emit!(
                source,
                "float own{id}[{turns}][{width}] = {{{}}};",
                vec![&start[..]; turns * width].join(", ")
            );
        }
    }

    /// So few blocks would wait for memory in each pass over a row. They fetch the next one into the cache meanwhile.
    fn prefetch(&self, source: &mut CudaSource, rows: &Nest) {
        let (step, count) = (self.blocks * THREADS / self.lanes, source.points(&rows.outer));
        let is_inside = format!("next < {count} && at < {}", self.columns());
        emit!(source, "if (const ix next = row + {step}, at = lane * {SHARE}; {is_inside}) {{");
        source.declare_point(&rows.outer, "next");
        source.declare_point(&rows.inner, "at");
        for (_, load) in Point::new(rows, PointWork::Store(rows.stores.clone())).loads() {
            if load.at.stride(&rows.inner[0].var) == Some(1)
                && rows.outer.iter().any(|axis| load.moves_along(axis))
            {
                emit!(source, "prefetch({});", source.address(load));
            }
        }
        source.line("}");
    }

    /// Folds `row` of the nest `rows` into the partial results.
    pub fn fold(&self, source: &mut CudaSource, rows: &Nest) {
        let &ColumnSums { nest, lanes, width, .. } = self;
        self.prefetch(source, rows);
        source.line("if (live) {");
        source.line("#pragma unroll");
        emit!(source, "for (int turn = 0; turn < {}; turn++) {{", self.turns());
        emit!(source, "const ix at = (turn * {lanes} + lane) * {width}, e = 0;");
        if !self.columns().is_multiple_of(lanes * width) {
            emit!(source, "if (at >= {}) continue;", self.columns());
        }
        self.pass.ids().iter().for_each(|id| emit!(source, "auto& c{id} = own{id}[turn];"));
        source.declare_point(self.pass.axes, "row");
        source.declare_point(&nest.outer, "at");
        let pack = Some((&nest.outer[0], width)).filter(|_| width > 1);
        Point::new(nest, PointWork::FoldApart(self.pass.ids())).write_vectorised(source, pack);
        source.line("}");
        source.line("}");
    }

    /// Joins the partial results of all blocks, and does the nest's stores.
    pub fn finish(&self, source: &mut CudaSource) {
        let ColumnSums { lanes, blocks, counters, pass: ReductionLoop { reductions, .. }, .. } = self;
        let (columns, teams) = (self.columns(), blocks.div_ceil(TEAM));
        let each_four = format!("for (ix four = threadIdx.x * 4; four < {columns}; four += THREADS * 4) {{");
        let joined = |reduction: &BlockReduction, first: &str, count: &str, most: usize| {
            let (BlockReduction { id, start, .. }, closure) = (reduction, reduction.closure());
            format!(
                "join_columns<{columns}, {most}>(parts{id} + {first} * {columns} + four, {count}, {start}, {closure})"
            )
        };
        source.include(include_str!("column_sums.cuh"));
        source.reserve_stage(THREADS * self.width * size_of::<f32>());
        for reduction @ BlockReduction { id, .. } in reductions {
            let parts = source.reserve_workspace((blocks + teams) * columns * size_of::<f32>());
            emit!(source, "float* const parts{id} = (float*){parts};");
            let closure = reduction.closure();
            emit!(
                source,
                "leave_part<{columns}, {lanes}>(own{id}, parts{id} + block * {columns}, {closure}, stage);"
            );
        }
        emit!(source, "const ix team = block / {TEAM}, members = least({TEAM}, {blocks} - team * {TEAM});");
        emit!(source, "if (!arrives_last({counters} + 1 + team, members)) return;");
        source.line(&each_four);
        for reduction @ BlockReduction { id, .. } in reductions {
            let part = joined(reduction, &format!("team * {TEAM}"), "members", TEAM);
            emit!(source, "store(parts{id} + ({blocks} + team) * {columns} + four, {part});");
        }
        source.line("}");
        emit!(source, "if (!arrives_last({counters}, {teams})) return;");
        source.line(&each_four);
        for reduction @ BlockReduction { id, .. } in reductions {
            let totals = joined(reduction, &blocks.to_string(), &teams.to_string(), teams);
            emit!(source, "const auto totals{id} = {totals};");
        }
        source.line("#pragma unroll");
        source.line("for (int e = 0; e < 4; e++) {");
        self.pass.ids().iter().for_each(|id| emit!(source, "const float v{id} = totals{id}[e];"));
        source.declare_point(&self.nest.outer, "(four + e)");
        Point::new(self.nest, PointWork::Store(self.nest.stores.clone())).write(source);
        source.line("}");
        source.line("}");
    }
}
