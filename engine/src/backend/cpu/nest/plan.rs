//! Turns a nest into steps over registers, once, when its program is loaded.

use std::collections::HashMap;

use shardstep_sharding::{Atom, Expr, Role, Term, Var};

use super::{
    chain::{self, Chain},
    step::{Address, Level, Linear, StepId, TileGemv, TileStep, Work},
};
use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::{
        graph::{
            op::ReduceOp,
            scalar::{MapOp, Scalar},
        },
        kernel::{Access, Axis, Def, Nest, Value, ValueId},
    },
};

/// One loop inside the outer axes: a reduction, or the stores. Stages share only their totals, so nothing
/// is evaluated for a loop that is empty.
#[derive(Clone, Debug)]
pub(super) struct NestStage {
    pub extents: Vec<Expr>,
    pub steps: Vec<TileStep>,
    /// The steps that run for each tile of points, in their order.
    pub body: Vec<StepId>,
    pub chains: Vec<Chain>,
    /// For a reduction, its op and its result over nothing.
    pub reduction: Option<(ReduceOp, Scalar)>,
}

/// A nest, ready to interpret.
#[derive(Clone, Debug, Default)]
pub(crate) struct NestPlan {
    pub(super) outer: Vec<Expr>,
    /// How many of the first outer axes no GEMV's matrix depends on.
    pub(super) batch_axes: usize,
    /// The last one stores.
    pub(super) stages: Vec<NestStage>,
    /// Expressions over sizes, evaluated once per run.
    pub(super) numbers: Vec<Expr>,
    pub(super) registers: usize,
}

impl NestPlan {
    pub fn new(nest: &Nest) -> Result<NestPlan> {
        let is_batch = |axis: &&Axis| {
            let mut matrices = nest.values.iter().filter_map(|value| match &value.def {
                Def::Dot { matrix, .. } => Some(matrix),
                _ => None,
            });
            matrices.clone().next().is_some() && matrices.all(|matrix| matrix.at.stride(&axis.var) == Some(0))
        };
        let (mut outer, rest): (Vec<_>, Vec<_>) = nest.outer.iter().partition(is_batch);
        let mut plan = NestPlan { batch_axes: outer.len(), ..NestPlan::default() };
        outer.extend(rest);
        plan.outer = outer.iter().map(|axis| axis.extent.clone()).collect();

        for value in &nest.values {
            if let Def::Reduce { op, axes, body } = &value.def {
                let mut builder = StageBuilder::new(&mut plan, nest, &outer, axes, [*body])?;
                let body = builder.value(*body)?;
                builder.push(Work::Fold(*op), builder.steps[body].dtype, vec![body], Level::Columns);
                builder.finish(Some((*op, identity(*op, value.dtype))));
            }
        }
        let stored = nest.stores.iter().map(|&(_, value)| value);
        let mut builder = StageBuilder::new(&mut plan, nest, &outer, &nest.inner, stored)?;
        for (access, value) in &nest.stores {
            let (value, (address, offset)) = (builder.value(*value)?, builder.address(access)?);
            let operands = [value].into_iter().chain(offset).collect();
            let level = if nest.is_of_row(access) { Level::Rows } else { Level::Columns };
            builder.push(Work::Store(address), builder.steps[value].dtype, operands, level);
        }
        builder.finish(None);
        Ok(plan)
    }
}

fn identity(op: ReduceOp, dtype: DType) -> Scalar {
    let (least, most) = match dtype.integers() {
        Some(range) => (Scalar::Int(*range.start()), Scalar::Int(*range.end())),
        None => (Scalar::float(f64::NEG_INFINITY), Scalar::float(f64::INFINITY)),
    };
    match op {
        ReduceOp::Sum if dtype.is_float() => Scalar::float(0.0),
        ReduceOp::Sum => Scalar::Int(0),
        ReduceOp::Max => least,
        ReduceOp::Min => most,
    }
}

/// The values that a stage must have before it can compute `def`.
fn operands(def: &Def) -> &[ValueId] {
    match def {
        Def::Map(_, operands) => operands,
        Def::Lookup { index, .. } => std::slice::from_ref(index),
        _ => &[],
    }
}

fn is_index(var: &Var) -> bool {
    var.role == Role::Index
}

/// Makes one stage.
struct StageBuilder<'a> {
    plan: &'a mut NestPlan,
    own: &'a [Axis],
    /// The outer variables, and then those of `own`.
    vars: Vec<Var>,
    steps: Vec<TileStep>,
    values: HashMap<ValueId, StepId>,
    indices: HashMap<Expr, StepId>,
    spread: HashMap<StepId, StepId>,
}

