//! When each instruction of a program runs, if several trips through it take turns.

use std::ops::Range;

use crate::ir::program::{Action, Program, control::Control};

/// The order in which trips run the segments of a program. A *segment* ends with a pause, or with the program.
pub(crate) struct Timeline {
    /// Whether the turns were given. Otherwise there is one trip, which a loop may repeat.
    pub takes_turns: bool,
    /// The instructions of each segment.
    pub segments: Vec<Range<usize>>,
    /// A trip, and the segment that it runs.
    pub turns: Vec<[usize; 2]>,
    /// For each trip and segment, how many instructions have run before it.
    starts: Vec<Vec<usize>>,
}

impl Timeline {
    pub fn new(program: &Program, turns: Option<&[[usize; 2]]>) -> Self {
        let is_pause =
            |&at: &usize| matches!(program.instructions[at].action, Action::Control(Control::Pause));
        let count = program.instructions.len();
        let ends = (0..count).filter(is_pause).map(|pause| pause + 1).chain([count]);
        let segments: Vec<_> = ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end)).collect();
        let (takes_turns, turns) = (turns.is_some(), turns.unwrap_or(&[[0, 0]]).to_vec());
        let (mut starts, mut now) = (vec![vec![0; segments.len()]; turns.len() / segments.len()], 0);
        for &[trip, segment] in &turns {
            starts[trip][segment] = now;
            now += segments[segment].len();
        }
        Timeline { takes_turns, segments, turns, starts }
    }

    pub fn trips(&self) -> usize {
        self.starts.len()
    }

    /// The segment of instruction `at`.
    pub fn segment(&self, at: usize) -> usize {
        self.segments.partition_point(|segment| segment.end <= at)
    }

    /// How many instructions run before instruction `at` of `trip`. A position past the last stays as it is.
    pub fn time(&self, trip: usize, at: usize) -> usize {
        let segment = self.segment(at);
        self.segments.get(segment).map_or(at, |own| self.starts[trip][segment] + at - own.start)
    }
}
