//! Moves a nest that only makes an operand of a matmul or of attention into that one's load slot, if the operand is read
//! about once. A cast of weights, the rows of an expert and the pages of a cache are then never stored, nor are the windows of a
//! convolution.

#[cfg(test)]
mod tests;

use shardstep_sharding::Expr;

use crate::{
    ir::{
        kernel::{Axis, BufferId, Def, Nest, VECTOR_LOAD_BYTES},
        local::volume,
        program::{
            Action, FlashPass, Groups, Instruction, Matmul, Program, Strided,
            slot::Slot,
            tiled::{MOST_SKINNY_ROWS, TiledMatmul},
        },
    },
    passes::{memory::schedule::replaced_buffers, target::Processor},
};

/// With more values, the threads that load would take longer than a pass over memory does.
const MOST_VALUES: usize = 16;
/// With more vectors, the quicker loads of the TMA make up for gathering the rows first.
const MOST_VECTORS_FOR_LOOKUP: usize = 2048;

/// The same for the queries that meet each key.
const MOST_QUERIES: usize = 512;

/// Each kernel must have one nest.
pub(crate) fn fill_slots(mut program: Program, processor: Processor) -> Program {
    let (readers, replaced) = (only_readers(&program), replaced_buffers(&program));
    let mut is_moved = vec![false; program.instructions.len()];
    for (at, is_moved) in is_moved.iter_mut().enumerate() {
        let maker = &program.instructions[at];
        let Some(nest) = maker.action.only_nest() else { continue };
        let Some((buffer, reader)) = nest.writes().find_map(|buffer| Some((buffer, readers[buffer]?))) else {
            continue;
        };
        let pack = VECTOR_LOAD_BYTES / program.buffers[buffer].dtype.bytes();
        // To read a buffer after an update of it would take a copy.
        let disturbs = |Instruction { action, .. }: &Instruction| {
            let mut old = action.writes().into_iter().filter_map(|new| replaced[new]);
            matches!(action, Action::Control(_)) || old.any(|old| nest.reads().any(|read| read == old))
        };
        let action = &program.instructions[reader].action;
        let is_known = |slot: &Slot| {
            processor.fuses_gemms() || (matches!(action, Action::Attend(_)) && slot.plain_lookup().is_some())
        };
        if Slot::of(nest, pack).is_some_and(|slot| is_known(&slot) && takes(&program, action, &slot, pack))
            && !program.instructions[at + 1..=reader].iter().any(disturbs)
        {
            let (nest, maker) = (nest.clone(), maker.clone());
            let reader = &mut program.instructions[reader];
            reader.absorb(&maker);
            *is_moved = reader.action.slots_mut().map(|slots| slots.push(nest)).is_some();
        }
    }
    let mut is_moved = is_moved.into_iter();
    program.instructions.retain(|_| is_moved.next() == Some(false));
    program
}

/// For each buffer that one instruction makes from nothing and one other reads, the position of that one.
fn only_readers(program: &Program) -> Vec<Option<usize>> {
    let mut users = vec![Vec::new(); program.buffers.len()];
    for (at, Instruction { action, .. }) in program.instructions.iter().enumerate() {
        action.writes().into_iter().chain(action.reads()).for_each(|buffer| users[buffer].push(at));
    }
    let updates = program.buffers.iter().enumerate().filter_map(|(id, buffer)| Some([id, buffer.base?]));
    updates
        .flatten()
        .chain(program.outputs.iter().map(|output| output.0))
        .for_each(|buffer| users[buffer].clear());
    let reader = |(buffer, mut users): (BufferId, Vec<usize>)| {
        users.dedup();
        let [_, reader] = users[..] else { return None };
        (!program.instructions[reader].action.writes().contains(&buffer)).then_some(reader)
    };
    users.into_iter().enumerate().map(reader).collect()
}

