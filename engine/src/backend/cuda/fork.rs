//! The side streams of a sequence, and the events that tie them to the main one.

use std::{collections::BTreeMap, ops::Range};

use shardstep_device::{Event, Gpu, Stream};

use crate::{
    error::Result,
    ir::program::{self, Program},
};

pub(super) struct Fork {
    streams: BTreeMap<program::Stream, Stream>,
    start: Event,
    /// The end of each instruction on those.
    ends: BTreeMap<usize, Event>,
}

impl Fork {
    /// `None` if the program has only one stream.
    pub fn new(gpu: &Gpu, program: &Program) -> Result<Option<Self>> {
        let (mut streams, mut ends) = (BTreeMap::new(), BTreeMap::new());
        for (at, instruction) in program.instructions.iter().enumerate() {
            if instruction.stream != program::Stream::Main {
                ends.insert(at, Event::new(gpu)?);
                if let std::collections::btree_map::Entry::Vacant(entry) = streams.entry(instruction.stream) {
                    entry.insert(Stream::new(gpu)?);
                }
            }
        }
        if ends.is_empty() { Ok(None) } else { Ok(Some(Fork { streams, start: Event::new(gpu)?, ends })) }
    }

    /// Has `enqueue` put each of `instructions` on its own stream. All work starts and ends in the order of `main`.
    pub fn enqueue(
        &self,
        main: &Stream,
        program: &Program,
        instructions: Range<usize>,
        enqueue: impl Fn(&Stream, usize) -> Result,
    ) -> Result {
        let mut latest = BTreeMap::new();
        for at in instructions.clone() {
            let instruction = &program.instructions[at];
            let side = self.streams.get(&instruction.stream);
            if let Some(side) = side {
                main.record(&self.start)?;
                side.follow(&self.start)?;
            }
            let stream = side.unwrap_or(main);
            let awaited = instruction.after.iter().filter(|earlier| instructions.contains(earlier));
            awaited.filter_map(|earlier| self.ends.get(earlier)).try_for_each(|end| stream.follow(end))?;
            enqueue(stream, at)?;
            if let Some(end) = self.ends.get(&at) {
                stream.record(end)?;
                latest.insert(instruction.stream, end);
            }
        }
        Ok(latest.into_values().try_for_each(|end| main.follow(end))?)
    }
}
