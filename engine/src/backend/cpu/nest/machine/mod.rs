//! Takes one thread through the stages and tiles of a plan.

mod room;
mod step;
mod stream;

use std::{cell::Cell, mem, ops::Range, sync::OnceLock};

use self::room::ChainRoom;
use super::{
    map,
    plan::{NestPlan, NestStage},
    register::Register,
    step::{Level, TileStep, Work},
    tile::{LoopTiling, product},
};
use crate::{
    backend::cpu::{ahead::Ahead, cores::ELEMENT_WORK, element::Lane, frame::Frame, simd::prefetch_far},
    dtype::{DType, with_dtype},
    error::Result,
    ir::graph::{op::ReduceOp, scalar::Scalar},
};

/// The tiles in a part of a long reduction. This fixes the order of a sum, whatever the number of threads.
const PART: usize = 64;

thread_local! {
    /// Kept between nests, as a small one takes less time than allocating its registers.
    static REGISTERS: Cell<(Vec<Register>, ChainRoom)> = Cell::default();
}

/// The registers of one thread, and the tile that they hold.
pub(super) struct TileMachine<'a> {
    plan: &'a NestPlan,
    frame: &'a Frame<'a>,
    /// The values of [`NestPlan::numbers`].
    numbers: &'a [i64],
    registers: Vec<Register>,
    room: ChainRoom,
    /// What each stage has reduced for each row.
    totals: Vec<Register>,
    /// For each stage, whether its fixed steps have run.
    started: Vec<bool>,
    stage: usize,
    /// The outer axes, and inside a stage's loop its own too.
    tile: Vec<(usize, usize)>,
    rows: usize,
    columns: usize,
    /// The axis along which the next tile follows this one, and how far on it is.
    advance: Option<(usize, usize)>,
    ahead: Ahead,
}

impl Drop for TileMachine<'_> {
    fn drop(&mut self) {
        REGISTERS.set((mem::take(&mut self.registers), mem::take(&mut self.room)));
    }
}

impl<'a> TileMachine<'a> {
    pub fn new(plan: &'a NestPlan, frame: &'a Frame<'a>, numbers: &'a [i64]) -> Self {
        let (mut registers, room) = REGISTERS.take();
        registers.resize(registers.len().max(plan.registers), Register::default());
        let totals = vec![Register::default(); plan.stages.len()];
        let (started, tile) = (vec![false; plan.stages.len()], Vec::new());
        TileMachine {
            plan,
            frame,
            numbers,
            registers,
            room,
            totals,
            started,
            stage: 0,
            tile,
            rows: 0,
            columns: 0,
            advance: None,
            ahead: Ahead::default(),
        }
    }

    /// Runs all stages for tile `index` of `rows`.
    pub fn run(&mut self, rows: &LoopTiling, index: usize, columns: &[LoopTiling]) -> Result {
        let outer = self.plan.outer.len();
        self.tile.resize(outer, (0, 0));
        self.rows = rows.place(index, &mut self.tile);
        for (index, (stage, columns)) in self.plan.stages.iter().zip(columns).enumerate() {
            self.stage = index;
            self.advance = columns.advance().map(|(axis, count)| (outer + axis, count)).or(rows.advance());
            if let Some((op, identity)) = stage.reduction {
                let dtype = if matches!(identity, Scalar::Int(_)) { DType::I64 } else { DType::F64 };
                self.totals[index].set(dtype, identity);
                self.totals[index].expand(dtype, self.rows);
                self.totals[index].resize(self.rows);
                if columns.tiles() > PART {
                    match dtype {
                        DType::I64 => self.reduce_in_parts::<i64>(stage, op, columns)?,
                        _ => self.reduce_in_parts::<f64>(stage, op, columns)?,
                    }
                    continue;
                }
            }
            if columns.tiles() > 0 {
                self.run_stage(stage, columns, 0..columns.tiles())?;
            }
        }
        Ok(())
    }

