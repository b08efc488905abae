//! Updates happen in place, and outputs are computed where the caller expects them. This adds a copy only where that
//! would destroy a value that is still needed.

use shardstep_sharding::Expr;

use super::lifetimes::{lives, origin};
use crate::ir::{
    kernel::{Access, Axis, BufferId, Def, Nest, Value},
    local::index_along,
    program::{Action, Buffer, Instruction, Place, Program},
};

/// Lets an update start from a copy of its base, where the base must survive it.
pub(super) fn copy_bases_still_needed(program: &mut Program) {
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
    let mut is_input = vec![false; program.buffers.len()];
    program.inputs.iter().for_each(|&input| is_input[input] = true);
    let mut next_update = vec![None; program.buffers.len()];
    for (at, id, base) in updates.into_iter().rev() {
        // An update may read the very elements that it replaces.
        let is_in_step = lives[id].last_write == Some(at)
            && matches!(&program.instructions[at].action, Action::Kernel(kernel) if kernel.can_replace(base, id));
        let needed_later = lives[base].last_use >= Some(at + usize::from(is_in_step))
            || next_update[base].replace(id).is_some();
        if needed_later || (is_input[base] && heirs[base] != Some(id)) {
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

/// Computes each output where the caller expects it, or else copies it there as soon as that place is free.
pub(super) fn place_outputs(program: &mut Program, places: &mut Vec<Option<Place>>) {
    let (lives, mut copies) = (lives(program, |buffer| origin(program, buffer)), Vec::new());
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
            let old =
                if let Place::Input(input) = target { lives[program.inputs[input]].last_use } else { None };
            copies.push((lives[chain].last_write.max(old).unwrap_or(at), instruction));
            program.outputs[output].0 = copy;
            places.push(Some(target));
        }
    }
    if !copies.is_empty() {
        let mut all: Vec<_> =
            std::mem::take(&mut program.instructions).into_iter().enumerate().chain(copies).collect();
        all.sort_by_key(|(after, _)| *after);
        program.instructions = all.into_iter().map(|(_, instruction)| instruction).collect();
    }
}
