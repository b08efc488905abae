//! Training a language model, a batch at a time.

use std::path::Path;

use shardstep::{
    Array, Checkpoint, DType, Job, Plan,
    ndarray::{Array1, s},
};
use shardstep_models::models::{Config, Model, Pretrained};

use crate::{
    Result,
    data::Row,
    evaluator::total_loss,
    step::{ChoiceStep, Figures, LossStep, Training, TrainingStep},
    weights::{Base, State, Trained},
};

/// The copies of the model in the state, by the start of their paths.
const MODELS: [&str; 3] = ["model.", "optimizer.first.", "optimizer.second."];

/// Whether the model in a checkpoint of training has a head apart from its embedding.
pub fn has_head(checkpoint: &Checkpoint) -> bool {
    checkpoint.shape("model.lm_head.weight").is_some()
}

/// The name in `checkpoint` of the state's tensor at `path`. Version 1 has `decoder` before all of a model but its head.
fn stored_name(checkpoint: &Checkpoint, path: &str) -> String {
    let old = MODELS.iter().find_map(|start| Some(format!("{start}decoder.{}", path.strip_prefix(start)?)));
    old.filter(|old| checkpoint.shape(old).is_some()).unwrap_or_else(|| path.into())
}

/// Where the weights of a run come from.
#[derive(Clone, Copy, Debug)]
pub struct Origin<'a> {
    /// Whether the model's are random numbers, and not those in its files.
    pub is_random: bool,
    /// What [`Trainer::checkpoint`] wrote, which has all that is trained and the optimizer's state.
    pub checkpoint: Option<&'a Path>,
}

impl Origin<'_> {
    /// The files of the model.
    pub const FILES: Self = Origin { is_random: false, checkpoint: None };
    /// Random numbers.
    pub const RANDOM: Self = Origin { is_random: true, checkpoint: None };
}

/// A model and its optimizer's state on a job's mesh. All ranks call its methods together.
pub struct Trainer<'a> {
    job: &'a Job,
    source: Pretrained,
    work: Training,
    base: Base<Array>,
    state: State<Array>,
    train: TrainingStep,
    loss: LossStep,
    choices: ChoiceStep,
}

/// A step that has been started.
pub struct Started(Figures<Array>);

/// How a step went.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The mean over the batch's targets, before the update.
    pub loss: f32,
    /// Before clipping.
    pub grad_norm: f32,
    /// The learning rate.
    pub rate: f64,
    /// Whether the update was left out, as a gradient was not finite.
    pub skipped: bool,
}

impl Started {
    /// Waits for the step, but not for later ones.
    pub fn finish(self) -> Result<Progress> {
        let Figures { loss, grad_norm, rate, skipped } = self.0;
        Ok(Progress {
            loss: loss.item()?,
            grad_norm: grad_norm.item()?,
            rate: rate.item()?,
            skipped: skipped.item()?,
        })
    }
}

impl<'a> Trainer<'a> {
    /// Makes each rank's shards where `plan`, which is that of `work`, has them. If `source` has an adapter, only that is trained.
    pub fn new(
        job: &'a Job,
        source: &Pretrained,
        work: Training,
        plan: &Plan,
        origin: Origin,
    ) -> Result<Self> {
        let (config, frozen) = (&source.config, source.base());
        let new_base = |new: fn(&Config, DType) -> Model| {
            job.create(|| new(&frozen.config, work.base_dtype)).follow(plan, "base")
        };
        let base = match (config.has_adapter(), origin.is_random) {
            (false, _) => None,
            (true, true) => Some(new_base(Model::new).init(work.seed)?),
            (true, false) => Some(frozen.fill(job, new_base(Model::blank))?),
        };
        let whole = || job.create(|| work.new_state(config)).follow(plan, "state");
        let with_optimizer = |model| -> Result<State<Array>> {
            let optimizer = job.create(|| work.new_state(config).map(|state| state.optimizer));
            Ok(State { model, optimizer: optimizer.follow(plan, "state.optimizer").init(0)? })
        };
        let state = match origin.checkpoint {
            Some(folder) => {
                let checkpoint = job.slowly(|| Checkpoint::open(folder))?;
                whole().rename(|path| stored_name(&checkpoint, path)).load(folder)?
            }
            None if config.has_adapter() => {
                let lora = job.create(|| config.lora()).follow(plan, "state.model");
                with_optimizer(Trained::Adapter { lora: source.fill_adapter(lora, work.seed)? })?
            }
            None if origin.is_random => whole().init(work.seed)?,
            None => {
                let model = job.create(|| Model::blank(config, DType::F32)).follow(plan, "state.model");
                with_optimizer(Trained::Whole { model: source.fill(job, model)? })?
            }
        };
        Ok(Trainer {
            job,
            source: source.clone(),
            base,
            state,
            train: work.step(job, config).follow(plan),
            loss: work.loss_step(job, config),
            choices: work.choice_step(job, config),
            work,
        })
    }

    /// The weights as they are now, unless only an adapter is trained.
    pub fn model(&self) -> Option<&Model<Array>> {
        match &self.state.model {
            Trained::Whole { model } => Some(model),
            Trained::Adapter { .. } => None,
        }
    }

    /// Starts a step on a batch, which is the same on all ranks.
    pub fn step(&mut self, rows: &[Row]) -> Result<Started> {
        let (job, config) = (self.job, &self.source.config);
        let batch = self.work.batch(config, rows, self.work.lines(job));
        let mut shares = self.work.counts_choices(job, config).map(Array1::<f32>::zeros);
        if let Some(shares) = &mut shares {
            let (tokens, mut start) = (rows.iter().map(Vec::len).sum::<usize>() as f32, 0);
            for lines in self.work.micro_lines(job) {
                let part = batch.map(|all| all.slice(s![start..start + lines, ..]).to_owned());
                let choices = self.choices.run(&self.base, &self.state, part.map(|own| own))?;
                (*shares, start) =
                    (&*shares + &Array1::from_iter(choices.gather::<f32>()?) / tokens, start + lines);
            }
        }
        Ok(Started(self.train.run(&self.base, &mut self.state, batch.map(|own| own), shares.as_ref())?))
    }

    /// The sum of the cross-entropy of any number of rows. Nothing changes.
    pub fn total_loss(&mut self, rows: &[Row]) -> Result<f64> {
        total_loss(
            self.job,
            (&self.work, &self.source.config),
            &mut self.loss,
            (&self.base, &self.state.model),
            rows,
        )
    }

    /// Writes what is trained and the optimizer's state to a new folder. An adapter also lies there as peft stores it.
    pub fn checkpoint(&self, folder: &Path, note: &str) -> Result {
        self.job.checkpoint(folder, &self.state, note)?;
        if self.base.is_some() { self.export(folder) } else { Ok(()) }
    }

    /// Writes what is trained to `folder`, as transformers or peft store it. [`Companions`](crate::Companions) complete it.
    pub fn export(&self, folder: &Path) -> Result {
        match &self.state.model {
            Trained::Whole { model } => self.source.save(self.job, model, model.dtype(), folder, usize::MAX),
            Trained::Adapter { lora } => self.source.config.save_adapter(self.job, lora, folder),
        }
    }
}
