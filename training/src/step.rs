//! The traced functions of training, and their plan from shapes alone.

use shardstep::{DType, Dim, Job, Output, Params, Pipeline, Plan, Step, Tensor, Tree, scan};
use shardstep_models::{
    Optimizer, OptimizerState, Schedule,
    models::{Config, Model},
    nn::{Dispatch, Dropout, Embedding, Experts},
};

use crate::{
    Result,
    axes::{CONTEXT_AXIS, STAGE_AXIS, TENSOR_AXIS, batch_axes},
};

/// Matches the scope of each of a model's layers.
const LAYERS: &str = "layers.*";
/// The target of a position that does not count.
pub(super) const IGNORED: i64 = -100;
/// A pipeline's program has a copy of the model's kernels for each micro-batch.
pub(super) const MOST_MICRO_BATCHES: usize = 256;
const MOST_TOKENS: usize = 1 << 28;

/// All that a training step is compiled for.
#[derive(Clone, Debug)]
pub struct Training {
    /// The rows of a batch, over all ranks and micro-batches.
    pub rows: usize,
    /// The most tokens that are predicted in a row.
    pub length: usize,
    /// Into how many parts a batch is cut. They run one after another, and their gradients add up.
    pub micro_batches: usize,
    /// How many separate chunks of the model each stage of a pipeline has.
    pub interleave: usize,
    /// Whether each layer's activations are computed again in the backward pass, instead of being saved.
    pub recompute: bool,
    /// Whether saved activations may wait in host memory.
    pub offload: bool,
    /// The type that the model computes in. The weights that are updated are `f32`.
    pub dtype: DType,
    /// The share of the embeddings and of each block's outputs that is dropped.
    pub dropout: f64,
    /// For initial weights and dropout.
    pub seed: u64,
    /// Its patterns match the paths of a [`Model`].
    pub optimizer: Optimizer,
    /// The learning rate.
    pub schedule: Schedule,
    /// With a limit on each rank's bytes, the planner places the state. Without, the names of the mesh axes do.
    pub memory_limit: Option<usize>,
    /// Whether the run began as version 1, and so must go on ignoring the config's padding id and jitter.
    pub is_of_version_1: bool,
}

/// What changes in training.
#[derive(Tree)]
pub(super) struct State<T = Tensor> {
    pub model: Model<T>,
    pub optimizer: OptimizerState<Model<T>, T>,
}

/// Each tensor is `[rows, length]`.
#[derive(Tree)]
pub(super) struct Batch<T = Tensor> {
    pub ids: T,
    pub targets: T,
}

/// The numbers that a step reports.
#[derive(Tree)]
pub(super) struct Figures<T = Tensor> {
    pub loss: T,
    pub grad_norm: T,
    pub rate: T,
    pub skipped: T,
}

