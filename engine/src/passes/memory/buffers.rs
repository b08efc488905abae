//! Gives each buffer a place. Updates happen in place, and a copy is made only where that would destroy a
//! value that is still needed.

use shardstep_sharding::Expr;

use super::{
    packing::{LiveRange, repack},
    streams,
};
use crate::{
    error::{Error, Result},
    ir::{
        kernel::{Access, Axis, BufferId, Def, Nest, Value},
        local::index_along,
        program::{ALIGNMENT, Action, Buffer, Instruction, Place, Program},
    },
};

/// The instructions from a buffer's first write to its last use. Outputs are used after the last one.
#[derive(Clone, Copy, Default)]
struct Lifetime {
    first_write: Option<usize>,
    last_use: Option<usize>,
}

pub(crate) fn plan_memory(mut program: Program) -> Result<Program> {
    copy_bases_still_needed(&mut program);
    let mut places = vec![None; program.buffers.len()];
    program.inputs.iter().enumerate().for_each(|(input, &buffer)| places[buffer] = Some(Place::Input(input)));
    place_outputs(&mut program, &mut places);
    let lives = lives_beside_other_streams(&program);
    program.host_bytes = fill_arena(&program, &mut places, &lives, Place::Host)?;
    program.scratch_bytes = fill_arena(&program, &mut places, &lives, Place::Scratch)?;
    for id in 0..program.buffers.len() {
        program.buffers[id].place = places[origin(&program, id)].unwrap_or(Place::Scratch(0));
    }
    Ok(program)
}

/// The first of the chain of buffers that update each other in one place.
fn origin(program: &Program, mut buffer: BufferId) -> BufferId {
    while let Some(base) = program.buffers[buffer].base {
        buffer = base;
    }
    buffer
}

/// The life of each buffer, counted for the buffer that `owner` names.
fn lives(program: &Program, owner: impl Fn(BufferId) -> BufferId) -> Vec<Lifetime> {
    let mut lives = vec![Lifetime::default(); program.buffers.len()];
    for (at, Instruction { action, .. }) in program.instructions.iter().enumerate() {
        let writes = action.writes();
        for &buffer in &writes {
            lives[owner(buffer)].first_write.get_or_insert(at);
        }
        action.reads().into_iter().chain(writes).for_each(|buffer| lives[owner(buffer)].last_use = Some(at));
    }
    program.outputs.iter().for_each(|&(buffer, _)| lives[owner(buffer)].last_use = Some(usize::MAX));
    lives
}

/// Lets an update start from a copy of its base, where the base must survive it.
fn copy_bases_still_needed(program: &mut Program) {
    let lives = lives(program, |buffer| buffer);
    let is_output = |buffer: BufferId| lives[buffer].last_use == Some(usize::MAX);
    // Only the chain of updates that ends as an input's new value may write into that input.
    let mut heirs = vec![None; program.buffers.len()];
    for &(mut buffer, place) in &program.outputs {
        while let Some(base) = program.buffers[buffer].base.filter(|&base| !is_output(base)) {
            if matches!(place, Place::Input(input) if program.inputs[input] == base) {
                heirs[base] = Some(buffer);
            }
            buffer = base;
        }
    }
    // Of the other updates of one base, only the last may have its place.
    let mut updates: Vec<_> = (program.buffers.iter().enumerate())
        .filter_map(|(id, buffer)| Some((lives[id].first_write?, id, buffer.base?)))
        .collect();
    updates.sort();
    let mut next_update = vec![None; program.buffers.len()];
    for (at, id, base) in updates.into_iter().rev() {
        let needed_later = lives[base].last_use >= Some(at) || next_update[base].replace(id).is_some();
        if needed_later || (program.inputs.contains(&base) && heirs[base] != Some(id)) {
            next_update[base] = Some(id);
            let (copy, instruction) = copy_of(program, base, at);
            program.instructions.insert(at, instruction);
            program.buffers[id].base = Some(copy);
        }
    }
}

/// A new buffer, and an instruction that fills it from `from` on behalf of instruction `cause`.
pub(super) fn copy_of(program: &mut Program, from: BufferId, cause: usize) -> (BufferId, Instruction) {
    let Buffer { dtype, len, .. } = program.buffers[from];
    let to = program.buffers.len();
    program.buffers.push(Buffer { dtype, len, place: Place::Scratch(0), base: None });
    let extent = Expr::from(len);
    let var = index_along(0, &extent);
    let nest = Nest {
        outer: vec![Axis { var, extent }],
        inner: Vec::new(),
        values: vec![Value { dtype, def: Def::Load(Access { buffer: from, at: var.into() }) }],
        stores: vec![(Access { buffer: to, at: var.into() }, 0)],
    };
    (to, Instruction::new(nest.into(), program.instructions[cause].source.clone()))
}