impl<'a> StageBuilder<'a> {
    /// Starts with the steps that compute `roots`.
    fn new(
        plan: &'a mut NestPlan,
        nest: &Nest,
        outer: &[&Axis],
        own: &'a [Axis],
        roots: impl IntoIterator<Item = ValueId>,
    ) -> Result<Self> {
        let vars = outer.iter().copied().chain(own).map(|axis| axis.var).collect();
        let (values, indices, spread) = Default::default();
        let mut builder = StageBuilder { plan, own, vars, steps: Vec::new(), values, indices, spread };
        let mut needed = vec![false; nest.values.len()];
        let mut pending: Vec<_> = roots.into_iter().collect();
        while let Some(id) = pending.pop() {
            if needed.get_mut(id).is_some_and(|needed| !std::mem::replace(needed, true)) {
                pending.extend(operands(&nest.values[id].def));
            }
        }
        let mut reductions = 0;
        for (id, value) in nest.values.iter().enumerate() {
            if needed[id] {
                let step = builder.compute(value, reductions)?;
                builder.values.insert(id, step);
            }
            reductions += usize::from(matches!(value.def, Def::Reduce { .. }));
        }
        Ok(builder)
    }

    fn value(&self, id: ValueId) -> Result<StepId> {
        self.values.get(&id).copied().ok_or_else(|| Error::internal(format!("value {id} is used too early")))
    }

    /// `reductions` counts those before `value` in the nest.
    fn compute(&mut self, value: &Value, reductions: usize) -> Result<StepId> {
        let mut operands =
            operands(&value.def).iter().map(|&id| self.value(id)).collect::<Result<Vec<_>>>()?;
        let mut level = Level::Fixed;
        let work = match &value.def {
            Def::Const(scalar) => Work::Const(*scalar),
            Def::Index(expr) if value.dtype == DType::I64 => return self.index(expr),
            Def::Index(expr) => {
                operands.push(self.index(expr)?);
                Work::Map(MapOp::Cast)
            }
            Def::Load(access) => {
                let (address, offset) = self.address(access)?;
                operands.extend(offset);
                level = self.level(&access.at);
                Work::Load(address)
            }
            Def::Lookup { table, stride, window, fault, .. } => {
                operands.push(self.index(&table.at)?);
                Work::Lookup {
                    buffer: table.buffer,
                    stride: *stride as i64,
                    window: window.clone(),
                    fault: *fault,
                }
            }
            Def::Map(op, _) => Work::Map(*op),
            Def::Reduce { .. } => {
                let total = if value.dtype.is_float() { DType::F64 } else { DType::I64 };
                operands.push(self.push(Work::Total(reductions), total, Vec::new(), Level::Rows));
                Work::Map(MapOp::Cast)
            }
            Def::Dot { axes, matrix, vector } => {
                let origin = |var: &Var| axes.iter().any(|axis| axis.var == *var).then(Expr::default);
                operands.push(self.index(&matrix.at.substitute(&origin))?);
                operands.push(self.index(&vector.at.substitute(&origin))?);
                Work::Dot(TileGemv {
                    matrix: matrix.buffer,
                    vector: vector.buffer,
                    axes: summed(axes, matrix, vector)?,
                })
            }
        };
        Ok(self.push(work, value.dtype, operands, level))
    }

    /// Adds a step, which runs at `level` or as often as its operands do.
    fn push(&mut self, work: Work, dtype: DType, mut operands: Vec<StepId>, level: Level) -> StepId {
        let level = operands.iter().map(|&operand| self.steps[operand].level).fold(level, Level::max);
        if level == Level::Columns && !self.own.is_empty() {
            operands.iter_mut().for_each(|operand| *operand = self.in_loop(*operand));
        }
        self.steps.push(TileStep { work, dtype, operands, level, register: 0 });
        self.steps.len() - 1
    }

    fn in_loop(&mut self, id: StepId) -> StepId {
        if self.steps[id].level != Level::Rows {
            return id;
        }
        *self.spread.entry(id).or_insert_with(|| {
            let dtype = self.steps[id].dtype;
            self.steps.push(TileStep {
                work: Work::Spread,
                dtype,
                operands: vec![id],
                level: Level::Columns,
                register: 0,
            });
            self.steps.len() - 1
        })
    }

    fn level(&self, expr: &Expr) -> Level {
        match expr.uses(|var| self.own.iter().any(|axis| axis.var == *var)) {
            true => Level::Columns,
            false if expr.uses(is_index) => Level::Rows,
            false => Level::Fixed,
        }
    }

    fn address(&mut self, access: &Access) -> Result<(Address, Option<StepId>)> {
        let (at, offset) = self.split(&access.at)?;
        Ok((Address { buffer: access.buffer, at }, offset))
    }