/// How a batch lies.
struct Splits {
    /// Each dimension that is split, with its mesh axis.
    axes: Vec<(usize, &'static str)>,
    dispatch: Dispatch,
}

pub(super) type TrainingStep = Step<(&'static mut State, Batch), Result<Figures>>;
pub(super) type LossStep = Step<(&'static Model, Batch), Tensor>;

impl Training {
    /// As many as keep a pipeline's bubble below a fifth, as far as each rank of a stage still gets a row of each.
    pub fn usual_micro_batches(job: &Job, rows: usize) -> usize {
        let stages = job.axis_size(STAGE_AXIS).filter(|&stages| stages > 1);
        stages.map_or(1, |stages| (4 * stages).min(rows / sharers(job)).clamp(1, MOST_MICRO_BATCHES))
    }

    /// Finds the mistakes that need no plan.
    pub fn check(&self, job: &Job, config: &Config) -> Result {
        self.check_sizes(job, &config)?;
        Ok(job.create(|| self.new_state(config)).shapes().map(drop)?)
    }

    /// The plan of a step. It needs no data. All ranks call this together.
    pub fn plan(&self, job: &Job, config: &Config) -> Result<Plan> {
        self.check_sizes(job, &config)?;
        let state = job.create(|| self.new_state(config));
        let mut state = match self.memory_limit {
            Some(_) => state.unplaced()?,
            None => config.shard(job, state).shapes()?,
        };
        let zeros = || Tensor::zeros([self.padded_rows(job), self.length], DType::I64);
        let batch = job.create(|| Batch { ids: zeros(), targets: zeros() }).shapes()?;
        Ok(job.slowly(|| self.step(job, &config).plan(&mut state, batch))?.tokens(self.rows * self.length))
    }

    /// The step to run, and its plan. Under a memory limit that is placed by the names of the axes after all, if it then fits
    /// and is no slower than what the planner finds.
    pub fn settled(self, job: &Job, config: &Config) -> Result<(Training, Plan)> {
        let planned = self.plan(job, config);
        let Some(limit) = self.memory_limit else { return Ok((self, planned?)) };
        let named = Training { memory_limit: None, ..self.clone() };
        let is_better = |plan: &Plan| {
            plan.peak() <= limit && !planned.as_ref().is_ok_and(|other| other.cost() < plan.cost())
        };
        match named.plan(job, config).ok().filter(is_better) {
            Some(plan) => Ok((named, plan.within(limit))),
            None => Ok((self, planned?)),
        }
    }

    fn check_sizes(&self, job: &Job, config: &Config) -> Result {
        let &Training { rows, length, micro_batches, .. } = self;
        let problem = match () {
            () if length > config.context => {
                format!("{length} tokens are past the model's context of {}", config.context)
            }
            () if rows.saturating_mul(length) > MOST_TOKENS => {
                format!("a batch may have at most {MOST_TOKENS} tokens")
            }
            () if micro_batches > rows => {
                format!("a batch of {rows} rows has no {micro_batches} micro-batches")
            }
            () if micro_batches > MOST_MICRO_BATCHES => {
                format!("there may be at most {MOST_MICRO_BATCHES} micro-batches")
            }
            () if self.interleave != 1 && job.axis_size(STAGE_AXIS).is_none() => {
                format!("interleaving needs a mesh with the axis `{STAGE_AXIS}`")
            }
            () if self.dtype == DType::F16 => "gradients would underflow in f16: train in bf16 or f32".into(),
            () => return Ok(()),
        };
        Err(problem.into())
    }

    /// The rows of each micro-batch. The first has the most.
    pub(super) fn micro_rows(&self) -> impl Iterator<Item = usize> {
        (0..self.micro_batches).map(|part| (self.rows - part).div_ceil(self.micro_batches))
    }

    pub(super) fn new_state(&self, config: &Config) -> Result<State> {
        let mut model = Model::new(config, DType::F32);
        if self.is_of_version_1 {
            model.visit(|_, table: &mut Embedding| table.padding_id = None);
            model.visit(|_, experts: &mut Experts| experts.jitter = 0.0);
        }
        Ok(State { optimizer: self.optimizer.start(&model)?, model })
    }

    pub(super) fn step(&self, job: &Job, config: &Config) -> TrainingStep {
        let (work, splits, scans) = (self.clone(), self.batch_splits(job, config), self.scans(job));
        let step = job.step(move |state: &mut State, batch: Batch| work.train(state, batch, &splits, scans));
        let step = self.spread(job, step.names(["state", "batch"]));
        let step = if self.recompute { step.recompute(LAYERS) } else { step };
        let step = if self.offload { step.offload() } else { step };
        self.memory_limit.into_iter().fold(step, Step::peak_limit)
    }

    /// The step that adds up the losses of a micro-batch, without dropout.
    pub(super) fn loss_step(&self, job: &Job, config: &Config) -> LossStep {
        let (dtype, splits) = (self.dtype, self.batch_splits(job, config));
        let step = job
            .step(move |model: &Model, batch: Batch| batch.loss(model, dtype, &splits, Dropout::default()));
        self.spread(job, step.names(["model", "batch"]))
    }

    /// `step`, with its layers, its matmuls and its attention split where the mesh has axes for that.
    fn spread<P: Params, R: Output>(&self, job: &Job, step: Step<P, R>) -> Step<P, R> {
        let pipeline =
            job.axis_size(STAGE_AXIS).map(|_| Pipeline::new(STAGE_AXIS).interleave(self.interleave));
        let step = pipeline.into_iter().fold(step, Step::pipeline);
        let keeps_weights = self.memory_limit.is_none() && job.axis_size(TENSOR_AXIS).is_some();
        let step = if keeps_weights { step.keep_sharded(TENSOR_AXIS) } else { step };
        if job.axis_size(CONTEXT_AXIS).is_some() { step.context_parallel(CONTEXT_AXIS) } else { step }
    }

    /// Under a memory limit, how the rows are split is left to the planner.
    fn batch_splits(&self, job: &Job, config: &Config) -> Splits {
        let by_row = if self.memory_limit.is_some() { Vec::new() } else { batch_axes(job) };
        let by_token = job.axis_size(CONTEXT_AXIS).map(|_| (1, CONTEXT_AXIS));
        let axes = Vec::from_iter(by_row.into_iter().map(|axis| (0, axis)).chain(by_token));
        Splits {
            dispatch: self.memory_limit.map_or_else(|| config.dispatch(job, &axes), |_| Dispatch::default()),
            axes,
        }
    }

    /// Whether the micro-batches are the trips of a scan, so that just one is compiled. The batch is then padded at its
    /// end to equal micro-batches, which must not add to the work of the busiest rank.
    fn scans(&self, job: &Job) -> bool {
        let (rows, count, sharers) = (self.rows, self.micro_batches, sharers(job));
        let pads_freely = rows.div_ceil(count).div_ceil(sharers) == (rows / count).div_ceil(sharers);
        // Offload plans its copies within a trip, and so would not use the time in which a pipeline runs the others.
        let offloads_between = self.offload && job.axis_size(STAGE_AXIS).is_some_and(|stages| stages > 1);
        count > 1 && pads_freely && !offloads_between
    }

    /// The rows of the batch that a step takes.
    pub(super) fn padded_rows(&self, job: &Job) -> usize {
        if self.scans(job) { self.rows.next_multiple_of(self.micro_batches) } else { self.rows }
    }

    fn train(&self, state: &mut State, batch: Batch, splits: &Splits, scans: bool) -> Result<Figures> {
        let State { model, optimizer } = state;
        let count = batch.targets.ne(IGNORED).sum(..);
        let part = |(rows, batch): (Tensor, Batch)| {
            let dropout = Dropout::new(self.dropout, self.keys(optimizer.steps, rows));
            let losses = batch.loss(model, self.dtype, splits, dropout);
            (losses, (losses / count).grad(model))
        };
        let whole = (Tensor::arange(batch.ids.dim(0)), batch);
        let (losses, gradients) = if scans {
            let sizes = [self.micro_batches, self.rows.div_ceil(self.micro_batches)].map(Dim::from);
            let parts = whole.map_tensors(|_, rows| rows.reshape([&sizes, &rows.shape()[1..]].concat()));
            let nothing = (Tensor::zeros((), DType::F32), model.map_tensors(|_, weight| weight.zeros_like()));
            scan(nothing, &parts, |total, own| (add(&total, &part(own)), ())).0
        } else {
            let starts =
                self.micro_rows().scan(0, |end, count| Some((std::mem::replace(end, *end + count), count)));
            let parts =
                starts.map(|(start, count)| part(whole.map_tensors(|_, rows| rows.narrow(0, start, count))));
            parts.reduce(|total, part| add(&total, &part)).ok_or("there is no micro-batch")?
        };
        let rate = self.schedule.rate(optimizer.steps);
        let update = optimizer.update(model, &gradients, rate)?;
        Ok(Figures { loss: losses / count, grad_norm: update.grad_norm, rate, skipped: update.skipped })
    }

    /// The dropout keys of `rows` of the batch. Odd factors with well-mixed bits keep them far apart.
    fn keys(&self, steps: Tensor, rows: Tensor) -> Tensor {
        let seed = self.seed.wrapping_mul(0xd6e8_feb8_6659_fd93) as i64;
        steps * 0x2545_f491_4f6c_dd1d_i64 + rows * 0x5851_f42d_4c95_7f2d_i64 + seed
    }
}

/// How many ranks share the rows of a micro-batch.
pub(super) fn sharers(job: &Job) -> usize {
    batch_axes(job).into_iter().filter_map(|axis| job.axis_size(axis)).product()
}

fn add<P: Tree>(a: &P, b: &P) -> P {
    a.zip_tensors(b, |_, a, b| a + b)
}

impl Batch {
    /// The sum of the losses, with the batch laid out as `splits` say.
    fn loss(&self, model: &Model, dtype: DType, splits: &Splits, dropout: Dropout) -> Tensor {
        let split =
            |x: Tensor| splits.axes.iter().fold(x, |x, &(dim, axis)| x.keep_sharded(dim as isize, axis));
        let model = model.cast(dtype);
        model
            .pass(split(self.ids))
            .dropout(dropout)
            .dispatch(splits.dispatch.clone())
            .logits()
            .cross_entropy(split(self.targets), Some(IGNORED))
            .sum(..)
    }
}
