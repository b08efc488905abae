//! Plays through the sends and receives of finished programs. It knows nothing of the schedule that ordered them.

use super::{Action, Instruction, Program};
use crate::{
    error::{Error, Result},
    ir::local::Pattern,
};

/// One end of a transfer, as three words: whether it sends, the stage at its other end, and its most bytes.
pub(crate) type End = [u64; 3];

/// Those of some `instructions` of `program`, in order.
pub(crate) fn ends(program: &Program, instructions: &[Instruction]) -> Vec<End> {
    let end = |action: &Action| {
        let Action::Collective(collective) = action else { return None };
        let (sends, other, buffer) = match collective.pattern {
            Pattern::Send(to) => (true, to, &program.buffers[collective.input]),
            Pattern::Receive(from) => (false, from, &program.buffers[collective.output]),
            _ => return None,
        };
        Some([sends.into(), other as u64, buffer.bytes() as u64])
    };
    instructions.iter().filter_map(|instruction| end(&instruction.action)).collect()
}

/// The axes along which the program sends and receives.
pub(crate) fn axes(program: &Program) -> &[usize] {
    let axes = program.instructions.iter().find_map(|instruction| match &instruction.action {
        Action::Collective(c) if matches!(c.pattern, Pattern::Send(_) | Pattern::Receive(_)) => {
            Some(&c.axes[..])
        }
        _ => None,
    });
    axes.unwrap_or_default()
}

/// Fails unless all `stages` get through their ends, though each send waits until it is received.
pub(crate) fn check(stages: &[Vec<End>]) -> Result {
    let (mut done, mut awake) = (vec![0; stages.len()], Vec::from_iter(0..stages.len()));
    while let Some(stage) = awake.pop() {
        let Some(&[sends, other, bytes]) = stages[stage].get(done[stage]) else { continue };
        let other = other as usize;
        if stages.get(other).and_then(|ends| ends.get(done[other])) == Some(&[1 - sends, stage as u64, bytes])
        {
            (done[stage], done[other]) = (done[stage] + 1, done[other] + 1);
            awake.extend([stage, other]);
        }
    }
    let Some((stage, &[sends, other, bytes])) =
        (0..stages.len()).find_map(|at| Some((at, stages[at].get(done[at])?)))
    else {
        return Ok(());
    };
    let what =
        if sends == 1 { format!("send {bytes} bytes to") } else { format!("receive {bytes} bytes from") };
    Err(Error::internal(format!("the pipeline would deadlock: stage {stage} waits to {what} stage {other}")))
}

#[cfg(test)]
mod tests {
    use super::check;

    #[test]
    fn sends_that_cross_or_differ_or_are_never_received_are_refused() {
        let first = vec![[1, 1, 8], [0, 1, 4]];
        assert!(check(&[first.clone(), vec![[0, 0, 8], [1, 0, 4]]]).is_ok());
        for second in [vec![[1, 0, 4], [0, 0, 8]], vec![[0, 0, 4], [1, 0, 4]], vec![]] {
            let error = check(&[first.clone(), second]).unwrap_err().to_string();
            assert!(error.contains("stage 0 waits to send 8 bytes to stage 1"), "{error}");
        }
    }
}
