//! The traced functions of training, and their plan from shapes alone.

use shardstep::{
    Create, DType, Data, Dim, Job, Output, Params, Pipeline, Plan, Size, Step, Tensor, Tree, scan,
};
use shardstep_models::{
    Optimizer, Schedule,
    models::{Config, Model},
    nn::{Dropout, Embedding, Experts},
};

use crate::{
    Result,
    axes::{CONTEXT_AXIS, STAGE_AXIS, TENSOR_AXIS},
    batch::{Batch, IGNORED, Layout, Splits},
    weights::{Base, State, Trained},
};

/// Matches the scope of each of a model's layers.
const LAYERS: &str = "layers.*";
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
    /// How the rows lie in its tensors.
    pub layout: Layout,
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
    /// The type of the frozen weights, if the config has an adapter.
    pub base_dtype: DType,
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

/// The numbers that a step reports.
#[derive(Tree)]
pub(super) struct Figures<T = Tensor> {
    pub loss: T,
    pub grad_norm: T,
    pub rate: T,
    pub skipped: T,
}

/// Its last parameter is each expert's share of the choices, where several micro-batches have a balancing loss.
pub(super) type TrainingStep =
    Step<(&'static Base, &'static mut State, Batch, Option<Tensor>), Result<Figures>>;
pub(super) type LossStep = Step<(&'static Base, &'static Trained, Batch), Result<Tensor>>;
pub(super) type ChoiceStep = Step<(&'static Base, &'static State, Batch), Result<Tensor>>;

impl Training {
    /// Finds the mistakes that need no plan.
    pub fn check(&self, job: &Job, config: &Config) -> Result {
        self.check_step(job, config)?;
        Ok(job.create(|| self.new_state(config)).shapes().map(drop)?)
    }

    /// The plan of a step. It needs no data. All ranks call this together.
    pub fn plan(&self, job: &Job, config: &Config) -> Result<Plan> {
        self.check_step(job, config)?;
        let base = self.unplanned(job, config, job.create(|| self.blank_base(config)))?;
        let mut state = self.unplanned(job, config, job.create(|| self.new_state(config)))?;
        let batch = self.largest_batch(job, config, self.lines(job))?;
        let shares = self
            .counts_choices(job, config)
            .map(|experts| job.create(|| Tensor::zeros([experts], DType::F32)).shapes());
        let shares = shares.transpose()?;
        Ok(job
            .slowly(|| self.step(job, config).plan(&base, &mut state, batch, shares))?
            .tokens(self.rows * self.length))
    }

    /// Arrays without data, which lie by the names of the axes, or under a memory limit as a plan will decide.
    pub(super) fn unplanned<D: Data>(&self, job: &Job, config: &Config, tree: Create<D>) -> Result<D> {
        Ok(if self.memory_limit.is_some() { tree.unplaced() } else { config.shard(job, tree).shapes() }?)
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

    fn check_step(&self, job: &Job, config: &Config) -> Result {
        if self.dtype == DType::F16 {
            return Err("gradients would underflow in f16: train in bf16 or f32".into());
        }
        self.check_sizes(job, config)
    }

    /// Finds the mistakes in the sizes of a batch.
    pub fn check_sizes(&self, job: &Job, config: &Config) -> Result {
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
            () => return Ok(()),
        };
        Err(problem.into())
    }

    pub(super) fn blank_base(&self, config: &Config) -> Base {
        config.has_adapter().then(|| Model::blank(&config.base(), self.base_dtype))
    }

    pub(super) fn new_state(&self, config: &Config) -> Result<State> {
        let model = if config.has_adapter() {
            Trained::Adapter { lora: config.lora() }
        } else {
            let mut model = Model::new(config, DType::F32);
            if self.is_of_version_1 {
                model.visit(|_, table: &mut Embedding| table.padding_id = None);
                model.visit(|_, experts: &mut Experts| experts.jitter = 0.0);
            }
            Trained::Whole { model }
        };
        Ok(State { optimizer: self.optimizer.start(&model)?, model })
    }

    pub(super) fn step(&self, job: &Job, config: &Config) -> TrainingStep {
        let (work, splits) = (self.clone(), self.batch_splits(job, config));
        let (parts, balancing) =
            (Parts { lines: self.micro_lines(job), are_scanned: self.scans(job) }, self.balancing(config));
        let step = job.step(move |base: &Base, state: &mut State, batch: Batch, shares: Option<Tensor>| {
            let model = |trained: &Trained| trained.model(base, work.dtype);
            work.train(state, &model, batch, (&splits, &parts), balancing.map(|weight| (weight, shares)))
        });
        let step = self.spread(job, config, step.names(["base", "state", "batch", "shares"]));
        let step = if self.recompute { step.recompute(LAYERS) } else { step };
        let step = if self.offload { step.offload() } else { step };
        self.memory_limit.into_iter().fold(step, Step::peak_limit)
    }

    /// The step that adds up the cross-entropy of a micro-batch, without dropout.
    pub(super) fn loss_step(&self, job: &Job, config: &Config) -> LossStep {
        let (dtype, splits) = (self.dtype, self.batch_splits(job, config));
        let step = job.step(move |base: &Base, model: &Trained, batch: Batch| -> Result<Tensor> {
            Ok(batch.pass(&model.model(base, dtype)?, &splits, Dropout::default()).losses)
        });
        self.spread(job, config, step.names(["base", "model", "batch"]))
    }