    /// Shares out a long reduction, and combines the totals of its parts in their order.
    fn reduce_in_parts<L: Lane<Total = L>>(
        &mut self,
        stage: &NestStage,
        op: ReduceOp,
        columns: &LoopTiling,
    ) -> Result {
        let parts = vec![OnceLock::new(); columns.tiles().div_ceil(PART)];
        let work = product([columns.tiles(), columns.lanes(), self.rows, stage.steps.len(), ELEMENT_WORK]);
        self.frame.cores.share(parts.len(), work, &|own| {
            let mut machine = TileMachine::new(self.plan, self.frame, self.numbers);
            (machine.stage, machine.rows, machine.advance) = (self.stage, self.rows, self.advance);
            machine.tile.clone_from(&self.tile);
            for part in own {
                machine.totals.clone_from(&self.totals);
                machine.run_stage(stage, columns, part * PART..columns.tiles().min((part + 1) * PART))?;
                parts[part].get_or_init(|| mem::take(&mut machine.totals[self.stage]));
            }
            Ok(())
        })?;
        for part in parts.iter().filter_map(OnceLock::get) {
            map::fold::<L>(op, part.lanes(), 1, self.totals[self.stage].lanes_mut());
        }
        Ok(())
    }

    fn run_stage(&mut self, stage: &NestStage, columns: &LoopTiling, tiles: Range<usize>) -> Result {
        let outer = self.plan.outer.len();
        self.tile.truncate(outer);
        self.columns = 1;
        if !mem::replace(&mut self.started[self.stage], true) {
            self.run_level(stage, Level::Fixed)?;
        }
        if stage.extents.is_empty() {
            return self.run_body(stage);
        }
        self.run_level(stage, Level::Rows)?;
        self.tile.resize(outer + stage.extents.len(), (0, 0));
        for index in tiles {
            self.columns = columns.place(index, &mut self.tile[outer..]);
            self.run_body(stage)?;
        }
        Ok(())
    }

    fn run_level(&mut self, stage: &NestStage, level: Level) -> Result {
        stage
            .steps
            .iter()
            .filter(|step| step.level == level)
            .try_for_each(|step| self.run_single(stage, step))
    }

    /// Runs the chains if the tile suits them. Before each other step, asks for a share of the lines that lie ahead.
    fn run_body(&mut self, stage: &NestStage) -> Result {
        let run = self.prepare_chains(&stage.chains);
        let (chains, run) = run.map_or((&[][..], 0), |run| (&stage.chains[..], run));
        let is_single = |at: &usize| !chains.iter().any(|chain| chain.part.contains(at));
        let lines =
            self.look_ahead((0..stage.body.len()).filter(is_single).map(|at| &stage.steps[stage.body[at]]))?;
        let (mut chains, mut at) = (chains.iter().peekable(), 0);
        while let Some(&id) = stage.body.get(at) {
            if let Some(chain) = chains.next_if(|chain| chain.part.start == at) {
                self.run_chain(chain, run)?;
                at = chain.part.end;
            } else {
                self.ahead.take(lines).iter().copied().for_each(prefetch_far);
                self.run_single(stage, &stage.steps[id])?;
                at += 1;
            }
        }
        Ok(())
    }

    /// Lists the memory that `steps` will use in the next tile, and gives each one's share of the lines.
    fn look_ahead<'s>(&mut self, steps: impl Iterator<Item = &'s TileStep> + Clone) -> Result<usize> {
        self.ahead.clear();
        let Some((axis, count)) = self.advance else { return Ok(0) };
        for step in steps.clone() {
            if let (Work::Load(address), []) | (Work::Store(address), [_]) = (&step.work, &step.operands[..])
                && let stride @ 1.. = self.numbers[address.at + 1 + axis]
            {
                let mut grid = self.grid(address.at);
                grid.start = grid.start.wrapping_add(stride.wrapping_mul(count as i64));
                with_dtype!(step.dtype, plain E => self.ahead.add(self.frame.buffers.without_slices::<E>(address.buffer)?, &grid));
            }
        }
        Ok(self.ahead.len().div_ceil(steps.count().max(1)))
    }

    fn run_single(&mut self, stage: &NestStage, step: &TileStep) -> Result {
        let mut out = mem::take(&mut self.registers[step.register]);
        with_dtype!(step.dtype, plain E => self.run_step::<E>(stage, step, &mut out))?;
        self.registers[step.register] = out;
        Ok(())
    }
}
