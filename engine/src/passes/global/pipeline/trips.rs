//! A loop whose trips are the micro-batches of a pipeline.
//!
//! Its body is given stages and moments as if it were the first micro-batch, and pauses between two moments. That cuts
//! it into *segments*. Each segment of each trip then runs at the moment that the schedule has for it.

use super::schedule::Schedule;
use crate::ir::{
    graph::{Graph, op::Op},
    loops::LoopEdge,
    provenance::LoopId,
};

/// The order in which the trips of a loop take turns.
pub(crate) struct Turns {
    pub of: LoopId,
    /// A trip, and the segment of the body that it runs.
    pub order: Vec<[usize; 2]>,
}

/// The loop over the micro-batches, if there is one, and their number.
pub(super) fn micro_batches(graph: &Graph) -> Result<(Option<LoopId>, usize), String> {
    let in_loop =
        graph.nodes.iter().find_map(|node| Some((node, graph.micro_batch_loop(node.source.within)?)));
    let Some((node, id)) = in_loop else { return Ok((None, graph.backward_passes())) };
    let (of, source) = (&graph.loops[id], &node.source);
    match of.length.known() {
        _ if of.within.is_some() || of.has_condition || graph.backward_passes() > 1 => Err(format!(
            "a loop takes a gradient, so it must be a `scan` that lies in no other loop and has the step's only `grad`; \
             see {source}"
        )),
        Some(length @ 1..=MOST_TRIPS) => Ok((Some(id), length as usize)),
        _ => Err(format!("the number of micro-batches must be fixed, from 1 to {MOST_TRIPS}; see {source}")),
    }
}

/// The program has a copy of the body for each trip.
const MOST_TRIPS: i64 = 4096;

impl Turns {
    /// `segments` has the moment of each segment in the first trip. A segment at no moment of the schedule directly follows the
    /// one before it.
    pub(super) fn new(of: LoopId, segments: &[usize], schedule: &Schedule) -> Self {
        let mut turns = Vec::new();
        for trip in 0..schedule.micro_batches {
            let mut moment = 0;
            for (segment, &first) in segments.iter().enumerate() {
                moment = schedule.counterpart(first, trip).unwrap_or(0).max(moment);
                turns.push((moment, [trip, segment]));
            }
        }
        turns.sort_unstable();
        Turns { of, order: turns.into_iter().map(|(_, turn)| turn).collect() }
    }
}

/// Fails if a stage reads a carried value that only another stage updates.
pub(super) fn check_carried(graph: &Graph) -> Result<(), String> {
    let mut is_lost: Vec<_> = graph.nodes.iter().map(|node| node.op == Op::Loop(LoopEdge::Enter)).collect();
    let exits = graph.nodes.iter().filter(|node| matches!(node.op, Op::Loop(LoopEdge::Exit { .. })));
    exits.for_each(|exit| is_lost[exit.inputs[1]] = false);
    match is_lost.iter().position(|&is_lost| is_lost) {
        Some(enter) => Err(format!("several stages use a value that {} carries", graph.nodes[enter].source)),
        None => Ok(()),
    }
}
