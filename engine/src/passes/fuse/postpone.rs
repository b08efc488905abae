//! Moves some instructions behind the others of a span.

use std::collections::HashSet;

use crate::ir::program::{Action, Instruction, Program};

/// For each instruction of `span`, whether it moves if those that `is_chosen` do: whatever needs their results does too.
/// `None` if that would reorder collectives, which all ranks make in one order, or pass a barrier or an update in place.
pub(super) fn dependents(
    program: &Program,
    span: &[Instruction],
    is_chosen: impl Fn(usize) -> bool,
) -> Option<Vec<bool>> {
    let (mut late, mut has_late_collective) = (HashSet::new(), false);
    let moves = |(at, Instruction { action, .. }): (usize, &Instruction)| {
        let writes = action.writes();
        let moves = is_chosen(at) || action.reads().iter().any(|buffer| late.contains(buffer));
        let is_ordered = matches!(action, Action::Collective(_) | Action::Host(_));
        let updates = writes.iter().any(|&buffer| program.buffers[buffer].base.is_some());
        if action.is_barrier() || updates || (is_ordered && has_late_collective && !moves) {
            return None;
        }
        has_late_collective |= is_ordered && moves;
        late.extend(writes.into_iter().filter(|_| moves));
        Some(moves)
    };
    span.iter().enumerate().map(moves).collect()
}

/// The instructions that stay, and those that move.
pub(super) fn parted(span: &[Instruction], moves: &[bool]) -> [Vec<Instruction>; 2] {
    [false, true].map(|wanted| {
        span.iter().zip(moves).filter(|pair| *pair.1 == wanted).map(|pair| pair.0.clone()).collect()
    })
}