/// Computes each output where the caller expects it, or else copies it there at the end.
fn place_outputs(program: &mut Program, places: &mut Vec<Option<Place>>) {
    let lives = lives(program, |buffer| origin(program, buffer));
    for output in 0..program.outputs.len() {
        let (buffer, target) = program.outputs[output];
        let chain = origin(program, buffer);
        let Some(at) = lives[chain].first_write.filter(|_| places[chain] != Some(target)) else { continue };
        let vacant = match target {
            Place::Input(input) => {
                let old = program.inputs[input];
                let in_step =
                    |action: &Action| matches!(action, Action::Kernel(k) if k.can_replace(old, chain));
                let last = lives[old].last_use;
                last < Some(at)
                    || (last == Some(at)
                        && lives[old].first_write.is_none()
                        && in_step(&program.instructions[at].action))
            }
            _ => true,
        };
        if vacant && places[chain].is_none() {
            places[chain] = Some(target);
        } else {
            let (copy, instruction) = copy_of(program, buffer, at);
            program.instructions.push(instruction);
            program.outputs[output].0 = copy;
            places.push(Some(target));
        }
    }
}

/// The buffers that instruction `at` could turn into `new` element by element.
fn sources_in_step(program: &Program, at: usize, new: BufferId) -> Vec<BufferId> {
    let action = &program.instructions[at].action;
    let form = |id: BufferId| (program.buffers[id].dtype, program.buffers[id].len);
    let Action::Kernel(kernel) = action else { return Vec::new() };
    let reads = action.reads().into_iter().filter(|_| kernel.nests[0].vector().is_none());
    reads
        .filter(|&old| {
            form(old) == form(new) && program.buffers[old].base.is_none() && kernel.can_replace(old, new)
        })
        .collect()
}

/// An instruction that may go to a side stream keeps its buffers for as long as it may run.
fn lives_beside_other_streams(program: &Program) -> Vec<Lifetime> {
    let mut lives = lives(program, |buffer| origin(program, buffer));
    for (at, Instruction { action, .. }) in program.instructions.iter().enumerate() {
        let last = streams::last_beside(program, at);
        for buffer in if last > at { [action.reads(), action.writes()].concat() } else { Vec::new() } {
            let life = &mut lives[origin(program, buffer)];
            life.last_use = life.last_use.max(Some(last));
        }
    }
    lives
}

/// Puts each remaining buffer of an `arena`, in the order of their births, in the place of one that it is made from
/// and that dies then, or else in the tightest gap between the live ones. Then tries to [`repack`] them.
/// Gives the arena's size.
fn fill_arena(
    program: &Program,
    places: &mut [Option<Place>],
    lives: &[Lifetime],
    arena: fn(usize) -> Place,
) -> Result<usize> {
    let is_waiting = |id: usize| places[id].is_none() && program.buffers[id].place == arena(0);
    let waiting =
        (0..places.len()).filter_map(|id| Some((lives[id].first_write.filter(|_| is_waiting(id))?, id)));
    let mut waiting: Vec<_> = waiting.collect();
    waiting.sort();
    let mut all: Vec<LiveRange> = Vec::new();
    // Positions in `all`, in the order of their places.
    let mut live: Vec<usize> = Vec::new();
    for (at, id) in waiting {
        live.retain(|&other| all[other].last >= at);
        let (sources, last) = (sources_in_step(program, at, id), lives[id].last_use.unwrap_or(at));
        let is_spent =
            |old: &LiveRange| old.last == at && old.buffers.last().is_some_and(|old| sources.contains(old));
        if let Some(&spent) = live.iter().find(|&&old| is_spent(&all[old])) {
            all[spent].buffers.push(id);
            all[spent].last = last;
            continue;
        }
        let too_large = || {
            let line = program.instructions[at].source.line;
            Error::new(format!("the tensor made at {line} is too large for any device"))
        };
        let Buffer { dtype, len, .. } = program.buffers[id];
        let bytes =
            len.checked_mul(dtype.bytes()).and_then(|bytes| bytes.checked_next_multiple_of(ALIGNMENT));
        let bytes = bytes.ok_or_else(too_large)?;
        let start = |gap: usize| gap.checked_sub(1).map_or(0, |before| all[live[before]].bytes.end);
        let room = |gap: usize| live.get(gap).map_or(usize::MAX, |&next| all[next].bytes.start - start(gap));
        let gap = (0..=live.len()).filter(|&gap| room(gap) >= bytes).min_by_key(|&gap| room(gap));
        let gap = gap.unwrap_or(live.len());
        let range = start(gap)..start(gap).checked_add(bytes).ok_or_else(too_large)?;
        live.insert(gap, all.len());
        all.push(LiveRange { buffers: vec![id], bytes: range, first: at, last });
    }
    let end = repack(&mut all);
    for LiveRange { buffers, bytes, .. } in all {
        buffers.into_iter().for_each(|id| places[id] = Some(arena(bytes.start)));
    }
    Ok(end)
}
