//! Interprets loop nests, a tile of points at a time.
//!
//! A tile is a box of outer points, its rows, and within a stage a box of that stage's own points, its
//! columns. So a tile is full whether a nest has a few long rows or many short ones.

mod chain;
mod dot;
mod machine;
pub(super) mod map;
pub(crate) mod plan;
pub(super) mod register;
mod step;
mod tile;

use self::{
    machine::TileMachine,
    plan::NestPlan,
    step::{Level, Work},
    tile::{LoopTiling, product},
};
use super::{cores::ELEMENT_WORK, frame::Frame};
use crate::error::Result;

/// The most points in a tile. Fewer would not pay for starting each step, and more would leave the first cache.
const LANES: usize = 2048;

/// The same for a nest that is one chain, whose values never fill a tile.
const CHAIN_LANES: usize = 2 * LANES;

/// The most points in a tile of GEMVs, which are faster the longer the runs of the matrix that they read.
const GEMV_LANES: usize = 8192;

impl NestPlan {
    pub(super) fn run(&self, frame: &Frame) -> Result {
        let outer = frame.shape(&self.outer)?;
        let loops =
            self.stages.iter().map(|stage| frame.shape(&stage.extents)).collect::<Result<Vec<_>>>()?;
        let points = product(outer.iter().copied());
        if points == 0 || loops.last().is_some_and(|inner| inner.contains(&0)) {
            return Ok(());
        }
        let numbers = self.numbers.iter().map(|number| frame.eval(number)).collect::<Result<Vec<_>>>()?;
        let lengths = loops.iter().map(|extents| product(extents.iter().copied()));
        let steps =
            self.stages.iter().zip(lengths.clone()).map(|(stage, len)| stage.steps.len().saturating_mul(len));
        let depth = self.gemv_depth(frame)?;
        let work = product([steps.fold(0, usize::saturating_add), ELEMENT_WORK]).saturating_add(depth);
        let work = work.saturating_mul(points);

        let most = if self.is_one_chain() { CHAIN_LANES } else { LANES };
        // The order of a reduction follows from its tiles, so only those of GEMVs may suit the threads.
        let (rows, lanes) = match outer.last() {
            _ if depth > 0 => (points.div_ceil(frame.cores.threads(work)).clamp(64, GEMV_LANES), 1),
            Some(&last) if last >= 32 && self.runs_along_outer(&numbers) => (last.min(most), 1),
            _ => (most / lengths.max().unwrap_or(1).max(1), most),
        };
        let rows = LoopTiling::new(&outer, rows, self.batch_axes);
        let columns: Vec<_> =
            loops.iter().map(|extents| LoopTiling::new(extents, lanes / rows.lanes(), 0)).collect();
        frame.cores.share(rows.tiles(), work, &|mut tiles| {
            let mut machine = TileMachine::new(self, frame, &numbers);
            tiles.try_for_each(|tile| machine.run(&rows, tile, &columns))
        })
    }

    fn is_one_chain(&self) -> bool {
        matches!(&self.stages[..], [stage] if stage.chains.first().is_some_and(|chain| chain.part.len() == stage.body.len()))
    }

    fn works(&self) -> impl Iterator<Item = &Work> {
        self.stages.iter().flat_map(|stage| &stage.steps).map(|step| &step.work)
    }

    /// The multiplications that the GEMVs do for one point.
    fn gemv_depth(&self, frame: &Frame) -> Result<usize> {
        self.works().try_fold(0usize, |depth, work| {
            let Work::Dot(dot) = work else { return Ok(depth) };
            let extents = dot.axes.iter().map(|(extent, ..)| frame.extent(extent));
            Ok(depth.saturating_add(product(extents.collect::<Result<Vec<_>>>()?)))
        })
    }

    /// Whether more of the loops' accesses are contiguous along the last outer axis than along their own.
    fn runs_along_outer(&self, numbers: &[i64]) -> bool {
        let mut votes = 0;
        for stage in self.stages.iter().filter(|stage| !stage.extents.is_empty()) {
            for step in stage.steps.iter().filter(|step| step.level == Level::Columns) {
                if let Work::Load(address) | Work::Store(address) = step.work {
                    let last_outer = address.at + self.outer.len();
                    let along_own = numbers[last_outer + 1..][..stage.extents.len()].contains(&1);
                    votes += if along_own { -1 } else { i32::from(numbers[last_outer] == 1) };
                }
            }
        }
        votes > 0
    }
}
