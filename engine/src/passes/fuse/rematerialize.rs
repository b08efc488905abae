//! Has a backward pass make cheap values again instead of saving them, within a small share of the step's time. Those
//! that would be kept the longest go first.

use std::{cmp::Reverse, ops::Range};

use super::postpone::{dependents, parted};
use crate::{
    cost::machine::Machine,
    ir::{
        graph::scalar::MapOp,
        kernel::{Axis, BufferId, Def, Nest},
        program::{Action, Instruction, Program},
    },
};

/// The part of a step's work that this may take.
const SHARE_OF_TIME: f64 = 0.012;
/// Further kernels are worth their time only if together they free this many bytes.
const LEAST_FREED: usize = 1 << 30;
/// How far the result's readers may move back, to run after that nest.
const REACH: usize = 16;
/// Their other operands then wait too, and so may be only this many times as large.
const MOST_LARGER: usize = 8;
const MOST_VALUES: usize = 64;

/// Each kernel must have one nest.
pub(crate) fn rematerialize(mut program: Program, machine: &Machine) -> Program {
    let total: f64 = program.instructions.iter().map(|next| machine.work_seconds(&program, next)).sum();
    let spare = beside_gradients(&mut program, machine, total * SHARE_OF_TIME);
    from_arguments(&mut program, machine, spare);
    program
}

/// Makes an activation or a norm again in a nest that reads the same inputs anyway, which costs only a write. Gives
/// what is left of the `spare` seconds.
fn beside_gradients(program: &mut Program, machine: &Machine, mut spare: f64) -> f64 {
    for Saved { buffer, maker, readers } in saved_for_matmuls(program) {
        let cost = program.buffers[buffer].bytes() as f64 / machine.moved_bytes();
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
        let Some(host) = host(program, &guest, first..end.min(first + REACH)) else { continue };
        let span = &program.instructions[first..=host];
        let moves = dependents(program, span, |at| readers.contains(&(first + at)));
        let Some(moves) = moves.filter(|moves| !moves[host - first]) else { continue };
        let mut nest = span[host - first].action.only_nest().cloned().unwrap_or_else(|| guest.clone());
        guest.stores[0].0.buffer = program.buffers.len();
        nest.append(guest);
        if nest.values.len() > MOST_VALUES {
            continue;
        }
        read_anew(program, buffer, &readers);
        program.instructions[host].action = nest.into();
        let reordered = parted(&program.instructions[first..=host], &moves).concat();
        program.instructions.splice(first..=host, reordered);
        spare -= cost;
    }
    spare
}

/// Repeats the nests that read only arguments, as the cast of a weight does, just ahead of their readers. Quantised weights
/// are always widened again, or they would save no memory.
fn from_arguments(program: &mut Program, machine: &Machine, mut spare: f64) {
    let made = |saved: &Saved| {
        program.instructions[saved.maker].action.only_nest().filter(|nest| nest.stores.len() == 1)
    };
    let unpacks = |saved: &Saved| {
        made(saved).is_some_and(|nest| {
            nest.values.iter().any(|value| matches!(value.def, Def::Map(MapOp::Unpack(_), _)))
        })
    };
    let mut chosen = saved_for_matmuls(program);
    chosen.sort_by_key(|saved| Reverse(saved.readers[0]));
    chosen.retain(|saved| {
        let suits =
            made(saved).is_some_and(|nest| nest.reads().all(|buffer| program.inputs.contains(&buffer)));
        let left = spare - machine.most_seconds(program, &program.instructions[saved.maker]);
        unpacks(saved)
            || Some(left).filter(|&left| suits && left >= 0.0).inspect(|&left| spare = left).is_some()
    });
    let freed = chosen.iter().map(|saved| program.buffers[saved.buffer].bytes());
    if freed.fold(0, usize::saturating_add) < LEAST_FREED {
        chosen.retain(unpacks);
    }
    let mut repeats = Vec::new();
    for Saved { buffer, maker, readers } in chosen {
        let (mut repeat, new) = (program.instructions[maker].clone(), read_anew(program, buffer, &readers));
        repeat.source.phase = program.instructions[readers[0]].source.phase;
        if let Action::Kernel(kernel) = &mut repeat.action {
            kernel.nests[0].stores[0].0.buffer = new;
        }
        repeats.push((readers[0], repeat));
    }
    repeats.into_iter().for_each(|(at, repeat)| program.instructions.insert(at, repeat));
}

/// Adds a buffer like `old`, which the instructions at `readers` then read in its place.
fn read_anew(program: &mut Program, old: BufferId, readers: &[usize]) -> BufferId {
    let new = program.buffers.len();
    program.buffers.push(program.buffers[old].clone());
    for &reader in readers {
        let reads = program.instructions[reader].action.reads_mut().into_iter();
        reads.filter(|read| **read == old).for_each(|read| *read = new);
    }
    new
}

/// A buffer that one instruction of a forward pass writes, and that from some point only matmuls of a backward pass read.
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
        for buffer in action.reads() {
            match source.is_backward() {
                true => readers[buffer].push(at),
                false => is_kept[buffer] |= !readers[buffer].is_empty(),
            }
        }
    }
    for (id, buffer) in program.buffers.iter().enumerate() {
        buffer.base.into_iter().for_each(|base| [is_kept[id], is_kept[base]] = [true; 2]);
    }
    program.outputs.iter().for_each(|&(buffer, _)| is_kept[buffer] = true);
    // The gradient of a low-rank adapter is a skinny one.
    let is_matmul = |&at: &usize| match &program.instructions[at].action {
        Action::Kernel(kernel) => kernel.nests.iter().any(Nest::has_gemm),
        action => action.large_factor().is_some(),
    };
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
    nest.prune();
    let is_plain = nest
        .values
        .iter()
        .all(|value| !matches!(value.def, Def::Reduce { .. } | Def::Dot { .. } | Def::Lookup { .. }));
    (is_plain && nest.stores.len() == 1).then_some(nest)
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
