//! The 1F1B schedules: in which order each stage runs its chunks, forward and backward, on the micro-batches.

use rustc_hash::FxHashMap;
use shardstep_sharding::Cost;

use crate::error::{Error, Result};

/// A backward pass takes this many times as long as its forward pass.
const BACKWARD: Cost = 2;

/// A stage's work on one chunk and one micro-batch, in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slot {
    pub is_backward: bool,
    pub micro_batch: usize,
    pub chunk: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Event {
    /// The slot's results go to the next chunk.
    Send(Slot),
    Work(Slot),
}

/// All stages' work and sends, in one order. A position in that is a *moment*, counted from 1.
pub(crate) struct Schedule {
    pub stages: usize,
    /// The chunks of a stage.
    pub interleave: usize,
    pub micro_batches: usize,
    events: Vec<Event>,
    moments: FxHashMap<Event, usize>,
}

/// When a slot runs.
pub(crate) struct Timing {
    pub slot: Slot,
    pub start: Cost,
    pub end: Cost,
}

impl Schedule {
    /// Fails if the stages would wait for each other for ever.
    pub fn new(stages: usize, interleave: usize, micro_batches: usize) -> Result<Self> {
        let mut schedule =
            Schedule { stages, interleave, micro_batches, events: Vec::new(), moments: FxHashMap::default() };
        let orders: Vec<_> = (0..stages).map(|stage| schedule.order(stage)).collect();
        let timings = schedule.rehearse(&orders)?;
        let events =
            timings.iter().flat_map(|t| [(t.start, 1, Event::Work(t.slot)), (t.end, 0, Event::Send(t.slot))]);
        let mut events: Vec<_> = events.collect();
        events.sort_by_key(|&(time, order, _)| (time, order));
        schedule.events = events.into_iter().map(|(.., event)| event).collect();
        schedule.moments = schedule.events.iter().copied().zip(1..).collect();
        Ok(schedule)
    }

    /// The moments at which the slot runs and at which it sends, if the schedule has it.
    pub fn moments(&self, slot: Slot) -> Option<[usize; 2]> {
        Some([*self.moments.get(&Event::Work(slot))?, *self.moments.get(&Event::Send(slot))?])
    }

    /// The moment of the event at `moment`, if there is one, for another micro-batch.
    pub fn counterpart(&self, moment: usize, micro_batch: usize) -> Option<usize> {
        let event = match *self.events.get(moment.checked_sub(1)?)? {
            Event::Work(slot) => Event::Work(Slot { micro_batch, ..slot }),
            Event::Send(slot) => Event::Send(Slot { micro_batch, ..slot }),
        };
        self.moments.get(&event).copied()
    }

    /// When each slot runs, given each chunk's `cost` forward. A send takes no time, but waits for both its ends.
    pub fn timings(&self, cost: impl Fn(usize) -> Cost) -> Vec<Timing> {
        let (mut clocks, mut timings) = (vec![0; self.stages], Vec::new());
        for &event in &self.events {
            match event {
                Event::Work(slot) => {
                    let start = clocks[slot.chunk % self.stages];
                    let end = start + cost(slot.chunk) * if slot.is_backward { BACKWARD } else { 1 };
                    clocks[slot.chunk % self.stages] = end;
                    timings.push(Timing { slot, start, end });
                }
                Event::Send(slot) => {
                    let Some(next) = self.next(slot) else { continue };
                    let [from, to] = [slot, next].map(|slot| slot.chunk % self.stages);
                    let both = clocks[from].max(clocks[to]);
                    (clocks[from], clocks[to]) = (both, both);
                }
            }
        }
        timings
    }

    /// The slot that continues the work on a micro-batch.
    fn next(&self, slot: Slot) -> Option<Slot> {
        match slot.is_backward {
            true => Some(Slot { chunk: slot.chunk.checked_sub(1)?, ..slot }),
            false if slot.chunk + 1 == self.stages * self.interleave => {
                Some(Slot { is_backward: true, ..slot })
            }
            false => Some(Slot { chunk: slot.chunk + 1, ..slot }),
        }
    }

