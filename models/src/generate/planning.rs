//! What the two steps of generation are compiled for, and their plans.

use shardstep::{
    Array, Create, DType, Dim, Job, Plan, Size, Step, Tensor,
    ndarray::{Array1, Array2},
};

use super::{
    request::Request,
    sampling::Sampling,
    state::{Rows, Settings, State},
};
use crate::{Result, config::Config, model::Model, placement};

pub(super) type Decode = Step<(&'static Model, &'static mut State, Dim), Tensor>;
pub(super) type Prefill = Step<(&'static Model, &'static mut State, Tensor, Rows, Dim), Tensor>;

/// Prompts are read in chunks of about this many tokens over all rows, which bounds the scratch memory.
const CHUNK_TOKENS: usize = 4096;

#[derive(Clone, PartialEq)]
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
    pub fn of(request: &Request, config: &Config, dtype: DType, memory_limit: Option<usize>) -> Result<Self> {
        let batches = request.batches(config)?;
        // No step reads the last token.
        let capacity =
            batches.iter().map(|batch| batch.length + batch.steps.saturating_sub(1)).max().unwrap_or(1);
        let (rows, longest) =
            (batches[0].prompts.len(), batches.iter().map(|batch| batch.length).max().unwrap_or(1));
        let longest = config.long_past().filter(|&length| length < capacity).map_or(longest, |_| capacity);
        Ok(Workload {
            config: config.clone(),
            dtype,
            rows,
            longest,
            capacity,
            sampling: request.sampling()?,
            memory_limit,
        })
    }

    /// Greedy decoding of so many `rows`, whose prompts may take all of their `length`.
    pub fn of_shape(
        config: &Config,
        dtype: DType,
        [rows, length]: [usize; 2],
        memory_limit: Option<usize>,
    ) -> Self {
        Workload {
            config: config.clone(),
            dtype,
            rows,
            longest: length,
            capacity: length,
            sampling: Sampling::default(),
            memory_limit,
        }
    }

    /// Whether steps for this one also serve `other`.
    pub fn covers(&self, other: &Workload) -> bool {
        let &Workload { rows, longest, capacity, .. } = other;
        Workload { rows, longest, capacity, ..self.clone() } == *other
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
    ///
    /// Under a memory limit they lie by the names of the axes after all, if that fits and is no slower than what the planner finds.
    pub fn plan(&self, job: &Job) -> Result<Plan> {
        let model = || job.create(|| Model::blank(&self.config, self.dtype));
        let named = || -> Result<Plan> {
            let mut state = placement::state(job, &self.config, self.rows, self.state(job)).shapes()?;
            Ok(self.unlimited_step(job).plan(&self.config.shard(job, model()).shapes()?, &mut state, 0)?)
        };
        let Some(limit) = self.memory_limit else { return named() };
        let planned = self.plan_for(job, &model().unplaced()?);
        let is_better = |plan: &Plan| {
            plan.peak() <= limit && !planned.as_ref().is_ok_and(|other| other.cost() < plan.cost())
        };
        named().ok().filter(is_better).map_or(planned, |plan| Ok(plan.within(limit)))
    }

    /// The plan of the decode step, and that of reading a chunk of the prompts with all where the first has it.
    pub fn plans(&self, job: &Job) -> Result<[Plan; 2]> {
        let decode = self.plan(job)?;
        let model =
            job.create(|| Model::blank(&self.config, self.dtype)).follow(&decode, "model").shapes()?;
        let mut state = self.state(job).follow(&decode, "state").shapes()?;
        let (chunk, prefill) = self.chunk(job, &model, &mut state)?;
        let prefill = prefill.map_or_else(|| self.plan_prefill(job, &model, &mut state, chunk), Ok)?;
        Ok([decode.tokens(self.rows), prefill.tokens(self.rows * chunk)])
    }

    /// How many tokens of each prompt are read at a time. Under a memory limit, chunks shrink until reading one fits, and
    /// the plan that showed this comes too.
    pub fn chunk(
        &self,
        job: &Job,
        model: &Model<Array>,
        state: &mut State<Array>,
    ) -> Result<(usize, Option<Plan>)> {
        let mut chunk = self.longest.min(CHUNK_TOKENS / self.rows).max(1);
        while let Some(limit) = self.memory_limit
            && chunk > 1
        {
            let plan = self.plan_prefill(job, model, state, chunk)?;
            if plan.peak() <= limit {
                return Ok((chunk, Some(plan)));
            }
            chunk /= 2;
        }
        Ok((chunk, None))
    }

    fn plan_prefill(
        &self,
        job: &Job,
        model: &Model<Array>,
        state: &mut State<Array>,
        chunk: usize,
    ) -> Result<Plan> {
        let (ids, row) = (Array2::<i64>::zeros((self.rows, 1)), Array1::<i64>::zeros(self.rows));
        Ok(self.prefill(job, chunk).plan(
            model,
            state,
            &ids,
            Rows { padding: &row, key: &row, length: &row },
            0,
        )?)
    }

    /// The step that reads up to `chunk` tokens of each prompt. Its usual chunk is the middle one of the longest prompt.
    pub fn prefill(&self, job: &Job, chunk: usize) -> Prefill {
        let settings = self.settings(job);
        let step = job
            .step(move |model: &Model, state: &mut State, ids: Tensor, rows: Rows, past: Dim| {
                state.prefill(model, &settings, ids, rows, past)
            })
            .names(["model", "state", "ids", "rows", "past"])
            .vary("ids", 1, &Size::new("tokens", 1..=chunk).hint(chunk))
            .size("past", &Size::new("past", 0..self.longest).hint((self.longest - chunk) / 2));
        placement::pipeline(job).into_iter().fold(step, Step::pipeline)
    }

    /// The plan of the decode step for weights that lie as those of `model` do.
    pub fn plan_for(&self, job: &Job, model: &Model<Array>) -> Result<Plan> {
        let mut state = match self.memory_limit {
            Some(_) => self.state(job).unplaced()?,
            None => placement::state(job, &self.config, self.rows, self.state(job)).shapes()?,
        };
        Ok(self.step(job).plan(model, &mut state, 0)?)
    }

    fn settings(&self, job: &Job) -> Settings {
        let dispatch =
            self.memory_limit.is_none().then(|| placement::prompt_dispatch(job, &self.config, self.rows));
        Settings { sampling: self.sampling, dispatch: dispatch.unwrap_or_default() }
    }

    pub fn state<'a>(&self, job: &Job) -> Create<'a, State<Array>> {
        job.create(|| State::new(&self.config, self.rows, self.capacity, self.dtype))
    }

    pub fn step(&self, job: &Job) -> Decode {
        self.memory_limit.into_iter().fold(self.unlimited_step(job), Step::peak_limit)
    }

    fn unlimited_step(&self, job: &Job) -> Decode {
        let settings = self.settings(job);
        let step = job
            .step(move |model: &Model, state: &mut State, past: Dim| state.decode(model, &settings, past))
            .names(["model", "state", "past"])
            .size("past", &Size::new("past", 0..self.capacity));
        placement::pipeline(job).into_iter().fold(step, Step::pipeline)
    }
}
