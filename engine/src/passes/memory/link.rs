//! Puts the bodies of loops into the program that has them, so that the executors and the checker take one flat list.
//!
//! A body stands once, between two tests. Only one whose trips take turns is written out for each trip.

use shardstep_sharding::Var;

use super::buffers::Placed;
use crate::{
    error::{Error, Result},
    ir::{
        kernel::BufferId,
        program::{
            Action, Buffer, Instruction, Place, Program,
            control::{Control, LoopCall, LoopTest},
        },
        provenance::Loop,
    },
};

/// A program whose loops are still calls.
pub(crate) struct Unlinked {
    pub main: Placed,
    /// For each loop, its body if this rank runs that.
    pub bodies: Vec<Option<Placed>>,
    pub loops: Vec<Loop>,
}

impl Unlinked {
    fn body(&self, call: &LoopCall) -> Result<&Placed> {
        self.bodies[call.of].as_ref().ok_or_else(|| Error::internal("a loop has no body"))
    }

    /// Shows `visit` the instructions that are no calls, in runs, as they will stand in the linked program.
    pub fn walk(&self, placed: &Placed, visit: &mut impl FnMut(&Program, &[Instruction])) -> Result {
        for &[_, segment] in &placed.timeline.turns {
            let all = &placed.program.instructions[placed.timeline.segments[segment].clone()];
            for run in all.split_inclusive(|instruction| call_of(instruction).is_some()) {
                let call = run.last().and_then(call_of);
                visit(&placed.program, &run[..run.len() - usize::from(call.is_some())]);
                call.into_iter().try_for_each(|call| self.walk(self.body(call)?, visit))?;
            }
        }
        Ok(())
    }

    pub fn link(mut self) -> Result<Program> {
        if self.bodies.iter().all(Option::is_none) {
            return Ok(self.main.program);
        }
        let instructions = std::mem::take(&mut self.main.program.instructions);
        let mut linker = Linker { from: &self, linked: self.main.program.clone(), results: Vec::new() };
        linker.append(&instructions, &Vec::from_iter(0..self.main.program.buffers.len()), &[])?;
        let Linker { mut linked, results, .. } = linker;
        // A loop's result is the buffer that its body wrote last.
        let mut names = Vec::from_iter(0..linked.buffers.len());
        for (result, last) in results {
            (names[result], linked.buffers[result].len) = (last, 0);
        }
        let meant =
            |id| std::iter::successors(Some(id), |&id| Some(names[id]).filter(|&next| next != id)).last();
        let names: Vec<_> = (0..names.len()).filter_map(meant).collect();
        linked.instructions.iter_mut().for_each(|instruction| instruction.action.rename(&names));
        let bases = linked.buffers.iter_mut().filter_map(|buffer| buffer.base.as_mut());
        bases.chain(linked.outputs.iter_mut().map(|output| &mut output.0)).for_each(|id| *id = names[*id]);
        Ok(linked)
    }
}

fn call_of(instruction: &Instruction) -> Option<&LoopCall> {
    if let Action::Control(Control::Call(call)) = &instruction.action { Some(call) } else { None }
}

struct Linker<'a> {
    from: &'a Unlinked,
    linked: Program,
    /// The result of a call, and the buffer of its body that it is.
    results: Vec<(BufferId, BufferId)>,
}

impl Linker<'_> {
    /// Adds `instructions`, whose buffers have these `names` in the linked program. Each of `trips` is a counter and
    /// its value.
    fn append(&mut self, instructions: &[Instruction], names: &[BufferId], trips: &[[usize; 2]]) -> Result {
        for instruction in instructions {
            if let Some(call) = call_of(instruction) {
                self.call(instruction, call, names, trips)?;
            } else if instruction.action != Action::Control(Control::Pause) {
                let mut copy = instruction.clone();
                copy.action.rename(names);
                for &[counter, trip] in trips {
                    let is_counter = |var: &Var| var.is_size(counter);
                    for expr in copy.action.exprs_mut().into_iter().filter(|expr| expr.uses(is_counter)) {
                        *expr = expr.substitute(&|var| is_counter(var).then(|| trip.into()));
                    }
                }
                self.linked.instructions.push(copy);
            }
        }
        Ok(())
    }

    fn call(
        &mut self,
        own: &Instruction,
        call: &LoopCall,
        names: &[BufferId],
        trips: &[[usize; 2]],
    ) -> Result {
        let (body, of) = (self.from.body(call)?, &self.from.loops[call.of]);
        let firsts: Vec<_> =
            call.carried.iter().filter_map(|&last| self.linked.buffers[names[last]].base).collect();
        let captured: Vec<_> = call.captured.iter().map(|&buffer| names[buffer]).collect();
        let arenas = call.arenas.map(|arena| self.linked.buffers[names[arena]].place.block().1);
        call.arenas.iter().for_each(|&arena| self.linked.buffers[names[arena]].len = 0);

        let (mut all_names, mut carried) = (Vec::new(), firsts.clone());
        for trip in 0..body.timeline.trips() {
            let names = self.add_buffers(body, trip, &[&carried[..], &captured].concat(), arenas);
            carried = body.program.outputs.iter().map(|&(buffer, _)| names[buffer]).collect();
            all_names.push(names);
        }
        self.results.extend(call.carried.iter().map(|&result| names[result]).zip(carried.iter().copied()));

        let segment = |segment: usize| &body.program.instructions[body.timeline.segments[segment].clone()];
        if body.timeline.takes_turns {
            return body.timeline.turns.iter().try_for_each(|&[trip, at]| {
                self.append(segment(at), &all_names[trip], &[trips, &[[of.counter, trip]]].concat())
            });
        }
        let test = |is_first, partner, carried: Vec<BufferId>| {
            let Loop { counter, length, is_reversed, has_condition, .. } = of.clone();
            let condition = carried.first().copied().filter(|_| has_condition);
            let test = LoopTest { counter, length, is_reversed, condition, is_first, partner, carried };
            Instruction::new(Action::Control(Control::Test(test)), own.source.clone())
        };
        let start = self.linked.instructions.len();
        self.linked.instructions.push(test(false, start, Vec::new()));
        self.append(segment(0), &all_names[0], trips)?;
        self.linked.instructions[start] = test(true, self.linked.instructions.len(), firsts);
        self.linked.instructions.push(test(false, start, carried));
        Ok(())
    }

    /// Adds the buffers of one trip through `body`, whose arenas start at these offsets, and gives their names.
    fn add_buffers(
        &mut self,
        body: &Placed,
        trip: usize,
        inputs: &[BufferId],
        arenas: [usize; 2],
    ) -> Vec<BufferId> {
        let buffers = &mut self.linked.buffers;
        let mut names = Vec::from_iter(buffers.len()..buffers.len() + body.program.buffers.len());
        body.program.inputs.iter().zip(inputs).for_each(|(&own, &given)| names[own] = given);
        for (id, buffer) in body.program.buffers.iter().enumerate() {
            let place = match body.place(trip, id) {
                Place::Input(input) | Place::Result(input) => buffers[inputs[input]].place,
                Place::Scratch(offset) => Place::Scratch(arenas[0] + offset),
                Place::Host(offset) => Place::Host(arenas[1] + offset),
            };
            buffers.push(Buffer { place, base: buffer.base.map(|base| names[base]), ..buffer.clone() });
        }
        names
    }
}