    /// A stage runs ahead until the first gradient can be back, and then takes turns. Micro-batches pass through its
    /// chunks in groups of at least one for each stage.
    fn order(&self, stage: usize) -> Vec<Slot> {
        let &Schedule { stages, interleave, micro_batches, .. } = self;
        let groups = (micro_batches / stages).max(1);
        let edge = |group: usize| group * micro_batches / groups;
        let pass = |is_backward: bool| {
            let rounds = (0..groups).flat_map(|group| (0..interleave).map(move |round| (group, round)));
            rounds.flat_map(move |(group, round)| {
                let chunk = if is_backward { interleave - 1 - round } else { round } * stages + stage;
                (edge(group)..edge(group + 1)).map(move |micro_batch| Slot {
                    is_backward,
                    micro_batch,
                    chunk,
                })
            })
        };
        let later = stages - 1 - stage;
        let ahead = if interleave == 1 {
            later
        } else {
            2 * later + (interleave - 1) * micro_batches.div_ceil(groups)
        };
        let mut forward = pass(false);
        let mut order: Vec<_> = forward.by_ref().take(ahead).collect();
        pass(true).for_each(|backward| order.extend(forward.next().into_iter().chain([backward])));
        order
    }

    /// When a slot that is `ready` starts, ends and sends, such that its receiver is then between two slots as well.
    ///
    /// Interleaved stages form a ring, and so keep to rounds: a forward slot, a backward slot, and then all sends.
    fn beat(&self, slot: Slot, ready: Cost) -> [Cost; 3] {
        if self.interleave == 1 {
            let end = ready + if slot.is_backward { BACKWARD } else { 1 };
            return [ready, end, end];
        }
        let start = ready + (ready + Cost::from(slot.is_backward)) % 2;
        [start, start + 1, (start + 1).next_multiple_of(2)]
    }

    /// When each slot of the stages' `orders` would start and send, if all chunks cost the same.
    fn rehearse(&self, orders: &[Vec<Slot>]) -> Result<Vec<Timing>> {
        let first = |micro_batch| (Slot { is_backward: false, micro_batch, chunk: 0 }, 0);
        let mut arrivals: FxHashMap<Slot, Cost> = (0..self.micro_batches).map(first).collect();
        let (mut done, mut clocks) = (vec![0; self.stages], vec![0; self.stages]);
        let (mut awake, mut timings) = (vec![0], Vec::new());
        while let Some(stage) = awake.pop() {
            while let Some(&slot) = orders[stage].get(done[stage])
                && let Some(&arrival) = arrivals.get(&slot)
            {
                let [start, end, sent] = self.beat(slot, arrival.max(clocks[stage]));
                (done[stage], clocks[stage]) = (done[stage] + 1, end);
                timings.push(Timing { slot, start, end: sent });
                if let Some(next) = self.next(slot) {
                    arrivals.insert(next, if next.chunk == slot.chunk { end } else { sent });
                    awake.push(next.chunk % self.stages);
                }
            }
        }
        match (0..self.stages).find_map(|stage| Some((stage, orders[stage].get(done[stage])?))) {
            Some((stage, slot)) => {
                Err(Error::internal(format!("stage {stage} would wait for ever for {slot:?}")))
            }
            None => Ok(timings),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_schedule_ends_and_has_the_least_bubble_if_its_groups_are_whole() {
        for (stages, interleave) in
            (2..=8).flat_map(|stages| (1..=4).map(move |interleave| (stages, interleave)))
        {
            for micro_batches in 0..=26 {
                let timings = Schedule::new(stages, interleave, micro_batches).unwrap().timings(|_| 1);
                assert_eq!(timings.len(), 2 * stages * interleave * micro_batches);
                if micro_batches > 0 && (interleave == 1 || micro_batches % stages == 0) {
                    let least = 3 * (interleave * micro_batches + stages - 1) as Cost;
                    let end = timings.iter().map(|timing| timing.end).max();
                    assert_eq!(
                        end,
                        Some(least),
                        "{stages} stages of {interleave}, {micro_batches} micro-batches"
                    );
                }
            }
        }
    }

    #[test]
    fn orders_that_wait_for_each_other_are_refused() {
        let schedule = Schedule::new(2, 1, 2).unwrap();
        let mut orders = [0, 1].map(|stage| schedule.order(stage));
        assert!(schedule.rehearse(&orders).is_ok());
        // The first stage now wants a gradient before it sends the second micro-batch, which the other wants first.
        orders.iter_mut().for_each(|order| order.swap(1, 2));
        assert!(schedule.rehearse(&orders).is_err_and(|error| error.to_string().contains("for ever")));
    }
}
