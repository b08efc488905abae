//! Training a language model, a batch at a time.

use std::path::Path;

use shardstep::{Array, Checkpoint, DType, Job, Plan, ndarray::Array2};
use shardstep_models::models::{Config, Model, Pretrained};

use crate::{
    Result,
    data::Row,
    step::{Batch, Figures, IGNORED, LossStep, State, Training, TrainingStep},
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
pub enum Origin<'a> {
    /// Random numbers.
    Scratch,
    /// The weights in the folder of a Hugging Face model, or in another run's checkpoint.
    Pretrained(&'a Path),
    /// What [`Trainer::checkpoint`] wrote, which has the optimizer's state too.
    Checkpoint(&'a Path),
}

/// A model and its optimizer's state on a job's mesh. All ranks call its methods together.
pub struct Trainer<'a> {
    job: &'a Job,
    work: Training,
    state: State<Array>,
    train: TrainingStep,
    loss: LossStep,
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
    /// Makes each rank's shards where `plan`, which is that of `work`, has them.
    pub fn new(job: &'a Job, config: &Config, work: Training, plan: &Plan, origin: Origin) -> Result<Self> {
        let whole = || job.create(|| work.new_state(config)).follow(plan, "state");
        let state = match origin {
            Origin::Scratch => whole().init(work.seed)?,
            Origin::Checkpoint(folder) => {
                let checkpoint = job.slowly(|| Checkpoint::open(folder))?;
                whole().rename(|path| stored_name(&checkpoint, path)).load(folder)?
            }
            Origin::Pretrained(folder) => {
                let model = job.create(|| Model::new(config, DType::F32)).follow(plan, "state.model");
                let optimizer = job.create(|| work.new_state(config).map(|state| state.optimizer));
                let model = Pretrained::new(folder, config.clone()).fill(job, model)?;
                State { model, optimizer: optimizer.follow(plan, "state.optimizer").init(0)? }
            }
        };
        Ok(Trainer {
            job,
            state,
            train: work.step(job, &config).follow(plan),
            loss: work.loss_step(job, &config),
            work,
        })
    }

    /// The weights as they are now.
    pub fn model(&self) -> &Model<Array> {
        &self.state.model
    }

    /// Starts a step on a batch, which is the same on all ranks.
    pub fn step(&mut self, rows: &[Row]) -> Result<Started> {
        let Batch { ids, targets } = self.padded(rows, self.work.padded_rows(self.job));
        Ok(Started(self.train.run(&mut self.state, Batch { ids: &ids, targets: &targets })?))
    }

    /// The sum of the losses of any number of rows. Nothing changes.
    pub fn total_loss(&mut self, rows: &[Row]) -> Result<f64> {
        let count = self.work.micro_rows().next().unwrap_or(1);
        let mut sums = Vec::new();
        for rows in rows.chunks(count) {
            let Batch { ids, targets } = self.padded(rows, count);
            sums.push(self.loss.run(&self.state.model, Batch { ids: &ids, targets: &targets })?);
        }
        Ok(sums.iter().map(Array::item::<f64>).sum::<Result<_, _>>()?)
    }

    /// Writes the weights and the optimizer's state to a new folder.
    pub fn checkpoint(&self, folder: &Path, note: &str) -> Result {
        Ok(self.job.checkpoint(folder, &self.state, note)?)
    }

    /// Writes the weights to `folder` in Hugging Face's format. [`Companions`](crate::Companions) make them a model.
    pub fn export(&self, original: &Path, folder: &Path) -> Result {
        Pretrained::new(original, self.model().config().clone()).save(
            self.job,
            self.model(),
            self.model().dtype(),
            folder,
            usize::MAX,
        )
    }

    /// A batch of `count` rows. Padding follows a row's tokens, so it changes nothing about them.
    fn padded(&self, rows: &[Row], count: usize) -> Batch<Array2<i64>> {
        let shifted = |by: usize, padding: i64| {
            Array2::from_shape_fn((count, self.work.length), |(row, at)| {
                rows.get(row).and_then(|row| row.get(at + by)).map_or(padding, |&id| id.into())
            })
        };
        Batch { ids: shifted(0, 0), targets: shifted(1, IGNORED) }
    }
}
