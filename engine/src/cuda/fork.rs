//! The second stream of a sequence, and the events that tie it to the first.

use std::collections::BTreeMap;

use shardstep_device::{Event, Gpu, Stream};

use crate::{
    Result,
    compile::{overlap::SECOND, program::Program},
};

pub(super) struct Fork {
    stream: Stream,
    start: Event,
    /// The end of each instruction on this stream.
    ends: BTreeMap<usize, Event>,
}

impl Fork {
    /// `None` if the program has only one stream.
    pub fn new(gpu: &Gpu, program: &Program) -> Result<Option<Self>> {
        let own =
            program.instructions.iter().enumerate().filter(|(_, instruction)| instruction.stream == SECOND);
        let ends = own.map(|(at, _)| Ok((at, Event::new(gpu)?))).collect::<Result<BTreeMap<_, _>>>()?;
        if ends.is_empty() {
            return Ok(None);
        }
        Ok(Some(Fork { stream: Stream::new(gpu)?, start: Event::new(gpu)?, ends }))
    }

    /// Has `enqueue` put instruction `at` on its own stream. On the second, it follows all that `first` has so far.
    pub fn enqueue(&self, first: &Stream, at: usize, enqueue: impl FnOnce(&Stream) -> Result) -> Result {
        let Some(end) = self.ends.get(&at) else { return enqueue(first) };
        first.record(&self.start)?;
        self.stream.follow(&self.start)?;
        enqueue(&self.stream)?;
        Ok(self.stream.record(end)?)
    }

    /// Makes `first` wait for the last of `instructions` that is on the second stream.
    pub fn join(&self, first: &Stream, instructions: impl Iterator<Item = usize>) -> Result {
        match instructions.filter(|at| self.ends.contains_key(at)).max() {
            Some(last) => Ok(first.follow(&self.ends[&last])?),
            None => Ok(()),
        }
    }
}
