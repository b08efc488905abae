//! Runs the steps of a plan on one thread.

use std::{cell::Cell, mem, ops::Range, sync::OnceLock};

use super::{
    dot, map,
    plan::{Address, Level, Linear, Plan, Stage, Step, Work},
    register::Register,
    tile::{Tiling, product},
};
use crate::{
    DType, Error, Result,
    cpu::{
        ahead::Ahead,
        cores::ELEMENT_WORK,
        element::{Element, Lane, with_element},
        frame::Frame,
        grid::Grid,
        memory::Elements,
        product::Multiply,
        simd::{prefetch_far, with_simd},
    },
    graph::{MapOp, ReduceOp, Scalar},
};

/// The tiles in a part of a long reduction. This fixes the order of a sum, whatever the number of threads.
const PART: usize = 64;

thread_local! {
    /// Kept between nests, as a small one takes less time than allocating its registers.
    static REGISTERS: Cell<Vec<Register>> = Cell::default();
}

/// The registers of one thread, and the tile that they hold.
pub(super) struct Machine<'a> {
    plan: &'a Plan,
    frame: &'a Frame<'a>,
    /// The values of [`Plan::numbers`].
    numbers: &'a [i64],
    registers: Vec<Register>,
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

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        REGISTERS.set(mem::take(&mut self.registers));
    }
}

