//! Verifies a program by following which buffer each place holds. It shares no reasoning with the passes
//! that order instructions and place buffers.

use std::collections::HashMap;

use shardstep_sharding::{Role, Var};

use super::{
    ALIGNMENT, Action, Collective, Instruction, Place, Program, Stream,
    control::{Control, LoopTest},
};
use crate::{
    error::{Error, Result},
    ir::{
        kernel::BufferId,
        local::{Parcel, Pieces},
    },
};

type Checked = Result<(), String>;

/// Fails unless each read sees the intended write, on whichever streams they are, the outputs end where
/// the caller looks, and all members of a collective agree on it.
pub(crate) fn verify(program: &Program) -> Result {
    let mut state = State::new(program);
    for (at, instruction) in program.instructions.iter().enumerate() {
        let line = instruction.source.line;
        state.run(at).map_err(|why| Error::internal(format!("instruction {at}, from {line}, {why}")))?;
    }
    for &(buffer, place) in &program.outputs {
        if program.buffers[buffer].place != place || !state.is_whole(buffer) {
            return Err(Error::internal(format!("b{buffer} is not in {place:?} at the end")));
        }
    }
    Ok(())
}

struct State<'a> {
    program: &'a Program,
    /// The buffers whose bytes are intact, by their block or arena.
    present: HashMap<Place, Vec<BufferId>>,
    writes_left: Vec<usize>,
    writers: Vec<Vec<usize>>,
    readers: Vec<Vec<usize>>,
    /// For each instruction and stream, the last instruction of that stream known to have ended before it.
    clocks: Vec<HashMap<Stream, usize>>,
    last_on_stream: HashMap<Stream, usize>,
    last_collective: Option<usize>,
}

impl<'a> State<'a> {
    fn new(program: &'a Program) -> Self {
        let none = vec![Vec::new(); program.buffers.len()];
        let mut writes_left = vec![0; program.buffers.len()];
        program
            .instructions
            .iter()
            .flat_map(|i| i.action.writes())
            .for_each(|buffer| writes_left[buffer] += 1);
        let inputs = program.inputs.iter().enumerate();
        State {
            program,
            present: inputs.map(|(input, &buffer)| (Place::Input(input), vec![buffer])).collect(),
            writes_left,
            writers: none.clone(),
            readers: none,
            clocks: Vec::new(),
            last_on_stream: HashMap::new(),
            last_collective: None,
        }
    }

    fn is_present(&self, buffer: BufferId) -> bool {
        let held = self.present.get(&self.program.buffers[buffer].place.block().0);
        held.is_some_and(|held| held.contains(&buffer))
    }

    fn is_whole(&self, buffer: BufferId) -> bool {
        self.writes_left[buffer] == 0 && (self.is_present(buffer) || self.program.buffers[buffer].len == 0)
    }

    fn has_ended(&self, earlier: usize, at: usize) -> bool {
        self.clocks[at].get(&self.program.instructions[earlier].stream) >= Some(&earlier)
    }

    fn run(&mut self, at: usize) -> Checked {
        self.advance_clock(at)?;
        let action = &self.program.instructions[at].action;
        for buffer in action.reads() {
            if !self.is_whole(buffer) {
                return Err(format!("reads b{buffer}, which is unfinished or overwritten"));
            }
            if !self.writers[buffer].iter().all(|&writer| self.has_ended(writer, at)) {
                return Err(format!("reads b{buffer} without waiting for its writer"));
            }
            self.readers[buffer].push(at);
        }
        action.writes().into_iter().try_for_each(|buffer| self.write(at, buffer))?;
        match action {
            Action::Collective(collective) => self.collective(at, collective),
            Action::Control(Control::Test(test)) => self.loop_test(at, test),
            Action::Control(_) => Err("is not linked".into()),
            _ => Ok(()),
        }
    }

    /// One trip has been followed. Any number of them is right too, if each leaves all that the next one reads.
    fn loop_test(&self, at: usize, test: &LoopTest) -> Checked {
        let (buffers, instructions) = (&self.program.buffers, &self.program.instructions);
        if !self.last_on_stream.values().all(|&last| last == at || self.has_ended(last, at)) {
            return Err("may jump while another stream works".into());
        }
        if let Some(buffer) = test.carried.iter().find(|&&buffer| !self.is_whole(buffer)) {
            return Err(format!("carries b{buffer}, which is unfinished or overwritten"));
        }
        let other = instructions.get(test.partner).and_then(|other| other.action.loop_test());
        let other = other.filter(|other| other.partner == at && test.is_first == (at < test.partner));
        let other = other.ok_or("has no partner")?;
        let places =
            |test: &LoopTest| Vec::from_iter(test.carried.iter().map(|&buffer| buffers[buffer].place));
        if places(test) != places(other) {
            return Err("carries a value to another place".into());
        }
        for Instruction { action, .. } in instructions.get(test.partner + 1..at).unwrap_or_default() {
            let bases = action.writes().into_iter().filter_map(|buffer| buffers[buffer].base);
            for buffer in
                action.reads().into_iter().chain(bases).filter(|buffer| !other.carried.contains(buffer))
            {
                if self.writers[buffer].iter().all(|&writer| writer < test.partner) && !self.is_whole(buffer)
                {
                    return Err(format!(
                        "starts a trip without b{buffer}, which the last one has overwritten"
                    ));
                }
            }
        }
        Ok(())
    }

