//! The decode step, and its plan from shapes alone.

use shardstep::{Array, DType, Dim, Job, Plan, Size, Step, Tensor};

use super::{Batch, Request, Sampling, state::State};
use crate::{Config, Model, Result, placement};

pub(super) type Decode = Step<(&'static Model, &'static mut State, Dim), Tensor>;

/// The sizes and the sampling that a decode step is compiled for.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// How many prompts run together.
    pub rows: usize,
    /// The most tokens that the cache holds for each.
    pub capacity: usize,
    /// How tokens are chosen.
    pub sampling: Sampling,
    /// With a limit on each rank's bytes, the planner places the weights and the cache. Without, the names of
    /// the mesh axes do.
    pub memory_limit: Option<usize>,
}

impl Workload {
    /// What `request` needs.
    pub fn of(request: &Request, config: &Config) -> Result<Self> {
        Ok(Self::of_batches(request, &request.batches(config)?))
    }

    pub(super) fn of_batches(request: &Request, batches: &[Batch]) -> Self {
        // No step reads the last token.
        let capacity = batches.iter().map(|batch| batch.length + batch.steps.saturating_sub(1)).max();
        let (rows, capacity) = (batches[0].prompts.len(), capacity.unwrap_or(1));
        Workload { rows, capacity, sampling: request.sampling, memory_limit: request.memory_limit }
    }

    /// Whether only a plan can say where the weights lie.
    pub(crate) fn needs_plan(&self, job: &Job) -> bool {
        self.memory_limit.is_some() || placement::pipeline(job).is_some()
    }

    /// The plan of the decode step. It needs no data.
    pub fn plan(&self, job: &Job, config: Config, dtype: DType) -> Result<Plan> {
        let (model, state) = (job.create(|| Model::new(config, dtype)), self.state(job, &config, dtype));
        let (model, mut state) = match self.memory_limit {
            Some(_) => (model.unplaced()?, state.unplaced()?),
            None => (
                placement::weights(job, &config, model).shapes()?,
                placement::state(job, &config, state).shapes()?,
            ),
        };
        Ok(self.step(job).plan(&model, &mut state, 0)?)
    }

    pub(super) fn state<'a>(
        &self,
        job: &Job,
        config: &Config,
        dtype: DType,
    ) -> shardstep::Create<'a, State<Array>> {
        job.create(|| State::new(config, self.rows, self.capacity, dtype))
    }

    pub(super) fn step(&self, job: &Job) -> Decode {
        let sampling = self.sampling;
        let step = job
            .step(move |model: &Model, state: &mut State, past: Dim| state.decode(model, sampling, past))
            .names(["model", "state", "past"])
            .size("past", &Size::new("past", 0..self.capacity));
        let step = placement::pipeline(job).into_iter().fold(step, Step::pipeline);
        self.memory_limit.into_iter().fold(step, Step::memory_limit)
    }
}
