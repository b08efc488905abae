//! Gathers nests into kernels, since a launch costs more than a small nest does.
//!
//! Matmuls that share a vector become one kernel, and so do neighbouring nests without matmuls. A small
//! nest that only makes such a vector becomes that kernel's prologue.

use crate::ir::{
    kernel::{Axis, BufferId, Def, Kernel, LONG_ROW, MOST_SHARED_BYTES, Nest, Value},
    program::{Action, Instruction, Place, Program},
};

/// How many launches a nest may move forward. Moving further would keep its result alive for too long.
const REACH: usize = 8;
const MOST_NESTS: usize = 6;
const MOST_MERGED_VALUES: usize = 72;
/// A nest of so many points takes several times as long as a launch.
const LONG_NEST: usize = 1 << 22;
/// For a vector of so many elements, even exponentials in every block take less time than a launch.
const SHORT_VECTOR: usize = 4096;
/// A kernel's parameters are limited to 4 KB, and it has an address for each buffer.
const MOST_ACCESSES: usize = 400;

pub(crate) fn schedule(mut program: Program) -> Program {
    let prologues = prologue_candidates(&program);
    let replaced = replaced_buffers(&program);
    let mut launches: Vec<Instruction> = Vec::new();
    // For each buffer, the number of launches up to its last writer, and up to its last reader.
    let mut written = vec![0; program.buffers.len()];
    let (mut read, mut is_received) = (written.clone(), vec![false; written.len()]);
    // The number of launches up to the last barrier.
    let mut sized = 0;
    for instruction in std::mem::take(&mut program.instructions) {
        let (reads, writes) = (instruction.action.reads(), instruction.action.writes());
        let old = writes.iter().filter_map(|&buffer| replaced[buffer]).map(|old| written[old].max(read[old]));
        let ready = reads.iter().map(|&buffer| written[buffer]).chain(old).fold(sized, usize::max);
        // Moving a reader of a collective forward would leave less to run beside that.
        let reach = if reads.iter().any(|&buffer| is_received[buffer]) { 1 } else { REACH };
        match &instruction.action {
            Action::Collective(collective) => is_received[collective.output] = true,
            action if action.is_barrier() => sized = launches.len() + 1,
            _ => {}
        }
        let reach = ready.max(launches.len().saturating_sub(reach))..launches.len();
        let host =
            reach.into_iter().find(|&at| can_join(&launches[at].action, &instruction.action, &prologues));
        let at = host.unwrap_or(launches.len());
        match launches.get_mut(at) {
            Some(launch) => {
                launch.absorb(&instruction);
                if let (Action::Kernel(host), Action::Kernel(guest)) =
                    (&mut launch.action, instruction.action)
                {
                    host.slots.extend(guest.slots);
                    guest.nests.into_iter().for_each(|nest| add_nest(host, nest));
                }
            }
            None => launches.push(instruction),
        }
        reads.iter().for_each(|&buffer| read[buffer] = read[buffer].max(at + 1));
        writes.iter().for_each(|&buffer| written[buffer] = written[buffer].max(at + 1));
    }
    program.instructions = attach_prologues(launches, &prologues);
    program
}

/// Nests that read one tensor in the same loops become one, which reads it once.
fn add_nest(kernel: &mut Kernel, guest: Nest) {
    match kernel.nests.iter_mut().find(|host| shares_loops(host, &guest)) {
        Some(host) => host.append(guest),
        None => kernel.nests.push(guest),
    }
}

fn shares_loops(host: &Nest, guest: &Nest) -> bool {
    let [own, other] = [host, guest].map(|nest| nest.reductions().next());
    let along = own.unwrap_or(&host.outer).last();
    let is_shared = |value: &&Value| {
        let is_stream =
            matches!(&value.def, Def::Load(load) if along.is_some_and(|axis| load.moves_along(axis)));
        is_stream && host.values.contains(value)
    };
    (&host.outer, &host.inner, own) == (&guest.outer, &guest.inner, other)
        && host.vector().is_none()
        && host.values.len() + guest.values.len() <= MOST_MERGED_VALUES
        && guest.values.iter().any(|value| is_shared(&value))
}

/// Whether a GPU gives both nests to the same threads.
fn share_rows(a: &Nest, b: &Nest) -> bool {
    a.reduces_columns_of(b) || b.reduces_columns_of(a)
}

/// The nests of a kernel all get the registers that one needs, which slows long ones of another form.
fn is_hindered(host: &Nest, guest: &Nest) -> bool {
    let form = |nest: &Nest| (nest.reductions().next().is_some(), nest.inner.is_empty());
    form(host) != form(guest) && host.visits().min(guest.visits()) >= LONG_NEST
}

