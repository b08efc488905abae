//! Continuing prompts, a token at a time.

mod meshes;
mod planning;
mod request;
mod sampling;
mod session;
mod state;

use shardstep::{Array, Candidate, DType, Job, Plan};

use self::{planning::Workload, session::Session};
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
    /// The mesh axes `dp`, `fsdp` and `ep` split the prompts, `tp` the cache's heads, and `pp` the layers.
    pub fn new(job: &'a Job) -> Self {
        Generator { job, memory_limit: None, plan: None, session: None }
    }

    /// Keeps each rank within so many bytes, with all that CUDA takes. The planner then places the cache, and the weights that
    /// [`load`](Generator::load) reads, on any axes.
    #[must_use]
    pub fn memory_limit(self, bytes: usize) -> Self {
        Generator { memory_limit: Some(bytes), ..self }
    }

    /// As [`Pretrained::load`], except that with a memory limit or a pipeline the plan for `request` places the weights.
    pub fn load(&mut self, source: &Pretrained, dtype: DType, request: &Request) -> Result<Model<Array>> {
        let (job, work) = (self.job, Workload::of(request, &source.config, dtype, self.memory_limit)?);
        if !work.needs_plan(job) {
            return source.load(job, dtype);
        }
        let (_, plan) = self.plan.insert((work.clone(), work.plan(job)?));
        source.fill(job, job.create(|| Model::blank(&source.config, dtype)).follow(plan, "model"))
    }

    /// The plans of a greedy decode step for so many `rows` of up to `length` tokens, and of reading a chunk of their
    /// prompts. They need no weights.
    pub fn plans(&self, config: &Config, dtype: DType, rows: usize, length: usize) -> Result<[Plan; 2]> {
        Workload::of_shape(config, dtype, [rows, length], self.memory_limit).plans(self.job)
    }

    /// The meshes of the job's ranks on which those steps fit the GPU, or the memory limit, the quickest to decode first.
    /// [`Job::with_mesh`] then gives a job for a generator without a limit.
    pub fn meshes(
        &self,
        config: &Config,
        dtype: DType,
        rows: usize,
        length: usize,
    ) -> Result<Vec<Candidate>> {
        Workload::of_shape(config, dtype, [rows, length], self.memory_limit).meshes(self.job)
    }

    /// The same for the steps that `request` needs.
    pub fn meshes_for(&self, config: &Config, dtype: DType, request: &Request) -> Result<Vec<Candidate>> {
        Workload::of(request, config, dtype, self.memory_limit)?.meshes(self.job)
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
        let mut work = Workload::of(request, &model.config, model.dtype(), self.memory_limit)?;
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
