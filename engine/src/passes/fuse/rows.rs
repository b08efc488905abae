//! Brings the elementwise work that follows the reductions of long rows into their nest, which then finds each row
//! in the cache. So cross-entropy and its gradient read the logits from memory once.

use std::collections::HashSet;

use shardstep_sharding::{Expr, Var};

use crate::ir::{
    kernel::{Access, Axis, Def, LEAST_PADDED_ROW, MANY_ROWS, Nest, ValueId},
    local::index_along,
    program::{Action, Instruction, Program},
};

/// How many instructions may lie between the reductions and that work.
const REACH: usize = 12;
const MOST_VALUES: usize = 96;

/// Each kernel must have one nest.
pub(crate) fn join_rows(mut program: Program) -> Program {
    for at in 0..program.instructions.len() {
        if let Some((count, joined)) = program.instructions.get(at..).and_then(|rest| joined(&program, rest))
        {
            program.instructions.splice(at..at + count, joined);
        }
    }
    program
}

/// How many of the first instructions to replace, and by what.
fn joined(program: &Program, instructions: &[Instruction]) -> Option<(usize, Vec<Instruction>)> {
    let first = instructions.first()?;
    let mut rows = LongRows::of(first.action.only_nest()?)?;
    let (mut host, mut before, mut after) = (first.clone(), Vec::new(), Vec::new());
    let mut late = HashSet::new();
    for (at, next) in instructions.iter().enumerate().take(REACH).skip(1) {
        if next.action.writes().iter().any(|&buffer| program.buffers[buffer].base.is_some()) {
            return None;
        }
        // Collectives, such as that of the loss, all stay behind, and so keep their order on every rank.
        if let Action::Collective(collective) = &next.action {
            late.insert(collective.output);
            after.push(next.clone());
            continue;
        }
        let whole = next.action.only_nest()?;
        // A count of the rows often shares a nest with the sum of their results, and must move ahead without it.
        let is_small = whole.vector().is_none() && whole.visits() <= Axis::points(&rows.nest.outer);
        for nest in if is_small { by_store(whole) } else { vec![whole.clone()] } {
            let is_late = nest.reads().any(|buffer| late.contains(&buffer));
            let apart = Instruction { action: nest.clone().into(), ..next.clone() };
            if let Some(grown) = rows.with(&nest).filter(|_| !is_late) {
                rows = grown;
                host.absorb(next);
            } else if is_late || nest.reads().any(|buffer| rows.nest.writes().any(|own| own == buffer)) {
                late.extend(nest.writes());
                after.push(apart);
            } else {
                before.push(apart);
            }
        }
        if !rows.nest.inner.is_empty() {
            host.action = Action::from(rows.nest);
            return Some((at + 1, [before, vec![host], after].concat()));
        }
    }
    None
}

/// A nest for each store, with only the values and the loops that it needs.
pub(super) fn by_store(nest: &Nest) -> Vec<Nest> {
    let only = |(access, value): &(Access, ValueId)| {
        let mut own =
            Nest { outer: nest.outer.clone(), inner: Vec::new(), values: Vec::new(), stores: Vec::new() };
        let mut is_needed = vec![false; nest.values.len()];
        is_needed[*value] = true;
        let mut values = nest.values.clone();
        for id in (0..values.len()).rev() {
            if is_needed[id] {
                values[id].def.operands_mut().iter().for_each(|&operand| is_needed[operand] = true);
            }
        }
        let mut moved = Vec::new();
        for (mut value, is_needed) in values.into_iter().zip(is_needed) {
            value.def.operands_mut().iter_mut().for_each(|operand| *operand = moved[*operand]);
            moved.push(own.values.len());
            own.values.extend(is_needed.then_some(value));
        }
        own.stores.push((access.clone(), moved[*value]));
        if !nest.is_of_row(access) {
            let has_reductions = own.reductions().next().is_some();
            if has_reductions { &mut own.inner } else { &mut own.outer }.extend(nest.inner.clone());
        }
        own
    };
    nest.stores.iter().map(only).collect()
}

/// A nest whose reductions all run along `columns`.
struct LongRows {
    nest: Nest,
    columns: Axis,
}

impl LongRows {
    fn of(nest: &Nest) -> Option<LongRows> {
        let [columns] = nest.reductions().next()? else { return None };
        let suits = nest.inner.is_empty()
            && Axis::points(&nest.outer) >= MANY_ROWS
            && columns.extent.known().is_some()
            && columns.extent.bound() >= LEAST_PADDED_ROW
            && nest.reductions().all(|axes| axes == std::slice::from_ref(columns));
        suits.then(|| LongRows { nest: nest.clone(), columns: columns.clone() })
    }

    /// This and `guest` in one, if that goes over the same rows, and reads their results or their elements.
    fn with(&self, guest: &Nest) -> Option<LongRows> {
        let (mut nest, guest) =
            (self.nest.clone(), self.aligned(guest).filter(|_| self.nest.inner.is_empty())?);
        let is_own = |buffer| self.nest.writes().any(|own| own == buffer);
        let shares_elements = guest.values.iter().any(|value| {
            let Def::Load(load) = &value.def else { return false };
            let at = guest.in_reduction(&load.at, std::slice::from_ref(&self.columns));
            let is_same =
                |def: &Def| matches!(def, Def::Load(own) if own.buffer == load.buffer && own.at == at);
            self.columns.moves(std::slice::from_ref(&at))
                && self.nest.values.iter().any(|own| is_same(&own.def))
        });
        let is_wide = !guest.inner.is_empty() || guest.reductions().next().is_some();
        if !(if is_wide { shares_elements } else { guest.reads().any(is_own) }) {
            return None;
        }
        nest.inner = guest.inner.clone();
        nest.append(guest);
        let is_whole = !nest.reads().any(is_own) && nest.values.len() <= MOST_VALUES;
        is_whole.then(|| LongRows { nest, columns: self.columns.clone() })
    }

    /// `guest` in this nest's variables. A loop over the columns becomes its inner one.
    fn aligned(&self, guest: &Nest) -> Option<Nest> {
        let (outer, columns) = (&self.nest.outer, &self.columns);
        let unused = outer.iter().chain([columns]).map(|axis| axis.var.id + 1).max()?;
        let inner = Axis { var: index_along(unused, &columns.extent), extent: columns.extent.clone() };
        let inner = Vec::from_iter((guest.outer.len() > outer.len()).then_some(inner));
        let mut pairs: Vec<_> = guest.outer.iter().zip(outer.iter().chain(&inner)).collect();
        for axes in guest.reductions() {
            let ([axis], []) = (axes, &inner[..]) else { return None };
            pairs.push((axis, columns));
        }
        let fits = guest.inner.is_empty()
            && guest.vector().is_none()
            && guest.outer.len() == outer.len() + inner.len()
            && pairs.iter().all(|(old, new)| old.extent == new.extent);
        if !fits {
            return None;
        }
        let renamed =
            |var: &Var| pairs.iter().find(|(old, _)| old.var == *var).map(|(_, new)| Expr::from(new.var));
        let mut nest = Nest { outer: outer.clone(), inner: inner.clone(), ..guest.clone() };
        nest.exprs_mut().into_iter().for_each(|expr| *expr = expr.substitute(&renamed));
        for value in &mut nest.values {
            if let Def::Reduce { axes, .. } = &mut value.def {
                *axes = vec![columns.clone()];
            }
        }
        Some(nest)
    }
}
