//! The reductions of a nest, gathered into passes over their elements.

use shardstep_sharding::Expr;

use super::{
    point::{Point, PointWork},
    scalar::{combiner, held_type, identity},
    source::{CudaSource, emit},
};
use crate::ir::kernel::{Axis, Def, Nest, ValueId};

pub(super) struct BlockReduction {
    pub id: ValueId,
    /// Combines two elements.
    pub function: &'static str,
    pub dtype: &'static str,
    pub start: String,
}

impl BlockReduction {
    /// `function` as an argument.
    pub fn closure(&self) -> String {
        format!("[]({0} a, {0} b) {{ return {1}(a, b); }}", self.dtype, self.function)
    }

    /// Gives each thread of a group of `lanes` the whole group's result.
    pub fn combine(&self, source: &mut CudaSource, lanes: usize) {
        emit!(source, "v{0} = combine<{lanes}>(v{0}, {1}, stage);", self.id, self.closure());
    }
}

/// Reductions in one loop, none of which needs another.
pub(super) struct ReductionLoop<'a> {
    pub axes: &'a [Axis],
    pub reductions: Vec<BlockReduction>,
    pub point: Point<'a>,
}

impl<'a> ReductionLoop<'a> {
    /// In an order in which they can run.
    pub fn all(nest: &'a Nest) -> Vec<Self> {
        let mut passes: Vec<ReductionLoop> = Vec::new();
        for (id, value) in nest.values.iter().enumerate() {
            let Def::Reduce { op, ref axes, .. } = value.def else { continue };
            let (dtype, start) = (held_type(value.dtype), identity(op, value.dtype));
            let reduction = BlockReduction { id, function: combiner(op), dtype, start };
            let point = Point::new(nest, PointWork::Fold(vec![id]));
            let is_ready = |pass: &&mut ReductionLoop| !pass.ids().iter().any(|id| point.given.contains(id));
            match passes.iter_mut().rev().take_while(is_ready).filter(|pass| pass.axes == axes).last() {
                Some(pass) => {
                    pass.reductions.push(reduction);
                    pass.point = Point::new(nest, PointWork::Fold(pass.ids()));
                }
                None => passes.push(ReductionLoop { axes, reductions: vec![reduction], point }),
            }
        }
        passes
    }

    pub fn ids(&self) -> Vec<ValueId> {
        self.reductions.iter().map(|reduction| reduction.id).collect()
    }

    /// Whether memory is contiguous along the last of `outer`, and not along the pass's own loop.
    pub fn runs_across(&self, outer: &[Axis]) -> bool {
        let runs_along = |axes: &[Axis]| {
            let is_whole = |at: &Expr| {
                [outer, self.axes]
                    .iter()
                    .all(|axes| axes.iter().any(|axis| axis.moves(std::slice::from_ref(at))))
            };
            let mut loads = self.point.loads().map(|(_, access)| &access.at).filter(|at| is_whole(at));
            axes.last().is_some_and(|axis| loads.any(|at| at.stride(&axis.var) == Some(1)))
        };
        runs_along(outer) && !runs_along(self.axes)
    }

    /// Shares the elements among `threads`, and combines those of each group of `lanes`.
    pub fn write(&self, source: &mut CudaSource, thread: &str, threads: usize, lanes: usize) {
        for BlockReduction { id, dtype, start, .. } in &self.reductions {
            emit!(source, "{dtype} v{id} = {start};");
        }
        source.line("if (live) {");
        self.point.write_loop(source, self.axes, thread, threads, lanes);
        source.line("}");
        self.reductions.iter().for_each(|reduction| reduction.combine(source, lanes));
    }
}
