//! The loss of a model on some rows, without training.

use shardstep::{Array, Job, Step};
use shardstep_models::models::{Config, Model, Pretrained};

use crate::{
    Result,
    batch::Layout,
    data::Row,
    step::{LossStep, Training},
    weights::{Base, Trained},
};

/// A model on a job's mesh. All ranks call its methods together.
pub struct Evaluator<'a> {
    job: &'a Job,
    config: Config,
    work: Training,
    model: Trained<Array>,
    step: LossStep,
}

impl<'a> Evaluator<'a> {
    /// Loads `source` in the type of `work`, for its batches and within its memory limit.
    pub fn new(job: &'a Job, source: &Pretrained, work: Training) -> Result<Self> {
        let config = source.config.clone();
        work.check_sizes(job, &config)?;
        let blank = || job.create(|| Model::blank(&config, work.dtype));
        let step = work.memory_limit.into_iter().fold(work.loss_step(job, &config), Step::peak_limit);
        let shapes = Trained::Whole { model: work.unplanned(job, &config, blank())? };
        let batch = work.largest_batch(job, &config, work.micro_lines(job)[0])?;
        let plan = job.slowly(|| step.plan(&Base::<Array>::None, &shapes, batch))?;
        let model = Trained::Whole { model: source.fill(job, blank().follow(&plan, "model"))? };
        Ok(Evaluator { job, config, work, model, step: step.follow(&plan) })
    }

    /// The sum of the cross-entropy of any number of rows.
    pub fn total_loss(&mut self, rows: &[Row]) -> Result<f64> {
        total_loss(self.job, (&self.work, &self.config), &mut self.step, (&None, &self.model), rows)
    }
}

/// Takes the `rows` a micro-batch at a time.
pub(super) fn total_loss(
    job: &Job,
    (work, config): (&Training, &Config),
    step: &mut LossStep,
    (base, model): (&Base<Array>, &Trained<Array>),
    rows: &[Row],
) -> Result<f64> {
    let lines = work.micro_lines(job)[0];
    let each = if work.layout == Layout::Padded { 1 } else { work.rows.div_ceil(work.lines(job)) };
    let start = |rows| step.run(base, model, work.batch(config, rows, lines).map(|own| own));
    let sums = rows.chunks(lines * each).map(start).collect::<Result<Vec<_>, _>>()?;
    Ok(sums.iter().map(Array::item::<f64>).sum::<Result<_, _>>()?)
}
