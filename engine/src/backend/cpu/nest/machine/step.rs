//! What each kind of step does with a tile.

use super::TileMachine;
use crate::{
    backend::cpu::{
        element::CpuElement,
        gemv::Multiply,
        grid::Grid,
        memory::Elements,
        nest::{
            dot, map,
            plan::NestStage,
            register::Register,
            step::{Address, Linear, TileStep, Work},
        },
        simd::with_simd,
    },
    dtype::{DType, with_dtype},
    error::{Error, Result},
    ir::graph::scalar::{MapOp, Scalar},
};

impl TileMachine<'_> {
    pub(super) fn lanes(&self) -> usize {
        self.rows * self.columns
    }

    fn operand(&self, stage: &NestStage, step: &TileStep, index: usize) -> &Register {
        &self.registers[stage.steps[step.operands[index]].register]
    }

    /// Makes all operands of `step` valid in `lanes` lanes.
    fn expand(&mut self, stage: &NestStage, step: &TileStep, lanes: usize) {
        for operand in step.operands.iter().map(|&id| &stage.steps[id]) {
            self.registers[operand.register].expand(operand.dtype, lanes);
        }
    }

    /// Gives `out` one lane if that is enough for a function of the operands, and makes those as long.
    fn match_operands(&mut self, stage: &NestStage, step: &TileStep, out: &mut Register) {
        let uniform = (0..step.operands.len()).all(|index| self.operand(stage, step, index).uniform);
        let lanes = if uniform { 1 } else { self.lanes() };
        self.expand(stage, step, lanes);
        out.resize(lanes);
    }

    pub(super) fn grid(&self, linear: Linear) -> Grid {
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

    fn map(&mut self, stage: &NestStage, step: &TileStep, op: MapOp, out: &mut Register) -> Result {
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

    pub(super) fn run_step<E: Multiply>(
        &mut self,
        stage: &NestStage,
        step: &TileStep,
        out: &mut Register,
    ) -> Result {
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
                    (self.frame.buffers.without_slices::<E>(*buffer)?, self.frame.locate(window, *fault)?);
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
                let dtype = self.frame.dtype(dot.matrix)?;
                with_dtype!(dtype, plain Factor => dot::run::<Factor>(dot, self.frame, starts, out.lanes_mut()))?;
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

    fn load<E: CpuElement>(
        &self,
        stage: &NestStage,
        step: &TileStep,
        address: Address,
        out: &mut Register,
    ) -> Result {
        let elements: Elements<E> = self.frame.buffers.without_slices(address.buffer)?;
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

    fn store<E: CpuElement>(&mut self, stage: &NestStage, step: &TileStep, address: Address) -> Result {
        let elements: Elements<E> = self.frame.buffers.without_slices(address.buffer)?;
        self.expand(stage, step, self.lanes());
        let values = self.operand(stage, step, 0).lanes();
        match self.regular(address, (step.operands.len() > 1).then(|| self.operand(stage, step, 1))) {
            // SAFETY: `NestPlan::run` gives each tile of outer points to one thread. The points of a nest are
            // independent: no point stores an element that another point stores or that another row reads. The
            // program's verifier checks that wherever a nest replaces a buffer in place.
            Some(grid) => unsafe { elements.store(&grid, values) },
            None => {
                let added = self.operand(stage, step, 1).lanes();
                // SAFETY: as above.
                self.for_each(address, added, |lane, at| unsafe { elements.set(at, values[lane]) })
            }
        }
    }
}
