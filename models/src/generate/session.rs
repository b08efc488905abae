//! The cache and the compiled steps, which outlast an engine.

use shardstep::{Array, Job, Step};

use super::{
    choosing::Chooser,
    forward::{Forward, State},
    planning::{Planned, local_bytes},
    workload::{Tier, Workload},
};
use crate::{Result, model::Model};

/// A program is worth compiling once a larger one has stood in for it in so many steps.
pub(super) const PATIENCE: usize = 64;

pub(super) struct Program {
    pub tier: Tier,
    pub step: Forward,
    pub has_run: bool,
    missed: usize,
}

pub(super) struct Session {
    pub asked: Workload,
    /// The part of that which fits.
    pub work: Workload,
    pub state: State<Array>,
    pub programs: Vec<Program>,
    pub chooser: Chooser,
}

impl Session {
    /// The cache lies as `planned`, if there is a plan.
    pub fn new(job: &Job, model: &Model<Array>, asked: Workload, planned: Option<Planned>) -> Result<Self> {
        let planned = match planned {
            None if asked.needs_plan(job) => Some(asked.first_plan(job, |work| work.plan_for(job, model))?),
            planned => planned,
        };
        let plan = planned.as_ref().map(|planned| &planned.plan);
        let work = asked.fitted(job, model, plan)?;
        let program = |tier: Tier| {
            let step = match (work.memory_limit.filter(|_| !tier.reads()), &planned) {
                // Another search might miss a plan that only just fits.
                (Some(_), Some(Planned { plan, sizes })) if *sizes == work.sizes() => {
                    work.forward(job, tier).follow(plan)
                }
                (limit, _) => limit.into_iter().fold(work.forward(job, tier), Step::peak_limit),
            };
            Program { tier, step, has_run: false, missed: 0 }
        };
        let (state, programs) =
            (work.placed_state(job, plan).init(0)?, work.tiers().into_iter().map(program).collect());
        Ok(Session { asked, work, state, programs, chooser: Chooser::default() })
    }

    pub fn cache_bytes(&self) -> usize {
        local_bytes(&self.state.cache)
    }

    /// The position of the program that is to run a batch with the bounds `needed`.
    pub fn choose(&mut self, needed: Tier) -> Result<usize> {
        let holds = |Program { tier, .. }: &Program| {
            tier.reads() == needed.reads() && tier.decoding >= needed.decoding && tier.tokens >= needed.tokens
        };
        let best =
            self.programs.iter().position(holds).ok_or_else(|| format!("no program holds {needed:?}"))?;
        self.programs[best].missed += 1;
        let ready = self.programs.iter().position(|program| program.has_run && holds(program));
        Ok(ready.filter(|_| self.programs[best].missed <= PATIENCE).unwrap_or(best))
    }
}
