//! Has a backward pass make an activation or a norm again instead of saving it, where one of its nests reads the same
//! inputs anyway. That costs only a write. The earliest results go first, as they would be kept the longest.

use std::ops::Range;

use super::{
    postpone::{dependents, parted},
    rows::by_store,
};
use crate::{
    cost::machine::MACHINE,
    ir::{
        kernel::{Axis, BufferId, Def, Nest},
        program::{Action, Instruction, Program},
    },
};

/// The part of a step's work that those writes may take.
const SHARE_OF_TIME: f64 = 0.012;
/// How far the result's readers may move back, to run after that nest.
const REACH: usize = 16;
/// Their other operands then wait too, and so may be only this many times as large.
const MOST_LARGER: usize = 8;
const MOST_VALUES: usize = 64;

/// Each kernel must have one nest.
pub(crate) fn rematerialize(mut program: Program) -> Program {
    let saved = saved_for_matmuls(&program);
    if saved.is_empty() {
        return program;
    }
    let total: f64 = program
        .instructions
        .iter()
        .map(|next| MACHINE.seconds(&program, &next.action) - MACHINE.launch)
        .sum();
    let mut spare = total * SHARE_OF_TIME;
    for Saved { buffer, maker, readers } in saved {
        let cost = program.buffers[buffer].bytes() as f64 / MACHINE.memory_bytes;
        let made = program.instructions[maker].action.only_nest().filter(|_| cost <= spare);
        let Some(mut guest) = made.and_then(|made| elementwise_form(made, buffer)) else { continue };
        // Earlier turns may have moved them.
        let end = program.instructions.len();
        let near = readers[0].saturating_sub(2 * REACH)..end.min(readers[readers.len() - 1] + 2 * REACH);
        let reads = |&at: &usize| {
            program.instructions[at].source.is_backward()
                && program.instructions[at].action.reads().contains(&buffer)
        };
        let readers: Vec<_> = near.filter(reads).collect();
        let mut kept_longer = readers.iter().flat_map(|&at| program.instructions[at].action.reads());
        let is_cheap =
            kept_longer.all(|other| program.buffers[other].len / MOST_LARGER <= program.buffers[buffer].len);
        let Some(&first) = readers.first().filter(|_| is_cheap) else { continue };
        let Some(host) = host(&program, &guest, first..end.min(first + REACH)) else { continue };
        let span = &program.instructions[first..=host];
        let moves = dependents(&program, span, |at| readers.contains(&(first + at)));
        let Some(moves) = moves.filter(|moves| !moves[host - first]) else { continue };
        let (new, mut nest) = (
            program.buffers.len(),
            span[host - first].action.only_nest().cloned().unwrap_or_else(|| guest.clone()),
        );
        guest.stores[0].0.buffer = new;
        nest.append(guest);
        if nest.values.len() > MOST_VALUES {
            continue;
        }
        for &reader in &readers {
            let reads = program.instructions[reader].action.reads_mut().into_iter();
            reads.filter(|read| **read == buffer).for_each(|read| *read = new);
        }
        program.buffers.push(program.buffers[buffer].clone());
        program.instructions[host].action = nest.into();
        let reordered = parted(&program.instructions[first..=host], &moves).concat();
        program.instructions.splice(first..=host, reordered);
        spare -= cost;
    }
    program
}

/// A buffer that one instruction of a forward pass writes, and that in a backward pass only matmuls read.
struct Saved {
    buffer: BufferId,
    maker: usize,
    readers: Vec<usize>,
}

/// In the order of their makers.
fn saved_for_matmuls(program: &Program) -> Vec<Saved> {
    let mut writers = vec![Vec::new(); program.buffers.len()];
    let (mut readers, mut is_kept) = (writers.clone(), vec![false; writers.len()]);
    for (at, Instruction { action, source, .. }) in program.instructions.iter().enumerate() {
        action.writes().into_iter().for_each(|buffer| writers[buffer].push(at));
        if source.is_backward() {
            action.reads().into_iter().for_each(|buffer| readers[buffer].push(at));
        }
    }
    for (id, buffer) in program.buffers.iter().enumerate() {
        buffer.base.into_iter().for_each(|base| [is_kept[id], is_kept[base]] = [true; 2]);
    }
    program.outputs.iter().for_each(|&(buffer, _)| is_kept[buffer] = true);
    let is_matmul =
        |&at: &usize| matches!(program.instructions[at].action, Action::Matmul(_) | Action::Grouped(_));
    let saved = |(buffer, readers): (BufferId, Vec<usize>)| {
        let &[maker] = &writers[buffer][..] else { return None };
        let is_saved =
            !is_kept[buffer] && !readers.is_empty() && !program.instructions[maker].source.is_backward();
        (is_saved && readers.iter().all(is_matmul)).then_some(Saved { buffer, maker, readers })
    };
    let mut saved: Vec<_> = readers.into_iter().enumerate().filter_map(saved).collect();
    saved.sort_by_key(|saved| saved.maker);
    saved
}

/// A nest without reductions that makes only `buffer`, in the loops of `made`. It loads what that has stored of each row.
fn elementwise_form(made: &Nest, buffer: BufferId) -> Option<Nest> {
    let mut nest = made.clone();
    for (store, value) in made.stores.iter().filter(|(store, _)| made.is_of_row(store)) {
        nest.values[*value].def = Def::Load(store.clone());
    }
    nest.stores.retain(|(store, _)| store.buffer == buffer && !made.is_of_row(store));
    let own = by_store(&nest).pop()?;
    let is_plain = own
        .values
        .iter()
        .all(|value| !matches!(value.def, Def::Reduce { .. } | Def::Dot { .. } | Def::Lookup { .. }));
    is_plain.then_some(Nest { outer: nest.outer, inner: nest.inner, ..own })
}

/// The first nest `among` these positions that has the loops and reads the buffers of `guest`.
fn host(program: &Program, guest: &Nest, mut among: Range<usize>) -> Option<usize> {
    among.find(|&at| {
        program.instructions[at].action.only_nest().is_some_and(|nest| {
            (&nest.outer, &nest.inner) == (&guest.outer, &guest.inner)
                && nest.vector().is_none()
                && nest.reductions().next().is_some() != nest.inner.is_empty()
                && guest.reads().all(|buffer| {
                    nest.reads().any(|other| other == buffer) || is_small(program, buffer, guest)
                })
        })
    })
}

/// Whether `buffer` has at most an element for each row or column of `nest`.
fn is_small(program: &Program, buffer: BufferId, nest: &Nest) -> bool {
    !nest.inner.is_empty()
        && program.buffers[buffer].len <= Axis::points(&nest.outer).max(Axis::points(&nest.inner))
}