/// Whether `reader` can take `slot`, and that pays.
fn takes(program: &Program, reader: &Action, slot: &Slot, pack: usize) -> bool {
    let mentions = reader.reads().into_iter().filter(|&buffer| buffer == slot.buffer).count();
    // Its lines lie along the last of its dimensions, which are those of `shape` and one more.
    let finds_rows = |tensor: &Strided, shape: &[Expr], width: usize| {
        tensor.buffer == slot.buffer
            && tensor.strides.last() == Some(&1)
            && slot.finds_lines(&tensor.at(&Axis::over(shape)).at, 0, width, pack)
    };
    match reader {
        Action::Kernel(kernel) => {
            let nest = &kernel.nests[0];
            let is_tiled =
                || nest.has_gemm() && TiledMatmul::of(nest, program.buffers[slot.buffer].dtype).is_ok();
            let is_factor = |def: &Def| matches!(def, Def::Dot { matrix, vector, .. } if [matrix.buffer, vector.buffer].contains(&slot.buffer));
            let is_one_factor = mentions == 1 && nest.values.iter().any(|value| is_factor(&value.def));
            (slot.has_windows() && is_one_factor && is_tiled()) || gains(program, nest, slot, pack)
        }
        Action::Matmul(Matmul { shape, lhs, rhs, groups: Some(groups), .. }) => {
            let axes = Axis::over(shape);
            let is_widened = rhs.buffer == slot.buffer
                && slot.has_loads_along(&rhs.at(&axes).at, &axes[Groups::DEPTH])
                && slot.packed().is_some_and(|packed| groups.steps[1].is_multiple_of(packed.alignment()))
                && shape[Groups::ROWS].bound() <= groups.count.bound().saturating_mul(MOST_SKINNY_ROWS);
            groups.dim == Groups::ROWS
                && mentions == 1
                && (is_widened || finds_rows(lhs, &shape[..1], shape[Groups::DEPTH].bound()))
        }
        Action::Attend(attend) => {
            let shape = [&attend.batch[..], std::slice::from_ref(&attend.keys)].concat();
            let matrices = [(&attend.k, attend.key_width), (&attend.v, attend.value_width)];
            attend.pass == FlashPass::Forward
                && attend.queries.bound().saturating_mul(attend.sharers()) <= MOST_QUERIES
                && mentions
                    == matrices.iter().filter(|(tensor, width)| finds_rows(tensor, &shape, *width)).count()
        }
        _ => false,
    }
}

/// Whether `nest` reads the slot's buffer only as the matrix of matmuls, which are then quicker.
fn gains(program: &Program, nest: &Nest, slot: &Slot, pack: usize) -> bool {
    let matrices = nest.values.iter().filter_map(|value| match &value.def {
        Def::Dot { matrix, .. } if matrix.buffer == slot.buffer => Some(matrix),
        _ => None,
    });
    let (matrices, dtype) = (Vec::from_iter(matrices), program.buffers[slot.buffer].dtype);
    if !dtype.is_float() || matrices.len() != nest.reads().filter(|&buffer| buffer == slot.buffer).count() {
        return false;
    }
    let vectors =
        volume(nest.outer.iter().filter(|axis| !matrices[0].moves_along(axis)).map(|axis| &axis.extent));
    let is_along_depth = |def: &Def| match def {
        Def::Dot { matrix, axes, .. } if matrix.buffer == slot.buffer => {
            axes.len() == 1 && slot.has_loads_along(&matrix.at, &axes[0])
        }
        _ => true,
    };
    let is_read_once = vectors <= MOST_SKINNY_ROWS
        && is_light(slot)
        && (slot.packed().is_none() || nest.values.iter().all(|value| is_along_depth(&value.def)));
    if !nest.has_gemm() {
        return is_read_once;
    }
    let Ok(shape) = TiledMatmul::of(nest, dtype) else { return false };
    let is_gathered = vectors <= MOST_VECTORS_FOR_LOOKUP
        && (0..=shape.rights.len()).any(|operand| shape.is_looked_up(operand, slot, pack));
    dtype.is_half() && (is_read_once || is_gathered)
}

/// Whether it does little, and on elements that lie together as its own do.
fn is_light(slot: &Slot) -> bool {
    let is_cheap = |def: &Def| match def {
        Def::Map(op, _) => !op.is_transcendental(),
        Def::Load(access) | Def::Lookup { table: access, .. } => access.at.stride(&slot.row().var) <= Some(1),
        _ => true,
    };
    slot.nest.values.len() <= MOST_VALUES && slot.nest.values.iter().all(|value| is_cheap(&value.def))
}