    /// The step that counts how often a micro-batch of the next training step chooses each expert.
    pub(super) fn choice_step(&self, job: &Job, config: &Config) -> ChoiceStep {
        let (work, splits) = (self.clone(), self.batch_splits(job, config));
        let step = job.step(move |base: &Base, state: &State, batch: Batch| -> Result<Tensor> {
            let dropout = work.dropout(state.optimizer.steps, &batch);
            let sums = batch.pass(&state.model.model(base, work.dtype)?, &splits, dropout);
            Ok(sums.loads.ok_or("the model has no balancing loss")?[0])
        });
        self.spread(job, config, step.names(["base", "state", "batch"]))
    }

    /// `step`, with its layers, its matmuls and its attention split where the mesh has axes for that, and with the sizes of
    /// its batch free to vary.
    fn spread<P: Params, R: Output>(&self, job: &Job, config: &Config, mut step: Step<P, R>) -> Step<P, R> {
        if self.layout == Layout::EndToEnd {
            let most = self.line_tokens(job, config);
            for (name, paths) in [("tokens", &<Batch>::BY_TOKEN[..]), ("targets", &<Batch>::BY_TARGET)] {
                let size = Size::new(name, 1..=most).hint(most);
                step = paths.iter().fold(step, |step, path| step.vary(&format!("batch.{path}"), 1, &size));
            }
        }
        let pipeline =
            job.axis_size(STAGE_AXIS).map(|_| Pipeline::new(STAGE_AXIS).interleave(self.interleave));
        let step = pipeline.into_iter().fold(step, Step::pipeline);
        let keeps_weights = self.memory_limit.is_none() && job.axis_size(TENSOR_AXIS).is_some();
        let step = if keeps_weights { step.keep_sharded(TENSOR_AXIS) } else { step };
        if job.axis_size(CONTEXT_AXIS).is_some() { step.context_parallel(CONTEXT_AXIS) } else { step }
    }

    /// `model` makes the model of the weights that are trained. `balancing` has the weight of that loss, and each expert's
    /// share of the whole batch's choices unless this is its only micro-batch.
    fn train(
        &self,
        state: &mut State,
        model: &dyn Fn(&Trained) -> Result<Model>,
        batch: Batch,
        (splits, parts): (&Splits, &Parts),
        balancing: Option<(f64, Option<Tensor>)>,
    ) -> Result<Figures> {
        let State { model: trained, optimizer } = state;
        let (count, tokens) = (batch.targets.ne(IGNORED).sum(..), batch.weights().sum(..));
        let part = |batch: Batch| {
            let losses = model(trained).map(|model| {
                let sums = batch.pass(&model, splits, self.dropout(optimizer.steps, &batch));
                let Some(((weight, shares), [choices, chances])) = balancing.zip(sums.loads) else {
                    return sums.losses;
                };
                let shares = shares.unwrap_or_else(|| choices / tokens);
                sums.losses + (shares * chances).sum(..) * chances.dim(0) * (weight / tokens * count)
            });
            let losses = losses.unwrap_or_else(|error| Tensor::mistake("train", error.to_string()));
            (losses, (losses / count).grad(trained))
        };
        let (losses, gradients) = if parts.are_scanned {
            let sizes = [parts.lines.len(), parts.lines[0]].map(Dim::from);
            let parts = batch.map_tensors(|_, lines| lines.reshape([&sizes, &lines.shape()[1..]].concat()));
            let nothing =
                (Tensor::zeros((), DType::F32), trained.map_tensors(|_, weight| weight.zeros_like()));
            scan(nothing, &parts, |total, own| (add(&total, &part(own)), ())).0
        } else {
            let starts =
                parts.lines.iter().scan(0, |end, &count| Some((std::mem::replace(end, *end + count), count)));
            let parts = starts
                .map(|(start, count)| part(batch.map_tensors(|_, lines| lines.narrow(0, start, count))));
            parts.reduce(|total, part| add(&total, &part)).ok_or("there is no micro-batch")?
        };
        let rate = self.schedule.rate(optimizer.steps);
        let update = optimizer.update(trained, &gradients, rate)?;
        Ok(Figures { loss: losses / count, grad_norm: update.grad_norm, rate, skipped: update.skipped })
    }

    /// Odd factors with well-mixed bits keep its keys far apart.
    fn dropout(&self, steps: Tensor, batch: &Batch) -> Dropout {
        let seed = self.seed.wrapping_mul(0xd6e8_feb8_6659_fd93) as i64;
        let keys = steps * 0x2545_f491_4f6c_dd1d_i64 + batch.serials * 0x5851_f42d_4c95_7f2d_i64 + seed;
        Dropout::new(self.dropout, keys)
    }
}

/// The micro-batches of a step.
struct Parts {
    lines: Vec<usize>,
    are_scanned: bool,
}

fn add<P: Tree>(a: &P, b: &P) -> P {
    a.zip_tensors(b, |_, a, b| a + b)
}
