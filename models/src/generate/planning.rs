//! What the steps of generation are compiled for, and the plan of the decode step.

use shardstep::{Array, Create, DType, Dim, Job, Plan, Size, Step, Tensor};

use super::{request::Request, sampling::Sampling, state::State};
use crate::{Result, config::Config, model::Model, placement};

pub(super) type Decode = Step<(&'static Model, &'static mut State, Dim), Tensor>;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Workload {
    pub config: Config,
    pub dtype: DType,
    /// How many prompts run together.
    pub rows: usize,
    /// The most tokens in a prompt.
    pub longest: usize,
    /// The most tokens that the cache holds for each.
    pub capacity: usize,
    pub sampling: Sampling,
    pub memory_limit: Option<usize>,
}

impl Workload {
    /// What `request` needs.
    pub fn of(request: &Request, config: Config, dtype: DType, memory_limit: Option<usize>) -> Result<Self> {
        let batches = request.batches(&config)?;
        // No step reads the last token.
        let capacity =
            batches.iter().map(|batch| batch.length + batch.steps.saturating_sub(1)).max().unwrap_or(1);
        let (rows, longest) =
            (batches[0].prompts.len(), batches.iter().map(|batch| batch.length).max().unwrap_or(1));
        Ok(Workload { config, dtype, rows, longest, capacity, sampling: request.sampling()?, memory_limit })
    }

    /// Whether steps for this one also serve `other`.
    pub fn covers(&self, other: &Workload) -> bool {
        let &Workload { rows, longest, capacity, .. } = other;
        Workload { rows, longest, capacity, ..*self } == *other
            && rows <= self.rows
            && longest <= self.longest
            && capacity <= self.capacity
    }

    /// The same with room to spare, so that requests which keep growing compile only now and then.
    pub fn with_room(self) -> Self {
        if self.memory_limit.is_some() {
            return self;
        }
        let grown = |tokens: usize| (tokens + tokens / 2).min(self.config.context).max(tokens);
        Workload { longest: grown(self.longest), capacity: grown(self.capacity), ..self }
    }

    /// Whether only a plan can say where the weights and the cache lie.
    pub fn needs_plan(&self, job: &Job) -> bool {
        self.memory_limit.is_some() || placement::pipeline(job).is_some()
    }

    /// The plan of the decode step, which also places the weights.
    pub fn plan(&self, job: &Job) -> Result<Plan> {
        let model = job.create(|| Model::new(self.config, self.dtype));
        let model = if self.memory_limit.is_some() {
            model.unplaced()
        } else {
            self.config.shard(job, model).shapes()
        };
        self.plan_for(job, &model?)
    }

    /// The same for weights that lie as those of `model` do.
    pub fn plan_for(&self, job: &Job, model: &Model<Array>) -> Result<Plan> {
        let mut state = match self.memory_limit {
            Some(_) => self.state(job).unplaced()?,
            None => placement::state(job, &self.config, self.state(job)).shapes()?,
        };
        Ok(self.step(job).plan(model, &mut state, 0)?)
    }

    pub fn state<'a>(&self, job: &Job) -> Create<'a, State<Array>> {
        job.create(|| State::new(&self.config, self.rows, self.capacity, self.dtype))
    }

    pub fn step(&self, job: &Job) -> Decode {
        let sampling = self.sampling;
        let step = job
            .step(move |model: &Model, state: &mut State, past: Dim| state.decode(model, sampling, past))
            .names(["model", "state", "past"])
            .size("past", &Size::new("past", 0..self.capacity));
        let step = placement::pipeline(job).into_iter().fold(step, Step::pipeline);
        self.memory_limit.into_iter().fold(step, Step::memory_limit)
    }
}
