//! Continuing prompts, a token at a time.

mod planning;
mod request;
mod sampling;
mod session;
mod state;

use shardstep::{Array, DType, Job, Plan};

use self::{planning::Workload, sampling::Sampling, session::Session};
pub use self::{
    request::{Request, Stop},
    session::{Event, Statistics},
};
use crate::{Result, config::Config, model::Model, pretrained::Pretrained};

/// Continues prompts. All ranks call its methods together.
///
/// It keeps its cache and its compiled steps for later requests, and only borrows the model for each. So a loop can
/// generate, train the same arrays, and generate again, without a copy.
pub struct Generator<'a> {
    job: &'a Job,
    memory_limit: Option<usize>,
    /// The plan by which it has loaded a model.
    plan: Option<(Workload, Plan)>,
    session: Option<Session>,
}

impl<'a> Generator<'a> {
    /// The mesh axes `dp` and `fsdp` split the prompts, `tp` the cache's heads, and `pp` the layers.
    pub fn new(job: &'a Job) -> Self {
        Generator { job, memory_limit: None, plan: None, session: None }
    }

    /// Keeps each rank within so many bytes. The planner then places the cache, and the weights that
    /// [`load`](Generator::load) reads, on any axes.
    #[must_use]
    pub fn memory_limit(self, bytes: usize) -> Self {
        Generator { memory_limit: Some(bytes), ..self }
    }

    /// As [`Pretrained::load`], except that with a memory limit or a pipeline the plan for `request` places the weights.
    pub fn load(&mut self, source: &Pretrained, dtype: DType, request: &Request) -> Result<Model<Array>> {
        let (job, work) = (self.job, Workload::of(request, source.config, dtype, self.memory_limit)?);
        if !work.needs_plan(job) {
            return source.load(job, dtype);
        }
        let (_, plan) = self.plan.insert((work, work.plan(job)?));
        source.fill(job, job.create(|| Model::new(source.config, dtype)).follow(plan, "model"))
    }

    /// The plan of a greedy decode step for so many `rows` of up to `length` tokens. It needs no weights.
    pub fn plan(&self, config: Config, dtype: DType, rows: usize, length: usize) -> Result<Plan> {
        let (sampling, memory_limit) = (Sampling::default(), self.memory_limit);
        Workload { config, dtype, rows, longest: length, capacity: length, sampling, memory_limit }
            .plan(self.job)
    }

    /// The new tokens of each prompt, with the one that ended it.
    pub fn run(&mut self, model: &Model<Array>, request: &Request) -> Result<Vec<Vec<u32>>> {
        let mut answers = vec![Vec::new(); request.prompts.len()];
        self.stream(model, request, |event| {
            answers[event.prompt].extend(event.token);
            Ok(())
        })?;
        Ok(answers)
    }

    /// The same, but it passes on each token as it arrives.
    pub fn stream(
        &mut self,
        model: &Model<Array>,
        request: &Request,
        mut emit: impl FnMut(Event) -> Result,
    ) -> Result<Statistics> {
        let mut work = Workload::of(request, model.config, model.dtype(), self.memory_limit)?;
        self.job.agree("the request", request)?;
        match &mut self.session {
            Some(session) if session.work.covers(&work) => return session.run(model, request, &mut emit),
            Some(_) => (work, self.session) = (work.with_room(), None),
            None => {}
        }
        let plan = match self.plan.take() {
            Some((planned, plan)) if planned == work => Some(plan),
            _ => work.needs_plan(self.job).then(|| work.plan_for(self.job, model)).transpose()?,
        };
        self.session
            .insert(Session::new(self.job, model, work, plan.as_ref())?)
            .run(model, request, &mut emit)
    }
}
