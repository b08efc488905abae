//! Gives each buffer a place.

use super::{
    copies::{copy_bases_still_needed, place_outputs},
    lifetimes::{Lifetime, lives, origin},
    packing::{LiveRange, pack},
    streams,
    timeline::Timeline,
};
use crate::{
    error::{Error, Result},
    ir::{
        kernel::BufferId,
        program::{ALIGNMENT, Action, Buffer, Instruction, Place, Program},
    },
};

/// A program whose buffers have their places, which are those of its first trip.
pub(crate) struct Placed {
    pub program: Program,
    pub timeline: Timeline,
    /// For each buffer in an arena, the position of its live range.
    ranges: Vec<Option<usize>>,
    /// For each trip, the place of each of those. Trips that take turns need room for each other's buffers.
    places: Vec<Vec<Place>>,
}

impl Placed {
    pub fn place(&self, trip: usize, buffer: BufferId) -> Place {
        self.ranges[buffer].map_or(self.program.buffers[buffer].place, |range| self.places[trip][range])
    }
}

/// If `program` is the body of a loop whose trips take `turns`, they share its arenas.
pub(crate) fn plan_memory(mut program: Program, turns: Option<&[[usize; 2]]>) -> Result<Placed> {
    copy_bases_still_needed(&mut program);
    let mut given = vec![None; program.buffers.len()];
    program.inputs.iter().enumerate().for_each(|(input, &buffer)| given[buffer] = Some(Place::Input(input)));
    place_outputs(&mut program, &mut given);
    let (timeline, lives) = (Timeline::new(&program, turns), lives_beside_other_streams(&program));
    check_turns(&program, &timeline)?;
    let (all, owners) = live_ranges(&program, &given, &lives)?;
    let mut places = vec![vec![Place::Scratch(0); all.len()]; timeline.trips()];
    program.host_bytes = fill_arena(&program, &timeline, &all, &mut places, Place::Host)?;
    program.scratch_bytes = fill_arena(&program, &timeline, &all, &mut places, Place::Scratch)?;
    let ranges: Vec<_> = (0..owners.len()).map(|id| owners[origin(&program, id)]).collect();
    for (id, range) in ranges.iter().enumerate() {
        let place = range.map(|range| places[0][range]).or(given[origin(&program, id)]);
        program.buffers[id].place = place.unwrap_or(Place::Scratch(0));
    }
    Ok(Placed { program, timeline, ranges, places })
}

/// Trips take turns only between segments. So a carried value must be read and updated within one of those.
fn check_turns(program: &Program, timeline: &Timeline) -> Result {
    if timeline.trips() == 1 {
        return Ok(());
    }
    let mut users = vec![Vec::new(); program.buffers.len()];
    for (at, Instruction { action, .. }) in program.instructions.iter().enumerate() {
        action
            .reads()
            .into_iter()
            .chain(action.writes())
            .for_each(|buffer| users[origin(program, buffer)].push(at));
    }
    for (&(new, _), &old) in program.outputs.iter().zip(&program.inputs).filter(|(new, old)| new.0 != **old) {
        let all = || users[old].iter().chain(&users[origin(program, new)]).copied();
        if let Some((first, last)) =
            all().min().zip(all().max()).filter(|ends| timeline.segment(ends.0) != timeline.segment(ends.1))
        {
            let [first, last] = [first, last].map(|at| &program.instructions[at].source);
            return Err(Error::new(format!(
                "the micro-batches of a pipeline overlap, so {first} and {last} cannot both use a value that is carried \
                 from one to the next"
            )));
        }
    }
    Ok(())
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

/// The live ranges of the buffers that are `given` no place, in the order of their births, each with the start of its
/// arena. Also gives the range of each such buffer. One that is made from another, as that dies, continues its range.
fn live_ranges(
    program: &Program,
    given: &[Option<Place>],
    lives: &[Lifetime],
) -> Result<(Vec<ArenaRange>, Vec<Option<usize>>)> {
    let waiting =
        (0..given.len()).filter_map(|id| Some((lives[id].first_write.filter(|_| given[id].is_none())?, id)));
    let mut waiting: Vec<_> = waiting.collect();
    waiting.sort_unstable();
    let (mut all, mut latest, mut owners) = (Vec::<ArenaRange>::new(), Vec::new(), vec![None; given.len()]);
    for (at, id) in waiting {
        let (Buffer { dtype, len, place, .. }, last) =
            (program.buffers[id].clone(), lives[id].last_use.unwrap_or(at));
        let spent = sources_in_step(program, at, id).into_iter().find_map(|old| {
            owners[old]
                .filter(|&range: &usize| (latest[range], all[range].0, all[range].1.last) == (old, place, at))
        });
        if let Some(range) = spent {
            (latest[range], all[range].1.last) = (id, last);
        } else {
            let bytes =
                len.checked_mul(dtype.bytes()).and_then(|bytes| bytes.checked_next_multiple_of(ALIGNMENT));
            all.push((
                place,
                LiveRange { bytes: bytes.ok_or_else(|| too_large(program, at))?, first: at, last },
            ));
            latest.push(id);
        }
        owners[id] = spent.or(Some(all.len() - 1));
    }
    Ok((all, owners))
}

type ArenaRange = (Place, LiveRange);

fn too_large(program: &Program, at: usize) -> Error {
    Error::new(format!(
        "the tensor made at {} is too large for any device",
        program.instructions[at].source.line
    ))
}

/// Gives the ranges of an `arena` their `places` in each trip, and gives its size.
fn fill_arena(
    program: &Program,
    timeline: &Timeline,
    all: &[ArenaRange],
    places: &mut [Vec<Place>],
    arena: fn(usize) -> Place,
) -> Result<usize> {
    let mut born = vec![Vec::new(); timeline.segments.len()];
    (0..all.len())
        .filter(|&id| all[id].0 == arena(0))
        .for_each(|id| born[timeline.segment(all[id].1.first)].push(id));
    let births =
        || timeline.turns.iter().flat_map(|&[trip, segment]| born[segment].iter().map(move |&id| (trip, id)));
    let in_time = |(trip, id): (usize, usize)| {
        let LiveRange { bytes, first, last } = all[id].1;
        LiveRange { bytes, first: timeline.time(trip, first), last: timeline.time(trip, last) }
    };
    let refusal = |at: usize| too_large(program, births().nth(at).map_or(0, |(_, id)| all[id].1.first));
    let (starts, end) = pack(&births().map(in_time).collect::<Vec<_>>()).map_err(refusal)?;
    births().zip(starts).for_each(|((trip, id), start)| places[trip][id] = arena(start));
    Ok(end)
}