    /// The linear part of `expr`, and the step that computes the rest.
    fn split(&mut self, expr: &Expr) -> Result<(Linear, Option<StepId>)> {
        let mut numbers = vec![Expr::default(); 1 + self.vars.len()];
        let mut rest = None;
        for term in expr.terms() {
            let varies =
                |atom: &Atom| Expr::from(Term { atoms: vec![atom.clone()], scale: 1 }).uses(is_index);
            let (varying, atoms): (Vec<_>, Vec<_>) = term.atoms.iter().cloned().partition(varies);
            let scale = Expr::from(Term { atoms, scale: term.scale });
            match &varying[..] {
                [] => numbers[0] = &numbers[0] + scale,
                [Atom::Var(var)] => {
                    let axis = self.vars.iter().position(|other| other == var);
                    let axis =
                        axis.ok_or_else(|| Error::internal(format!("{var} is used outside its loop")))?;
                    numbers[1 + axis] = &numbers[1 + axis] + scale;
                }
                _ => {
                    let mut product = self.index(&scale)?;
                    for atom in &varying {
                        let factor = self.atom(atom)?;
                        product = self.integer(MapOp::Mul, product, factor);
                    }
                    rest = Some(rest.map_or(product, |rest| self.integer(MapOp::Add, rest, product)));
                }
            }
        }
        let linear = self.plan.numbers.len();
        self.plan.numbers.extend(numbers);
        Ok((linear, rest))
    }

    fn index(&mut self, expr: &Expr) -> Result<StepId> {
        if let Some(&step) = self.indices.get(expr) {
            return Ok(step);
        }
        let (linear, rest) = self.split(expr)?;
        let level = match self.plan.numbers[linear + 1..].iter().rposition(|stride| stride.known() != Some(0))
        {
            Some(axis) if axis >= self.plan.outer.len() => Level::Columns,
            Some(_) => Level::Rows,
            None => Level::Fixed,
        };
        let linear = self.push(Work::Linear(linear), DType::I64, Vec::new(), level);
        let step = rest.map_or(linear, |rest| self.integer(MapOp::Add, linear, rest));
        self.indices.insert(expr.clone(), step);
        Ok(step)
    }

    fn atom(&mut self, atom: &Atom) -> Result<StepId> {
        let (op, a, b) = match atom {
            Atom::Var(var) => return self.index(&Expr::from(*var)),
            // `MapOp::Div` gives 0 only for a divisor of 0.
            Atom::Div(a, b) => (MapOp::Div, a.clone(), b.at_least(0)),
            Atom::Rem(a, b) => return self.index(&((a - a.div_floor(b) * b) * b.at_least(0).at_most(1))),
            Atom::Min(a, b) => (MapOp::Min, a.clone(), b.clone()),
            Atom::Max(a, b) => (MapOp::Max, a.clone(), b.clone()),
        };
        let (a, b) = (self.index(&a)?, self.index(&b)?);
        Ok(self.integer(op, a, b))
    }

    fn integer(&mut self, op: MapOp, a: StepId, b: StepId) -> StepId {
        self.push(Work::Map(op), DType::I64, vec![a, b], Level::Fixed)
    }

    fn finish(mut self, reduction: Option<(ReduceOp, Scalar)>) {
        assign_registers(&mut self.steps, &mut self.plan.registers);
        let extents = self.own.iter().map(|axis| axis.extent.clone()).collect();
        let innermost = if self.own.is_empty() { Level::Rows } else { Level::Columns };
        let mut body: Vec<_> =
            (0..self.steps.len()).filter(|&id| self.steps[id].level >= innermost).collect();
        body.sort_by_key(|&id| self.steps[id].level);
        let chains = chain::find(&self.steps, &body);
        self.plan.stages.push(NestStage { extents, steps: self.steps, body, chains, reduction });
    }
}

/// The summed axes of a GEMV, with those that move least in the matrix last.
fn summed(axes: &[Axis], matrix: &Access, vector: &Access) -> Result<Vec<(Expr, i64, i64)>> {
    let strides =
        |axis: &Axis| Some((axis.extent.clone(), matrix.at.stride(&axis.var)?, vector.at.stride(&axis.var)?));
    let axes: Option<Vec<_>> = axes.iter().map(strides).collect();
    let mut axes = axes.ok_or_else(|| Error::internal("a GEMV has no constant stride"))?;
    axes.sort_by_key(|&(_, stride, _)| std::cmp::Reverse(stride.unsigned_abs()));
    Ok(axes)
}

/// Reuses each register after its last reader, so that deep expressions stay in the cache. Adds to their `count`.
fn assign_registers(steps: &mut [TileStep], count: &mut usize) {
    let mut order: Vec<_> = (0..steps.len()).collect();
    order.sort_by_key(|&id| steps[id].level);
    let mut last_reader = vec![None; steps.len()];
    for &id in &order {
        steps[id].operands.iter().for_each(|&operand| last_reader[operand] = Some(id));
    }
    let mut free = Vec::new();
    for id in order {
        steps[id].register = free.pop().unwrap_or(*count);
        *count = (*count).max(steps[id].register + 1);
        for &operand in &steps[id].operands {
            // What a loop reads from before it must last through all its tiles.
            if steps[operand].level == steps[id].level
                && last_reader[operand].take_if(|last| *last == id).is_some()
            {
                free.push(steps[operand].register);
            }
        }
    }
}