    fn advance_clock(&mut self, at: usize) -> Checked {
        let instruction = &self.program.instructions[at];
        let mut clock = HashMap::new();
        for &earlier in instruction.after.iter().chain(&self.last_on_stream.insert(instruction.stream, at)) {
            let seen = self.clocks.get(earlier).ok_or("waits for a later instruction")?;
            for (&stream, &ended) in
                seen.iter().chain([(&self.program.instructions[earlier].stream, &earlier)])
            {
                clock.entry(stream).and_modify(|last: &mut usize| *last = ended.max(*last)).or_insert(ended);
            }
        }
        self.clocks.push(clock);
        Ok(())
    }

    fn bytes(&self, id: BufferId) -> std::ops::Range<usize> {
        self.program.buffers[id].byte_range()
    }

    fn write(&mut self, at: usize, id: BufferId) -> Checked {
        let (program, bytes) = (self.program, self.bytes(id));
        let buffer = &program.buffers[id];
        let allowed = match buffer.place {
            Place::Scratch(start) => start % ALIGNMENT == 0 && bytes.end <= program.scratch_bytes,
            Place::Host(start) => start % ALIGNMENT == 0 && bytes.end <= program.host_bytes,
            place => program.outputs.iter().any(|&(_, target)| target == place),
        };
        if !allowed {
            return Err(format!("writes b{id} in {:?}, which is not the program's to write", buffer.place));
        }
        if self.writers[id].is_empty() {
            if buffer
                .base
                .is_some_and(|base| !self.is_whole(base) || program.buffers[base].place != buffer.place)
            {
                return Err(format!("updates b{id} where its base is not"));
            }
            let held = self.present.remove(&buffer.place.block().0).unwrap_or_default();
            let overlaps = |old: &BufferId| {
                self.bytes(*old).start.max(bytes.start) < self.bytes(*old).end.min(bytes.end)
            };
            let (lost, mut kept): (Vec<_>, Vec<_>) = held.into_iter().partition(overlaps);
            lost.into_iter().try_for_each(|old| self.overwrite(at, old, id))?;
            kept.push(id);
            self.present.insert(buffer.place.block().0, kept);
        } else if !self.is_present(id) {
            return Err(format!("continues b{id}, which was overwritten"));
        }
        self.writers[id].push(at);
        self.writes_left[id] -= 1;
        Ok(())
    }

    fn overwrite(&self, at: usize, old: BufferId, new: BufferId) -> Checked {
        let buffers = &self.program.buffers;
        let in_step = matches!(&self.program.instructions[at].action, Action::Kernel(k) if k.can_replace(old, new))
            && (buffers[old].place, buffers[old].dtype) == (buffers[new].place, buffers[new].dtype);
        let mut users = self.readers[old].iter().chain(&self.writers[old]);
        if users.all(|&user| self.has_ended(user, at) || (user == at && in_step)) {
            Ok(())
        } else {
            Err(format!("overwrites b{old} with b{new} while it is in use"))
        }
    }

    /// Ranks lower one plan, so they match if the order is total and a piece's size does not depend on which
    /// member works it out.
    fn collective(&mut self, at: usize, collective: &Collective) -> Checked {
        if self.last_collective.replace(at).is_some_and(|earlier| !self.has_ended(earlier, at)) {
            return Err("may overtake the collective before it".into());
        }
        let is_own = |var: &Var| var.role == Role::Coord && collective.axes.contains(&var.id);
        if collective.pieces.counts().iter().any(|(count, _)| count.uses(is_own)) {
            return Err("has a count on which its members disagree".into());
        }
        let [input, output] = [collective.input, collective.output].map(|id| &self.program.buffers[id]);
        let holds =
            |len: usize, parcels: &[Parcel]| parcels.iter().all(|parcel| parcel.offset + parcel.room <= len);
        let holds_pieces = match &collective.pieces {
            Pieces::Pitched { pitch, .. } | Pieces::Counted { pitch, .. } => {
                [input.len, output.len].iter().all(|len| len.is_multiple_of(*pitch))
            }
            Pieces::Listed { send, receive } => holds(input.len, send) && holds(output.len, receive),
        };
        if input.dtype != output.dtype || !holds_pieces {
            return Err("has buffers that do not hold whole pieces".into());
        }
        Ok(())
    }
}
