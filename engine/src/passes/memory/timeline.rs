//! When each instruction of a program runs, if several trips through it take turns.

use std::ops::Range;

use crate::ir::program::{Action, Program, control::Control};

/// The order in which trips run the legs of a program. A *leg* ends with a pause, or with the program.
pub(crate) struct Timeline {
    /// Whether the turns were given. Otherwise there is one trip, which a loop may repeat.
    pub takes_turns: bool,
    /// The instructions of each leg.
    pub legs: Vec<Range<usize>>,
    /// A trip, and the leg that it runs.
    pub turns: Vec<[usize; 2]>,
    /// For each trip and leg, how many instructions have run before it.
    starts: Vec<Vec<usize>>,
}

impl Timeline {
    pub fn new(program: &Program, turns: Option<&[[usize; 2]]>) -> Self {
        let is_pause =
            |&at: &usize| matches!(program.instructions[at].action, Action::Control(Control::Pause));
        let count = program.instructions.len();
        let ends = (0..count).filter(is_pause).map(|pause| pause + 1).chain([count]);
        let legs: Vec<_> = ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end)).collect();
        let (takes_turns, turns) = (turns.is_some(), turns.unwrap_or(&[[0, 0]]).to_vec());
        let (mut starts, mut now) = (vec![vec![0; legs.len()]; turns.len() / legs.len()], 0);
        for &[trip, leg] in &turns {
            starts[trip][leg] = now;
            now += legs[leg].len();
        }
        Timeline { takes_turns, legs, turns, starts }
    }

    pub fn trips(&self) -> usize {
        self.starts.len()
    }

    /// The leg of instruction `at`.
    pub fn leg(&self, at: usize) -> usize {
        self.legs.partition_point(|leg| leg.end <= at)
    }

    /// How many instructions run before instruction `at` of `trip`. A position past the last stays as it is.
    pub fn time(&self, trip: usize, at: usize) -> usize {
        let leg = self.leg(at);
        self.legs.get(leg).map_or(at, |own| self.starts[trip][leg] + at - own.start)
    }
}
