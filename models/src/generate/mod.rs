//! Continuing prompts by continuous batching: they join and leave at every step, and share a paged cache.

mod batch;
mod choosing;
mod engine;
mod events;
mod forward;
mod meshes;
mod pages;
mod planning;
mod request;
mod sampling;
mod scheduler;
mod sequence;
mod session;
mod workload;

use shardstep::{Array, Candidate, DType, Job, Plan};

pub use self::{
    engine::Engine,
    events::{Event, Logprobs, Statistics},
    request::{Limits, Prompt, Request, Sampling, Stop},
};
use self::{planning::Planned, session::Session, workload::Workload};
use crate::{Result, config::Config, model::Model, pretrained::Pretrained};

/// Continues prompts. All ranks call its methods together.
///
/// It keeps its cache and its compiled steps for later requests, and only borrows the model for each. So a loop can
/// generate, train the same arrays, and generate again, without a copy.
pub struct Generator<'a> {
    job: &'a Job,
    memory_limit: Option<usize>,
    /// The plan by which it has loaded a model.
    plan: Option<(Workload, Planned)>,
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

    /// As [`Pretrained::load`], except that with a memory limit or a pipeline the plan for these `limits` places the weights.
    pub fn load(&mut self, source: &Pretrained, dtype: DType, limits: &Limits) -> Result<Model<Array>> {
        let (job, work) =
            (self.job, Workload::of(self.job, limits, &source.config, dtype, self.memory_limit)?);
        if !work.needs_plan(job) {
            return source.load(job, dtype);
        }
        let plan = work.first_plan(job, |work| work.plan(job))?;
        let (_, Planned { plan, .. }) = self.plan.insert((work, plan));
        source.fill(job, job.create(|| Model::blank(&source.config, dtype)).follow(plan, "model"))
    }

    /// The plans of a decode step for so many `rows` of up to `length` tokens, and of reading a chunk of their
    /// prompts. They need no weights.
    pub fn plans(&self, config: &Config, dtype: DType, rows: usize, length: usize) -> Result<[Plan; 2]> {
        Workload::of(self.job, &Limits::of_shape(rows, length), config, dtype, self.memory_limit)?
            .plans(self.job)
    }

    /// The meshes of the job's ranks on which those steps fit the GPU, or the memory limit, the quickest to decode first.
    /// [`Job::with_mesh`] then gives a job for a generator.
    pub fn meshes(
        &self,
        config: &Config,
        dtype: DType,
        rows: usize,
        length: usize,
    ) -> Result<Vec<Candidate>> {
        meshes::fastest(self.job, &Limits::of_shape(rows, length), config, dtype, self.memory_limit)
    }

    /// The same for an engine with these `limits`. If their cache fits no mesh, that of one answer will do.
    pub fn meshes_for(&self, config: &Config, dtype: DType, limits: &Limits) -> Result<Vec<Candidate>> {
        limits.usual_or_least(config, |limits| {
            meshes::fastest(self.job, limits, config, dtype, self.memory_limit)
        })
    }

    /// An engine, which takes prompts at any time. It knows nothing of those that an earlier one has read.
    pub fn engine<'e>(&'e mut self, model: &'e Model<Array>, limits: &Limits) -> Result<Engine<'e>> {
        let (job, mut work) =
            (self.job, Workload::of(self.job, limits, &model.config, model.dtype(), self.memory_limit)?);
        let asked = work.clone();
        job.agree("the limits", limits)?;
        let session = match self.session.take() {
            Some(session) if session.asked.covers(&work) => session,
            earlier => {
                work = if earlier.is_some() { work.with_room() } else { work };
                drop(earlier);
                let plan = self.plan.take().filter(|(planned, _)| *planned == work).map(|(_, plan)| plan);
                Session::new(job, model, work, plan)?
            }
        };
        Ok(Engine::new(job, model, self.session.insert(session), &asked))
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
        let prompts = request.checked(&model.config)?;
        self.job.agree("the request", request)?;
        let mut engine = self.engine(model, &Limits::of(&prompts))?;
        prompts.into_iter().enumerate().try_for_each(|(id, prompt)| engine.add(id, prompt))?;
        while !engine.is_idle() {
            for event in engine.step()? {
                event.stop.map_or(Ok(()), |stop| stop.check(event.prompt + 1, model.dtype()))?;
                emit(event)?;
            }
        }
        Ok(engine.statistics())
    }
}
