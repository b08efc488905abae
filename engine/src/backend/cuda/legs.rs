//! The parts of a program between its calls on the host, each of which is enqueued in one go.

use std::rc::Rc;

use super::pool::GpuPool;
use crate::{
    error::Result,
    ir::program::{Action, Instruction, Program},
};

/// All ranks have the same number of these, though perhaps not the same instructions.
pub(super) struct Leg {
    /// The position of the call that ends it, or of the program's end.
    pub end: usize,
    /// On any rank.
    pub has_collectives: bool,
    /// For errors.
    pub name: Rc<str>,
}

fn is_host(instruction: &Instruction) -> bool {
    matches!(instruction.action, Action::Host(_))
}

impl Leg {
    /// All ranks call this together.
    pub fn all(pool: &GpuPool, program: &Program) -> Result<Vec<Leg>> {
        let (all, mut start) = (&program.instructions, 0);
        let leg = |own: &[Instruction]| {
            start += own.len() + 1;
            let collectives: Vec<_> =
                own.iter().filter(|i| matches!(i.action, Action::Collective(_))).collect();
            let name = match &collectives[..] {
                [] => program.name.clone(),
                [only] => format!("{only} in {}", program.name),
                [first, rest @ ..] => {
                    format!("{first} or one of the next {} collectives in {}", rest.len(), program.name)
                }
            };
            Leg { end: start - 1, has_collectives: !collectives.is_empty(), name: name.into() }
        };
        let mut legs: Vec<_> = all.split(is_host).map(leg).collect();
        // A loop around a call jumps from one leg into another.
        let body = |(at, first): (usize, &Instruction)| all.get(at..first.action.loop_test()?.partner);
        let may_jump = all.iter().enumerate().filter_map(body).flatten().any(is_host);
        let any = may_jump && legs.iter().any(|leg| leg.has_collectives);
        let own: Vec<_> = legs.iter().map(|leg| u8::from(any || leg.has_collectives)).collect();
        let votes = pool.rank.all_gather("loading a program", &own)?;
        for (at, leg) in legs.iter_mut().enumerate() {
            leg.has_collectives = votes.iter().any(|vote| vote.get(at) == Some(&1));
        }
        Ok(legs)
    }
}