impl<'a> Machine<'a> {
    pub fn new(plan: &'a Plan, frame: &'a Frame<'a>, numbers: &'a [i64]) -> Self {
        let mut registers = REGISTERS.take();
        registers.resize(registers.len().max(plan.registers), Register::default());
        let totals = vec![Register::default(); plan.stages.len()];
        let (started, tile) = (vec![false; plan.stages.len()], Vec::new());
        Machine {
            plan,
            frame,
            numbers,
            registers,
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
    pub fn run(&mut self, rows: &Tiling, index: usize, columns: &[Tiling]) -> Result {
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
        stage: &Stage,
        op: ReduceOp,
        columns: &Tiling,
    ) -> Result {
        let parts = vec![OnceLock::new(); columns.tiles().div_ceil(PART)];
        let work = product([columns.tiles(), columns.lanes(), self.rows, stage.steps.len(), ELEMENT_WORK]);
        self.frame.cores.share(parts.len(), work, &|own| {
            let mut machine = Machine::new(self.plan, self.frame, self.numbers);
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

    fn run_stage(&mut self, stage: &Stage, columns: &Tiling, tiles: Range<usize>) -> Result {
        let outer = self.plan.outer.len();
        self.tile.truncate(outer);
        self.columns = 1;
        self.ahead.clear();
        if !mem::replace(&mut self.started[self.stage], true) {
            self.run_steps(stage, Level::Fixed, 0)?;
        }
        if stage.extents.is_empty() {
            let lines = self.look_ahead(stage, Level::Rows)?;
            self.run_steps(stage, Level::Rows, lines)?;
            return self.run_steps(stage, Level::Columns, lines);
        }
        self.run_steps(stage, Level::Rows, 0)?;
        self.tile.resize(outer + stage.extents.len(), (0, 0));
        for index in tiles {
            self.columns = columns.place(index, &mut self.tile[outer..]);
            let lines = self.look_ahead(stage, Level::Columns)?;
            self.run_steps(stage, Level::Columns, lines)?;
        }
        Ok(())
    }

    /// Lists the memory that the steps from `level` on will use in the next tile, and gives each one's share of the lines.
    fn look_ahead(&mut self, stage: &Stage, level: Level) -> Result<usize> {
        self.ahead.clear();
        let Some((axis, count)) = self.advance else { return Ok(0) };
        let steps = stage.steps.iter().filter(|step| step.level >= level);
        for step in steps.clone() {
            if let (Work::Load(address), []) | (Work::Store(address), [_]) = (&step.work, &step.operands[..])
                && let stride @ 1.. = self.numbers[address.at + 1 + axis]
            {
                let mut grid = self.grid(address.at);
                grid.start = grid.start.wrapping_add(stride.wrapping_mul(count as i64));
                with_element!(step.dtype, E => self.ahead.add(self.frame.elements::<E>(address.buffer)?, &grid));
            }
        }
        Ok(self.ahead.len().div_ceil(steps.count().max(1)))
    }

    /// Before each step, asks for `lines` of those that lie ahead.
    fn run_steps(&mut self, stage: &Stage, level: Level, lines: usize) -> Result {
        for step in stage.steps.iter().filter(|step| step.level == level) {
            self.ahead.take(lines).iter().copied().for_each(prefetch_far);
            let mut out = mem::take(&mut self.registers[step.register]);
            with_element!(step.dtype, E => self.run_step::<E>(stage, step, &mut out))?;
            self.registers[step.register] = out;
        }
        Ok(())
    }

    fn lanes(&self) -> usize {
        self.rows * self.columns
    }

    fn operand(&self, stage: &Stage, step: &Step, index: usize) -> &Register {
        &self.registers[stage.steps[step.operands[index]].register]
    }

    /// Makes all operands of `step` valid in `lanes` lanes.
    fn expand(&mut self, stage: &Stage, step: &Step, lanes: usize) {
        for operand in step.operands.iter().map(|&id| &stage.steps[id]) {
            self.registers[operand.register].expand(operand.dtype, lanes);
        }
    }

    /// Gives `out` one lane if that is enough for a function of the operands, and makes those as long.
    fn match_operands(&mut self, stage: &Stage, step: &Step, out: &mut Register) {
        let uniform = (0..step.operands.len()).all(|index| self.operand(stage, step, index).uniform);
        let lanes = if uniform { 1 } else { self.lanes() };
        self.expand(stage, step, lanes);
        out.resize(lanes);
    }

    fn grid(&self, linear: Linear) -> Grid {
        let sides = self.tile.iter().zip(&self.numbers[linear + 1..]);
        let offsets = sides.clone().map(|(&(first, _), stride)| stride.wrapping_mul(first as i64));
        let start = offsets.fold(self.numbers[linear], i64::wrapping_add);
        Grid::new(start, sides.map(|(&(_, count), &stride)| (count, stride)))
    }

    fn linear(&self, linear: Linear, out: &mut Register) {
        let grid = self.grid(linear);
        if grid.is_uniform() {
            return out.set(DType::I64, Scalar::Int(grid.start));
        }
        let (lanes, stride) = (out.resize(grid.len()).lanes_mut::<i64>(), grid.run.1);
        with_simd!(_ => for (mut value, points) in grid.runs() {
            for lane in &mut lanes[points] {
                (*lane, value) = (value, value.wrapping_add(stride));
            }
        });
    }

    fn map(&mut self, stage: &Stage, step: &Step, op: MapOp, out: &mut Register) -> Result {
        let (Some(&last), count @ ..=3) = (step.operands.last(), step.operands.len()) else {
            return Err(Error::internal(format!("{op:?} has {} operands", step.operands.len())));
        };
        if let (MapOp::Select, Some(condition)) = (op, self.operand(stage, step, 0).single::<i64>()) {
            out.copy(step.dtype, self.operand(stage, step, if condition != 0 { 1 } else { 2 }));
            return Ok(());
        }
        if count == 2 && self.operand(stage, step, 0).uniform != self.operand(stage, step, 1).uniform {
            out.resize(self.lanes());
        } else {
            self.match_operands(stage, step, out);
        }
        let operand = |index: usize| self.operand(stage, step, index.min(count - 1));
        let operands = [operand(0), operand(1), operand(2)];
        map::apply(op, stage.steps[last].dtype, step.dtype, &operands[..count], out)
    }

    fn run_step<E: Multiply>(&mut self, stage: &Stage, step: &Step, out: &mut Register) -> Result {
        match &step.work {
            Work::Const(scalar) => out.set(step.dtype, *scalar),
            Work::Linear(linear) => self.linear(*linear, out),
            Work::Total(stage) => out.spread::<E::Lane>(&self.totals[*stage], self.rows, 1),
            Work::Map(op) => self.map(stage, step, *op, out)?,
            Work::Spread => out.spread::<E::Lane>(self.operand(stage, step, 0), self.rows, self.columns),
            Work::Load(address) => self.load::<E>(stage, step, *address, out)?,
            Work::Store(address) => self.store::<E>(stage, step, *address)?,
            Work::Lookup { buffer, stride, window, fault } => {
                let (table, locate) =
                    (self.frame.elements::<E>(*buffer)?, self.frame.locate(window, *fault)?);
                self.match_operands(stage, step, out);
                let [indices, starts] = [0, 1].map(|index| self.operand(stage, step, index).lanes::<i64>());
                for ((out, &index), &start) in out.lanes_mut().iter_mut().zip(indices).zip(starts) {
                    let address = locate(index).map(|local| local.wrapping_mul(*stride).wrapping_add(start));
                    *out = address.map_or(Ok(E::Lane::default()), |address| table.get(address))?;
                }
            }
            Work::Dot(dot) => {
                self.match_operands(stage, step, out);
                let starts = [0, 1].map(|index| self.operand(stage, step, index).lanes());
                dot::run::<E>(dot, self.frame, starts, out.lanes_mut())?;
                map::round(step.dtype, out);
            }
            Work::Fold(op) => {
                self.expand(stage, step, self.lanes());
                let values = self.registers[stage.steps[step.operands[0]].register].lanes::<E::Lane>();
                map::fold(*op, values, self.columns, self.totals[self.stage].lanes_mut());
            }
        }
        Ok(())
    }

    /// The grid of `address` and of an added operand, unless that operand varies within the tile.
    fn regular(&self, address: Address, added: Option<&Register>) -> Option<Grid> {
        let offset = added.map_or(Some(0), |added| added.uniform.then(|| added.lanes::<i64>()[0]))?;
        let mut grid = self.grid(address.at);
        grid.start = grid.start.wrapping_add(offset);
        Some(grid)
    }

    /// Calls `visit` with each lane and its address.
    fn for_each(
        &self,
        address: Address,
        added: &[i64],
        mut visit: impl FnMut(usize, i64) -> Result,
    ) -> Result {
        let grid = self.grid(address.at);
        for (mut linear, lanes) in grid.runs() {
            for lane in lanes {
                visit(lane, linear.wrapping_add(added[lane]))?;
                linear = linear.wrapping_add(grid.run.1);
            }
        }
        Ok(())
    }

    fn load<E: Element>(&self, stage: &Stage, step: &Step, address: Address, out: &mut Register) -> Result {
        let elements: Elements<E> = self.frame.elements(address.buffer)?;
        let added = (!step.operands.is_empty()).then(|| self.operand(stage, step, 0));
        match self.regular(address, added) {
            Some(grid) if grid.is_uniform() => out.resize(1).lanes_mut()[0] = elements.get(grid.start)?,
            Some(grid) => elements.load(&grid, out.resize(grid.len()).lanes_mut())?,
            None => {
                let out = out.resize(self.lanes()).lanes_mut();
                let added = self.operand(stage, step, 0).lanes();
                self.for_each(address, added, |lane, at| elements.get(at).map(|value| out[lane] = value))?;
            }
        }
        Ok(())
    }

    fn store<E: Element>(&mut self, stage: &Stage, step: &Step, address: Address) -> Result {
        let elements: Elements<E> = self.frame.elements(address.buffer)?;
        self.expand(stage, step, self.lanes());
        let values = self.operand(stage, step, 0).lanes();
        match self.regular(address, (step.operands.len() > 1).then(|| self.operand(stage, step, 1))) {
            Some(grid) => elements.store(&grid, values),
            None => {
                let added = self.operand(stage, step, 1).lanes();
                self.for_each(address, added, |lane, at| elements.set(at, values[lane]))
            }
        }
    }
}