/// For each buffer, the one whose place it should take. It must not move ahead of that one's readers.
pub(crate) fn replaced_buffers(program: &Program) -> Vec<Option<BufferId>> {
    let mut replaced: Vec<_> = program.buffers.iter().map(|buffer| buffer.base).collect();
    for &(buffer, place) in &program.outputs {
        if let Place::Input(input) = place {
            replaced[buffer].get_or_insert(program.inputs[input]);
        }
    }
    replaced
}

fn can_join(host: &Action, guest: &Action, prologues: &[bool]) -> bool {
    let (Action::Kernel(a), Action::Kernel(b)) = (host, guest) else { return false };
    let writes = [host.writes(), guest.writes()].concat();
    a.nests[0].vector() == b.nests[0].vector()
        && a.nests[0].has_gemm() == b.nests[0].has_gemm()
        && host.large_factor().or(guest.large_factor()).is_none()
        && (a.nests.iter().any(|nest| share_rows(nest, &b.nests[0]))
            || !a.nests.iter().any(|nest| is_hindered(nest, &b.nests[0])))
        && a.nests.len() < MOST_NESTS
        && !writes.iter().any(|&buffer| prologues[buffer])
        && writes.len() + host.reads().len() + guest.reads().len() <= MOST_ACCESSES
}

/// Marks the buffers that one light nest fills, and whose first reader takes them only as the vector of matmuls.
fn prologue_candidates(program: &Program) -> Vec<bool> {
    let (mut writers, mut is_read) = (vec![0; program.buffers.len()], vec![false; program.buffers.len()]);
    let mut fit: Vec<_> = (program.buffers.iter())
        .map(|b| b.base.is_none() && (1..=MOST_SHARED_BYTES).contains(&b.bytes()))
        .collect();
    let mut unfit: Vec<_> = program.outputs.iter().map(|(buffer, _)| *buffer).collect();
    unfit.extend(program.buffers.iter().filter_map(|buffer| buffer.base));
    for Instruction { action, .. } in &program.instructions {
        let vector = only_as_vector(action);
        for buffer in action.reads() {
            fit[buffer] &= std::mem::replace(&mut is_read[buffer], true) || Some(buffer) == vector;
        }
        let mut targets = action.writes();
        targets.dedup();
        for &target in &targets {
            writers[target] += 1;
            fit[target] &= targets.len() == 1 && action.only_nest().is_some_and(is_light);
        }
    }
    unfit.into_iter().for_each(|buffer| fit[buffer] = false);
    fit.into_iter().zip(writers).map(|(fit, writers)| fit && writers == 1).collect()
}

/// The vector of a GEMV that reads it in no other way.
fn only_as_vector(action: &Action) -> Option<BufferId> {
    let Action::Kernel(Kernel { nests, slots, .. }) = action else { return None };
    let vector = nests[0].vector().filter(|_| !nests[0].has_gemm())?;
    let is_loaded = |value: &Value| matches!(&value.def, Def::Load(a) | Def::Lookup { table: a, .. } | Def::Dot { matrix: a, .. } if a.buffer == vector);
    (!nests.iter().chain(slots).flat_map(|nest| &nest.values).any(is_loaded)).then_some(vector)
}

/// Whether a nest is cheap enough for every block of a matmul to repeat.
fn is_light(nest: &Nest) -> bool {
    let rows = Axis::points(&nest.outer);
    nest.values.iter().all(|value| match &value.def {
        Def::Dot { .. } => false,
        Def::Map(op, _) => {
            !op.is_transcendental() || rows.saturating_mul(Axis::points(&nest.inner)) <= SHORT_VECTOR
        }
        Def::Reduce { axes, .. } => rows.saturating_mul(Axis::points(axes)) <= LONG_ROW,
        _ => true,
    })
}

fn attach_prologues(mut launches: Vec<Instruction>, candidates: &[bool]) -> Vec<Instruction> {
    let mut readers = vec![Vec::new(); candidates.len()];
    for (at, launch) in launches.iter().enumerate() {
        launch.action.reads().into_iter().for_each(|buffer| readers[buffer].push(at));
    }
    let mut absorbed = vec![false; launches.len()];
    for at in 0..launches.len() {
        let Some(&vector) = launches[at].action.writes().first() else { continue };
        readers[vector].dedup();
        if let (true, &[reader, ref later @ ..]) = (candidates[vector], &readers[vector][..])
            && only_as_vector(&launches[reader].action) == Some(vector)
            && let Ok([maker, user]) = launches.get_disjoint_mut([at, reader])
            && let (Action::Kernel(made), Action::Kernel(kernel)) = (&mut maker.action, &mut user.action)
        {
            (kernel.prologue, kernel.stores_vector) = (made.nests.pop(), !later.is_empty());
            user.absorb(maker);
            absorbed[at] = true;
        }
    }
    launches.into_iter().zip(absorbed).filter(|(_, absorbed)| !absorbed).map(|(launch, _)| launch).collect()
}
