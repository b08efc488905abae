//! How a batch is cut into lines and micro-batches on a mesh.

use shardstep::{Array, DType, Job, Tensor, ndarray::Array2};
use shardstep_models::{models::Config, nn::Dispatch};

use crate::{
    Result,
    axes::{CONTEXT_AXIS, STAGE_AXIS, batch_axes},
    batch::{Batch, Layout, Splits},
    data::Row,
    step::{MOST_MICRO_BATCHES, Training},
};

impl Training {
    /// As many as keep a pipeline's bubble below a fifth, as far as each rank of a stage still gets a row of each.
    pub fn usual_micro_batches(job: &Job, rows: usize) -> usize {
        let stages = job.axis_size(STAGE_AXIS).filter(|&stages| stages > 1);
        stages.map_or(1, |stages| (4 * stages).min(rows / sharers(job)).clamp(1, MOST_MICRO_BATCHES))
    }

    /// One without data, with so many `lines`.
    pub(super) fn largest_batch(&self, job: &Job, config: &Config, lines: usize) -> Result<Batch<Array>> {
        let (empty, tokens) = (self.batch(config, &[], 0), self.line_tokens(job, config));
        let length = |own: &Array2<i64>| if self.layout == Layout::Padded { own.ncols() } else { tokens };
        Ok(job.create(|| empty.map(|own| Tensor::zeros([lines, length(own)], DType::I64))).shapes()?)
    }

    /// `rows` in so many `lines`. A balancing loss also counts each document's last token.
    pub(super) fn batch(&self, config: &Config, rows: &[Row], lines: usize) -> Batch<Array2<i64>> {
        match self.layout {
            Layout::Padded => Batch::padded(rows, lines, self.row_tokens(config)),
            Layout::EndToEnd => Batch::end_to_end(rows, lines, self.balancing(config).is_some()),
        }
    }

    /// The weight of the balancing loss, if there is one.
    pub(super) fn balancing(&self, config: &Config) -> Option<f64> {
        config.balancing_loss().filter(|_| !self.is_of_version_1)
    }

    /// The number of experts, if their choices must be counted before the first micro-batch has its gradient.
    pub(super) fn counts_choices(&self, job: &Job, config: &Config) -> Option<usize> {
        self.balancing(config).and(config.experts()).filter(|_| self.micro_lines(job).len() > 1)
    }

    /// The most tokens of a row that the model reads.
    fn row_tokens(&self, config: &Config) -> usize {
        self.length + usize::from(self.balancing(config).is_some())
    }

    /// The most that a line has where the rows lie end to end.
    pub(super) fn line_tokens(&self, job: &Job, config: &Config) -> usize {
        self.rows.div_ceil(self.lines(job)) * self.row_tokens(config)
    }

    /// The lines of each micro-batch. The first has the most.
    pub(super) fn micro_lines(&self, job: &Job) -> Vec<usize> {
        let (rows, count) = (self.rows, self.micro_batches);
        let most = rows.div_ceil(count);
        if self.layout == Layout::Padded {
            let own = |part: usize| if self.scans(job) { most } else { (rows - part).div_ceil(count) };
            return (0..count).map(own).collect();
        }
        // Under a memory limit, the planner may split the lines over any axis.
        let others: usize =
            [STAGE_AXIS, CONTEXT_AXIS].iter().filter_map(|axis| job.axis_size(axis)).product();
        let lines = most.min(if self.memory_limit.is_some() { job.ranks() / others } else { sharers(job) });
        // All have one size, so there are only as many as that size needs.
        vec![lines; rows.div_ceil(lines * most.div_ceil(lines))]
    }

    /// The lines of the batch that a step takes.
    pub(super) fn lines(&self, job: &Job) -> usize {
        self.micro_lines(job).iter().sum()
    }

    /// Under a memory limit, how the rows are split is left to the planner.
    pub(super) fn batch_splits(&self, job: &Job, config: &Config) -> Splits {
        let by_row = if self.memory_limit.is_some() { Vec::new() } else { batch_axes(job) };
        let by_token = job.axis_size(CONTEXT_AXIS).map(|_| (1, CONTEXT_AXIS));
        let axes = Vec::from_iter(by_row.into_iter().map(|axis| (0, axis)).chain(by_token));
        Splits {
            dispatch: self.memory_limit.map_or_else(|| config.dispatch(job, &axes), |_| Dispatch::default()),
            axes,
        }
    }

    /// Whether the micro-batches are the trips of a scan, so that just one is compiled. Padded rows then get further
    /// ones, to make the micro-batches equal, which must not add to the work of the busiest rank.
    pub(super) fn scans(&self, job: &Job) -> bool {
        let (rows, count, sharers) = (self.rows, self.micro_batches, sharers(job));
        let pads_freely = rows.div_ceil(count).div_ceil(sharers) == (rows / count).div_ceil(sharers);
        // Offload plans its copies within a trip, and so would not use the time in which a pipeline runs the others.
        let offloads_between = self.offload && job.axis_size(STAGE_AXIS).is_some_and(|stages| stages > 1);
        let are_several = if self.layout == Layout::Padded {
            count > 1 && pads_freely
        } else {
            self.micro_lines(job).len() > 1
        };
        are_several && !offloads_between
    }
}

/// How many ranks share the rows of a micro-batch.
pub(super) fn sharers(job: &Job) -> usize {
    batch_axes(job).into_iter().filter_map(|axis| job.axis_size(axis)).product()
}
