//! Capture as a pass: which instructions are replayed from graphs, and which run between those.

use std::{collections::BTreeSet, ops::Range};

use super::{Action, Instruction, Program};

/// How the instructions of a region run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// From one graph.
    Captured,
    /// Each by a launch of its own.
    Direct,
    /// On the host, once all earlier work has ended. Such a region has one instruction.
    Host,
}

/// Neighbouring instructions that run in one way.
#[derive(Clone, Debug)]
pub(crate) struct CaptureRegion {
    pub instructions: Range<usize>,
    pub mode: Mode,
    /// Whether it ends with the test of a loop that the host drives.
    pub asks_host: bool,
}

/// Keeps out of graphs each instruction that computes any op whose `call` is listed. The instructions stay as
/// they are, and so do the bits of their results.
pub(crate) fn exclude(program: &mut Program, calls: &BTreeSet<usize>) {
    for instruction in &mut program.instructions {
        let is_excluded = instruction.sources().any(|source| calls.contains(&source.call));
        instruction.is_captured = !is_excluded;
    }
}

impl Program {
    /// The regions, in program order. Without `capture`, none is a graph.
    ///
    /// A loop lies within one graph if all its body is captured and is `repeatable` there. Otherwise each of its tests
    /// ends a region, and the host decides which comes next.
    pub fn regions(&self, capture: bool, repeatable: impl Fn(&Instruction) -> bool) -> Vec<CaptureRegion> {
        let mode = |instruction: &Instruction| match instruction.action {
            Action::Host(_) => Mode::Host,
            _ if capture && instruction.is_captured => Mode::Captured,
            _ => Mode::Direct,
        };
        let mut regions: Vec<CaptureRegion> = Vec::new();
        for (at, instruction) in self.instructions.iter().enumerate() {
            let own = mode(instruction);
            let asks_host = instruction.action.loop_test().is_some_and(|test| {
                let whole = &self.instructions[at.min(test.partner)..=at.max(test.partner)];
                !whole.iter().all(|inner| mode(inner) == Mode::Captured && repeatable(inner))
            });
            match regions.last_mut() {
                Some(last) if last.mode == own && own != Mode::Host && !last.asks_host => {
                    (last.instructions.end, last.asks_host) = (at + 1, asks_host)
                }
                _ => regions.push(CaptureRegion { instructions: at..at + 1, mode: own, asks_host }),
            }
        }
        regions
    }
}

#[cfg(test)]
mod tests {
    use super::{Mode::*, *};
    use crate::{dtype::DType::F32, passes::samples::program};

    fn modes(program: &Program, capture: bool) -> Vec<(Mode, usize)> {
        program
            .regions(capture, |_| true)
            .iter()
            .map(|region| (region.mode, region.instructions.len()))
            .collect()
    }

    #[test]
    fn an_op_on_the_host_splits_the_graph() {
        let split = program(|t| {
            let x = t.input([64], F32).cumsum(0).cumsum(0);
            x.print("x");
            x.print("x");
            vec![x.cumsum(0)]
        });
        assert_eq!(modes(&split, true), [(Captured, 2), (Host, 1), (Host, 1), (Captured, 1)]);
        assert_eq!(modes(&split, false), [(Direct, 2), (Host, 1), (Host, 1), (Direct, 1)]);
    }

    #[test]
    fn an_excluded_op_takes_along_the_kernel_that_it_is_fused_into() {
        let mut fused = program(|t| vec![t.input([64], F32).cumsum(0).exp().sin().cumsum(0)]);
        assert_eq!(modes(&fused, true), [(Captured, 3)]);
        let sources = fused.instructions.iter().flat_map(Instruction::sources);
        let calls = sources.filter(|source| source.op == "exp").map(|source| source.call).collect();
        exclude(&mut fused, &calls);
        assert_eq!(modes(&fused, true), [(Captured, 1), (Direct, 1), (Captured, 1)]);
    }
}
