//! Puts collectives on a second stream, where products can run while they do.
//!
//! Such a collective starts after all that precedes it. The first instruction that needs it to have ended waits for it.

use std::ops::Range;

use super::program::{Action, BufferId, Instruction, Place, Program};

/// The stream of those collectives.
pub(crate) const SECOND: usize = 1;
/// A collective keeps its buffers until it has ended, so it runs beside no more products than this.
const MOST_PRODUCTS: usize = 3;

fn is_product(instruction: &Instruction) -> bool {
    matches!(instruction.action, Action::Matmul(_) | Action::Grouped(_) | Action::Attend(_))
}

/// The instructions that follow the collective `at` and may run beside it, up to the first that `needs_it`.
/// `None` if that gains nothing.
fn beside(program: &Program, at: usize, needs_it: impl Fn(&Instruction) -> bool) -> Option<Range<usize>> {
    let Action::Collective(collective) = &program.instructions[at].action else { return None };
    let mut products = 0;
    let is_free = |later: &&Instruction| {
        products += usize::from(is_product(later));
        products <= MOST_PRODUCTS
            && !matches!(later.action, Action::Host(_))
            && !later.action.reads().contains(&collective.output)
            && !needs_it(later)
    };
    let free = at + 1..at + 1 + program.instructions[at + 1..].iter().take_while(is_free).count();
    program.instructions[free.clone()].iter().any(is_product).then_some(free)
}

/// The last instruction during which instruction `at` should have its buffers to itself.
pub(super) fn last_beside(program: &Program, at: usize) -> usize {
    beside(program, at, |_| false).map_or(at, |free| free.end - 1)
}

/// Chooses the streams, once buffers have their places.
pub(super) fn overlap(mut program: Program) -> Program {
    for at in (0..program.instructions.len()).rev() {
        let Action::Collective(collective) = &program.instructions[at].action else { continue };
        let needs_it = |later: &Instruction| {
            let meets = |buffer: BufferId, own: BufferId| program.share_bytes(buffer, own);
            later.stream != SECOND
                && (matches!(later.action, Action::Collective(_))
                    || later
                        .action
                        .writes()
                        .into_iter()
                        .any(|b| meets(b, collective.input) || meets(b, collective.output)))
        };
        let Some(free) = beside(&program, at, needs_it) else { continue };
        let is_first_stream = |other: &usize| program.instructions[*other].stream != SECOND;
        // That one may yet go to the second stream, but then it still follows all before it.
        let (earlier, waiter) =
            (at.checked_sub(1), (free.end..program.instructions.len()).find(is_first_stream));
        program.instructions[at].stream = SECOND;
        program.instructions[at].after.extend(earlier);
        waiter.into_iter().for_each(|waiter| program.instructions[waiter].after.push(at));
    }
    program
}

impl Program {
    fn share_bytes(&self, a: BufferId, b: BufferId) -> bool {
        match [a, b]
            .map(|id| &self.buffers[id])
            .map(|buffer| (buffer.place, buffer.len * buffer.dtype.bytes()))
        {
            [(Place::Scratch(a), a_bytes), (Place::Scratch(b), b_bytes)] => {
                a < b + b_bytes && b < a + a_bytes
            }
            [(a, _), (b, _)] => a == b,
        }
    }
}
