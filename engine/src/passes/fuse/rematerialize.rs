//! Has a backward pass make an elementwise result again instead of saving it, where one of its nests reads the same
//! inputs anyway. That costs only a write. The earliest results go first, as they would be kept the longest.

use crate::{
    cost::machine::MACHINE,
    ir::{
        kernel::{BufferId, Def, Nest},
        program::{Action, Instruction, Program},
    },
};

/// The part of a step's work that those writes may take.
const SHARE_OF_TIME: f64 = 0.005;
/// How far that nest may move forward, to run before the result's reader.
const REACH: usize = 8;
const MOST_VALUES: usize = 64;

/// Each kernel must have one nest.
pub(crate) fn rematerialize(mut program: Program) -> Program {
    let saved = saved_for_one_reader(&program);
    if saved.is_empty() {
        return program;
    }
    let total: f64 = program
        .instructions
        .iter()
        .map(|next| MACHINE.seconds(&program, &next.action) - MACHINE.launch)
        .sum();
    let mut spare = total * SHARE_OF_TIME;
    let mut moves = Vec::new();
    for (buffer, maker, reader) in saved {
        let cost = program.buffers[buffer].bytes() as f64 / MACHINE.memory_bytes;
        let Some(made) = program.instructions[maker].action.only_nest().filter(|_| cost <= spare) else {
            continue;
        };
        let Some((host, nest)) = host(&program, made, reader) else { continue };
        let (mut nest, mut guest) = (nest.clone(), made.clone());
        guest.stores[0].0.buffer = program.buffers.len();
        nest.append(guest);
        if nest.values.len() <= MOST_VALUES && moves.iter().all(|&(from, to)| host < from || to < reader) {
            let reads = program.instructions[reader].action.reads_mut().into_iter();
            reads.filter(|read| **read == buffer).for_each(|read| *read = program.buffers.len());
            program.buffers.push(program.buffers[buffer].clone());
            program.instructions[host].action = nest.into();
            moves.push((reader, host));
            spare -= cost;
        }
    }
    moves.into_iter().for_each(|(reader, host)| program.instructions[reader..=host].rotate_right(1));
    program
}

/// The buffers that one instruction of a forward pass writes and one of a backward pass reads, with those two.
fn saved_for_one_reader(program: &Program) -> Vec<(BufferId, usize, usize)> {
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
    let saved = |buffer: BufferId| {
        let (&[maker], &[reader]) = (&writers[buffer][..], &readers[buffer][..]) else { return None };
        let is_matmul = matches!(program.instructions[reader].action, Action::Matmul(_) | Action::Grouped(_));
        let is_saved = !is_kept[buffer] && !program.instructions[maker].source.is_backward();
        (is_saved && is_matmul).then_some((buffer, maker, reader))
    };
    let mut saved: Vec<_> = (0..writers.len()).filter_map(saved).collect();
    saved.sort_by_key(|&(_, maker, _)| maker);
    saved
}

/// A nest soon after `reader` that could run before it, and that has the loops and reads the buffers of `made`.
fn host<'a>(program: &'a Program, made: &Nest, reader: usize) -> Option<(usize, &'a Nest)> {
    let is_elementwise = |nest: &Nest| {
        let is_plain = |def: &Def| !matches!(def, Def::Reduce { .. } | Def::Dot { .. } | Def::Lookup { .. });
        nest.inner.is_empty() && nest.values.iter().all(|value| is_plain(&value.def))
    };
    if made.stores.len() != 1 || !is_elementwise(made) {
        return None;
    }
    let mut unready = Vec::new();
    let following = program.instructions.iter().enumerate().skip(reader).take(REACH);
    for (at, next) in following.take_while(|(_, next)| !next.action.is_barrier()) {
        if let Some(nest) = next.action.only_nest()
            && nest.outer == made.outer
            && is_elementwise(nest)
            && made.reads().all(|buffer| nest.reads().any(|other| other == buffer))
            && !nest.reads().any(|buffer| unready.contains(&buffer))
            && nest.writes().all(|buffer| program.buffers[buffer].base.is_none())
        {
            return Some((at, nest));
        }
        unready.extend(next.action.writes());
    }
    None
}
