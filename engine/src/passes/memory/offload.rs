//! Parks saved activations in pinned host memory, between their forward pass and their backward pass.
//!
//! A rough clock says how long each instruction takes. The earliest activations leave, as many as the link can carry
//! before the forward pass ends, and each sets out on its way back just in time. If the clock is wrong, work waits.

use std::{cmp::Reverse, collections::HashMap};

use super::copies::copy_of;
use crate::{
    cost::machine::Machine,
    ir::{
        kernel::BufferId,
        program::{Instruction, Place, Program, Stream},
    },
};

/// Each copy interrupts the main stream. So a buffer stays unless it is large, or at least this part of what a pass saves.
const MOST_PARTS: usize = 256;
const LARGE_BYTES: usize = 16 << 20;

/// A buffer's trip to the host. The positions are those of instructions.
struct Trip {
    buffer: BufferId,
    seconds: f64,
    /// It leaves after this one, which is its last writer.
    written: usize,
    /// Its place is free after this one.
    released: usize,
    /// The start of its backward pass, when memory is scarcest.
    turn: usize,
    /// It sets out on its way back before this one.
    fetched: usize,
    needed: usize,
}

pub(crate) fn offload(mut program: Program, machine: &Machine) -> Program {
    let mut starts = vec![0.0];
    for instruction in &program.instructions {
        starts.push(starts[starts.len() - 1] + machine.most_seconds(&program, instruction));
    }
    let mut trips = idle_buffers(&program, machine);
    let bytes = |trip: &Trip| program.buffers[trip.buffer].bytes();
    let mut by_turn = HashMap::<usize, usize>::new();
    trips.iter().for_each(|trip| *by_turn.entry(trip.turn).or_default() += bytes(trip));
    trips.retain(|trip| bytes(trip) >= (by_turn[&trip.turn] / MOST_PARTS).min(LARGE_BYTES));
    let mut link_is_free = 0f64;
    trips.sort_by_key(|trip| trip.written);
    trips.retain_mut(|trip| {
        let arrival = link_is_free.max(starts[trip.written + 1]) + trip.seconds;
        trip.released = trip.released.max(starts.partition_point(|&start| start < arrival) - 1);
        (trip.released < trip.turn).then(|| link_is_free = arrival).is_some()
    });
    let mut link_is_busy = f64::INFINITY;
    trips.sort_by_key(|trip| Reverse(trip.needed));
    trips.retain_mut(|trip| {
        let departure = link_is_busy.min(starts[trip.needed]) - trip.seconds;
        trip.fetched = starts.partition_point(|&start| start <= departure).saturating_sub(1);
        (trip.fetched > trip.turn).then(|| link_is_busy = departure).is_some()
    });
    trips.reverse();
    add_copies(&mut program, &trips);
    program
}

/// The scratch buffers that a forward pass writes and a backward pass reads, each with its last use before that.
fn idle_buffers(program: &Program, machine: &Machine) -> Vec<Trip> {
    let mut may_move: Vec<_> =
        program.buffers.iter().map(|buffer| buffer.len > 0 && buffer.base.is_none()).collect();
    let bases = program.buffers.iter().filter_map(|buffer| buffer.base);
    bases.chain(program.outputs.iter().map(|output| output.0)).for_each(|buffer| may_move[buffer] = false);
    // For each buffer that a forward pass has written, its last writer and its last user.
    let mut pending = vec![None; program.buffers.len()];
    let (mut trips, mut turn) = (Vec::new(), 0);
    for (at, Instruction { action, source, .. }) in program.instructions.iter().enumerate() {
        if !source.is_backward() {
            turn = at + 1;
            action
                .reads()
                .into_iter()
                .for_each(|buffer| pending[buffer].iter_mut().for_each(|(_, used)| *used = at));
            action
                .writes()
                .into_iter()
                .filter(|&buffer| may_move[buffer])
                .for_each(|buffer| pending[buffer] = Some((at, at)));
            continue;
        }
        action.writes().into_iter().for_each(|buffer| pending[buffer] = None);
        for buffer in action.reads() {
            let Some((written, released)) = pending[buffer].take() else { continue };
            let seconds = machine.copy_seconds(program.buffers[buffer].bytes() as f64);
            trips.push(Trip { buffer, seconds, written, released, turn, fetched: at, needed: at });
        }
    }
    trips
}

/// `trips` are in the order in which they are needed.
fn add_copies(program: &mut Program, trips: &[Trip]) {
    let mut before = vec![Vec::new(); program.instructions.len()];
    let mut returns = vec![Vec::new(); program.instructions.len()];
    for trip in trips {
        let (parked, out) = copy_of(program, trip.buffer, trip.written);
        let (returned, back) = copy_of(program, parked, trip.needed);
        program.buffers[parked].place = Place::Host(0);
        before[trip.written + 1].push(Instruction {
            stream: Stream::Offload,
            beside: trip.released - trip.written,
            ..out
        });
        before[trip.fetched].push(Instruction {
            stream: Stream::Prefetch,
            beside: trip.needed - trip.fetched,
            ..back
        });
        returns[trip.needed].push((trip.buffer, returned));
    }
    let mut current = Vec::from_iter(0..program.buffers.len());
    for ((mut instruction, copies), returns) in
        std::mem::take(&mut program.instructions).into_iter().zip(before).zip(returns)
    {
        returns.into_iter().for_each(|(old, new)| current[old] = new);
        instruction.action.reads_mut().into_iter().for_each(|buffer| *buffer = current[*buffer]);
        program.instructions.extend(copies.into_iter().chain([instruction]));
    }
}
