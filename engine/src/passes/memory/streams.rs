//! Puts collectives on a stream of their own, where matmuls can run while they do, and ties all streams together.
//!
//! An instruction on a side stream starts after all that precedes it on the main one. The first instruction of each
//! other stream that needs it to have ended waits for it.

use crate::ir::{
    kernel::BufferId,
    program::{Action, Instruction, Program, Stream},
};

/// A collective keeps its buffers until it has ended, so it runs beside no more matmuls than this.
const MOST_MATMULS: usize = 3;

fn is_matmul(instruction: &Instruction) -> bool {
    instruction.action.large_factor().is_some() || matches!(instruction.action, Action::Attend(_))
}

fn is_collective(instruction: &Instruction) -> bool {
    matches!(instruction.action, Action::Collective(_))
}

/// Whether all streams must have ended their earlier work.
fn stops_all(instruction: &Instruction) -> bool {
    matches!(instruction.action, Action::Host(_) | Action::Control(_))
}

/// The last instruction that may run beside the collective `at`, before the first that `needs_it`.
/// `None` if that gains nothing.
fn beside(program: &Program, at: usize, needs_it: impl Fn(&Instruction) -> bool) -> Option<usize> {
    let Action::Collective(collective) = &program.instructions[at].action else { return None };
    let mut matmuls = 0;
    let is_free = |later: &&Instruction| {
        matmuls += usize::from(is_matmul(later));
        matmuls <= MOST_MATMULS
            && !stops_all(later)
            && !later.action.reads().contains(&collective.output)
            && !needs_it(later)
    };
    let last = at + program.instructions[at + 1..].iter().take_while(is_free).count();
    program.instructions[at..=last].iter().any(is_matmul).then_some(last)
}

/// The last instruction during which instruction `at` should have its buffers to itself.
pub(super) fn last_beside(program: &Program, at: usize) -> usize {
    let own_work = (at + 1..program.instructions.len())
        .filter(|&later| program.instructions[later].stream == Stream::Main);
    own_work
        .take(program.instructions[at].beside)
        .last()
        .or_else(|| beside(program, at, |_| false))
        .unwrap_or(at)
}

/// Chooses the streams and their edges, once buffers have their places.
pub(crate) fn overlap(mut program: Program) -> Program {
    for at in (0..program.instructions.len()).rev() {
        let own = &program.instructions[at];
        let needs_it = |later: &Instruction| later.stream != Stream::Collectives && program.needs(later, own);
        let last = beside(&program, at, needs_it);
        if last.is_some() {
            program.instructions[at].stream = Stream::Collectives;
        }
        if program.instructions[at].stream != Stream::Main {
            add_edges(&mut program, at, last.unwrap_or(usize::MAX));
        }
    }
    // Only now is it known which instructions stay on the main stream.
    let mut earlier = None;
    for (at, instruction) in program.instructions.iter_mut().enumerate() {
        match instruction.stream {
            Stream::Main => earlier = Some(at),
            _ => instruction.after.extend(earlier),
        }
    }
    program
}

/// The main stream waits for instruction `at` once it needs it, or else after `last`. All that follows then does too.
fn add_edges(program: &mut Program, at: usize, last: usize) {
    for later in at + 1..program.instructions.len() {
        let [own, other] = [at, later].map(|at| &program.instructions[at]);
        let is_main = other.stream == Stream::Main;
        if other.stream != own.stream && ((is_main && later > last) || program.needs(other, own)) {
            program.instructions[later].after.push(at);
            if is_main {
                return;
            }
        }
    }
}

impl Program {
    /// Whether `later` must not start until `earlier` has ended.
    fn needs(&self, later: &Instruction, earlier: &Instruction) -> bool {
        let meet = |these: Vec<BufferId>, those: Vec<BufferId>| {
            these.iter().any(|&a| those.iter().any(|&b| self.share_bytes(a, b)))
        };
        let (later_action, action) = (&later.action, &earlier.action);
        (is_collective(later) && is_collective(earlier))
            || stops_all(later)
            || meet(later_action.writes(), [action.reads(), action.writes()].concat())
            || meet(later_action.reads(), action.writes())
    }

    fn share_bytes(&self, a: BufferId, b: BufferId) -> bool {
        let [a, b] = [a, b].map(|id| &self.buffers[id]);
        let ((block, start), (other_block, other_start)) = (a.place.block(), b.place.block());
        block == other_block && start.max(other_start) < (start + a.bytes()).min(other_start + b.bytes())
    }
}
