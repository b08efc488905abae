//! Prices a rank's program without linking it, so that the body of a loop is priced once.

use shardstep_sharding::{Expr, Role, Var};

use super::{
    memory::{buffers::Placed, link::Unlinked, streams, timeline::Timeline},
    select::select,
    shard::plan::ShardingPlan,
};
use crate::{
    cost::timeline::{Clock, Event},
    explain::kernels::KernelTable,
    ir::program::{Action, control::Control},
};

/// What `rank` does in one call at the sizes of `plan`, in order. Its kernels are added to the table.
pub(super) fn events(
    plan: &ShardingPlan,
    rank: usize,
    unlinked: Unlinked,
    kernels: &mut KernelTable,
) -> Vec<Event> {
    let (module, target) = (&plan.module, &plan.module.target);
    let value = |var: &Var| match var.role {
        Role::Size => plan.sizes.get(var.id).map_or(var.max, |&size| size as i64),
        _ => var.min,
    };
    let size = |size: &Expr| size.eval(&value).max(0) as f64;
    let clock = Clock { mesh: module.whole_mesh(), target, size: &size };
    let (coords, mut bodies) =
        (module.mesh.coords(rank), Vec::from_iter(unlinked.bodies.iter().map(|_| None)));
    let mut price = |within, placed: Placed| {
        let mut program = streams::overlap(placed.program).for_rank(&coords);
        select(&mut program, target.processor);
        let events = clock.events(&program);
        kernels.add(&program, &events, &size, plan.trips(within) as usize);
        let called = program.instructions.iter().map(|instruction| match &instruction.action {
            Action::Control(Control::Call(call)) => Some(call.of),
            _ => None,
        });
        Priced { events: events.into_iter().zip(called).collect(), timeline: placed.timeline }
    };
    let main = price(None, unlinked.main);
    for (of, body) in unlinked.bodies.into_iter().enumerate() {
        bodies[of] = body.map(|body| (price(Some(of), body), size(&unlinked.loops[of].length).max(1.0)));
    }
    main.in_order(&bodies)
}

/// The main program, or the body of a loop.
struct Priced {
    /// For each instruction, with the loop that it calls.
    events: Vec<(Event, Option<usize>)>,
    timeline: Timeline,
}

impl Priced {
    /// `bodies` has each loop's body and its number of trips.
    fn in_order(&self, bodies: &[Option<(Priced, f64)>]) -> Vec<Event> {
        let mut all = Vec::new();
        for &[_, segment] in &self.timeline.turns {
            for (event, called) in &self.events[self.timeline.segments[segment].clone()] {
                match called.and_then(|of| bodies[of].as_ref()) {
                    None => all.push(event.clone()),
                    Some((body, _)) if body.timeline.takes_turns => all.extend(body.in_order(bodies)),
                    Some((body, trips)) => all.push(Event::of_loop(body.in_order(bodies), *trips)),
                }
            }
        }
        all
    }
}
