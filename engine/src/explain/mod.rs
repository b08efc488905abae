//! A plan as people and programs read it: as text, as JSON and as a page.

mod describe;
mod fold;
mod html;
pub(crate) mod kernels;
pub(crate) mod memory;
mod pipeline;
mod summary;
mod text;
mod units;

use serde::Serialize;

use self::{
    fold::{grouped, pattern},
    kernels::KernelRow,
    memory::MemoryReport,
    pipeline::PipelineReport,
    units::seconds_text,
};
use crate::cost::timeline::TimeSpent;

/// All that is told of a plan. Its fields are those of the JSON form, which `docs/planning.md` describes.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Report {
    pub gpu: GpuRow,
    /// Whether the memory is within the limit, or else within the GPU's.
    pub fits: bool,
    pub seconds: f64,
    pub tokens_per_second: Option<f64>,
    pub time: TimeSpent,
    pub other_steps: Vec<StepRow>,
    pub candidates: Vec<CandidateRow>,
    pub intervals: Vec<IntervalRow>,
    pub mesh: Vec<AxisRow>,
    pub sizes: Vec<SizeRow>,
    pub inputs: Vec<TensorRow>,
    pub collectives: Vec<CollectiveRow>,
    pub kernels: Vec<KernelRow>,
    pub outputs: Vec<TensorRow>,
    /// That of the stage which needs most.
    pub memory: MemoryReport,
    pub pipeline: Option<PipelineReport>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct AxisRow {
    pub name: String,
    pub size: usize,
    pub latency_seconds: f64,
    pub bytes_per_second: f64,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct SizeRow {
    pub name: String,
    pub min: usize,
    pub max: usize,
    pub hint: Option<usize>,
    pub priced_at: usize,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct TensorRow {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<String>,
    pub placement: String,
    /// The axes that cut each dimension, outermost first.
    pub splits: Vec<Vec<String>>,
    pub shard_bytes: usize,
    pub planned: bool,
    pub updates: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct CollectiveRow {
    pub kind: &'static str,
    pub axes: Vec<String>,
    pub tensor: String,
    pub from: String,
    pub to: String,
    /// What the busiest rank passes in, as a function of the sizes.
    pub bytes: String,
    /// How often it runs, which is more than once in a loop.
    pub times: u128,
    /// What it sends or receives at the priced sizes. This and the seconds count all those times.
    pub moved_bytes: u128,
    pub seconds: f64,
    pub source: String,
    pub scope: String,
    pub moves_input: Option<String>,
    pub runner_up: Option<Rival>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Rival {
    pub source: String,
    pub operands: Vec<String>,
    pub result: String,
    pub extra_seconds: f64,
}

/// The GPU that a plan is priced for.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct GpuRow {
    pub name: &'static str,
    pub memory: usize,
}

/// Another step on the same arguments.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct StepRow {
    pub name: String,
    pub seconds: f64,
    pub tokens_per_second: Option<f64>,
    pub memory: usize,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct CandidateRow {
    pub mesh: String,
    pub settings: String,
    pub seconds: f64,
    pub tokens_per_second: Option<f64>,
    pub memory: usize,
}

/// A part of the sizes' ranges that has a plan of its own.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct IntervalRow {
    pub sizes: Vec<SizeRow>,
    pub seconds: f64,
    /// What its collectives move in all.
    pub moved_bytes: u128,
    pub memory: usize,
}

impl TensorRow {
    fn type_text(&self) -> String {
        format!("{}[{}]", self.dtype, self.shape.join(", "))
    }
}

impl SizeRow {
    fn text(&self) -> String {
        let SizeRow { name, min, max, priced_at, .. } = self;
        format!("{name}: {min} to {max}, priced at {priced_at}")
    }
}

impl CollectiveRow {
    fn runner_up_text(&self) -> String {
        let Some(Rival { source, operands, result, extra_seconds }) = &self.runner_up else {
            return "none, as both ends are fixed".into();
        };
        let operands: String = operands.iter().map(|layout| format!("({layout}) ")).collect();
        format!("{source} as {operands}-> ({result}), {} more", seconds_text(*extra_seconds))
    }
}

impl Report {
    /// Each collective, with the number of those that differ from it only in their layer.
    fn folded_collectives(&self) -> Vec<(&CollectiveRow, usize)> {
        grouped(&self.collectives, |own| {
            let paths =
                [Some(&own.scope), own.moves_input.as_ref()].map(|path| path.map(|path| pattern(path)));
            (own.kind, &own.axes, &own.bytes, own.times, &own.source, paths)
        })
    }
}
