//! The instructions that decide which others run.

use shardstep_sharding::Expr;

use crate::ir::{kernel::BufferId, provenance::LoopId};

/// Only a [`LoopTest`] is left once the `link` pass has put all bodies into one program.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Control {
    Call(LoopCall),
    /// Ends a segment of a body whose trips take turns.
    Pause,
    Test(LoopTest),
}

/// A whole loop, whose body is another program.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LoopCall {
    pub of: LoopId,
    /// The last carried values. Their bases are the body's first inputs, which it updates in place.
    pub carried: Vec<BufferId>,
    /// Its other inputs.
    pub captured: Vec<BufferId>,
    /// The body's arenas: on the device, and on the host.
    pub arenas: [BufferId; 2],
}

/// Starts the next trip of a loop, or leaves it. There is one before the body, and one after it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LoopTest {
    /// The size that it sets to the number of the trip.
    pub counter: usize,
    pub length: Expr,
    pub is_reversed: bool,
    /// A `Bool` that must be true too.
    pub condition: Option<BufferId>,
    /// Whether it is the one before the body.
    pub is_first: bool,
    /// The position of the other.
    pub partner: usize,
    /// The buffer of each carried value at this point, which has the same place as that of the other test.
    pub carried: Vec<BufferId>,
}

impl LoopTest {
    /// The counter's value in the next trip, if the loop's `length` allows one, given its value in the `last`.
    pub fn next_trip(&self, last: i64, length: i64) -> Option<i64> {
        let trip = match (self.is_first, self.is_reversed) {
            (true, false) => 0,
            (true, true) => length - 1,
            (false, false) => last + 1,
            (false, true) => last - 1,
        };
        (0..length).contains(&trip).then_some(trip)
    }

    /// Whether work goes on after the partner, and not after this test, given whether a trip `starts`.
    pub fn jumps(&self, starts: bool) -> bool {
        starts != self.is_first
    }
}

impl Control {
    pub(super) fn reads(&self) -> Vec<BufferId> {
        match self {
            Control::Call(call) => call.captured.clone(),
            Control::Pause => Vec::new(),
            Control::Test(test) => Vec::from_iter(test.condition),
        }
    }

    pub(super) fn reads_mut(&mut self) -> Vec<&mut BufferId> {
        match self {
            Control::Call(call) => call.captured.iter_mut().collect(),
            Control::Pause => Vec::new(),
            Control::Test(test) => test.condition.iter_mut().chain(&mut test.carried).collect(),
        }
    }

    pub(super) fn writes(&self) -> Vec<BufferId> {
        if let Control::Call(call) = self { [&call.carried[..], &call.arenas].concat() } else { Vec::new() }
    }
}
