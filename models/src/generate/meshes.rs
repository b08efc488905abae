//! The meshes on which a model may generate, and a rough guess of how each would do.

use std::time::Duration;

use shardstep::{Array, Candidate, DType, Data, Job};

use super::{request::Limits, workload::Workload};
use crate::{Result, config::Config, model::Model};

/// The axes that talk most come last, where their ranks share a host.
const AXES: [&str; 5] = ["pp", "dp", "fsdp", "ep", "tp"];
/// Starting a layer's kernels takes about this long, however little they read.
const LAYER_SECONDS: f64 = 15e-6;
const BYTES_A_SECOND: f64 = 3e12;

/// The bytes of a whole workload.
#[derive(Clone, Copy)]
struct Sizes {
    dense: f64,
    experts: f64,
    cache: f64,
}

fn whole_bytes(arrays: Vec<(String, &Array)>) -> f64 {
    arrays.iter().map(|(_, array)| array.bytes() as f64).sum()
}

/// The meshes that fit, the quickest to decode first.
pub(super) fn fastest(
    job: &Job,
    limits: &Limits,
    config: &Config,
    dtype: DType,
    memory_limit: Option<usize>,
) -> Result<Vec<Candidate>> {
    let work = |job: &Job| Workload::of(job, limits, config, dtype, None);
    let model = job.create(|| Model::blank(config, dtype)).shapes()?;
    let (experts, dense): (Vec<_>, Vec<_>) =
        model.named_arrays().into_iter().partition(|(path, _)| path.contains(".experts."));
    let cache = job.plan_on("tp=1", |job| Ok(whole_bytes(work(job)?.state(job).shapes()?.named_arrays())))?;
    let (sizes, mut candidates) =
        (Sizes { dense: whole_bytes(dense), experts: whole_bytes(experts), cache }, Vec::new());
    for mesh in job.meshes(&AXES) {
        let guess = job.plan_on(&mesh, |job| Ok(work(job)?.guess(job, sizes)))?;
        candidates.extend(guess.map(|(time, memory)| Candidate::new(mesh, ()).guess(time, memory)));
    }
    let plan = |job: &Job, (): &()| {
        work(job)?.plans(job).map(|[decode, prefill]| decode.beside("prefill", &prefill))
    };
    Ok(job.fastest(&candidates, memory_limit, plan)?)
}

impl Workload {
    /// The time of a decode step on the job's mesh and a rank's bytes, unless that mesh is pointless.
    fn guess(&self, job: &Job, Sizes { dense, experts, cache }: Sizes) -> Option<(Duration, usize)> {
        let (config, [pp, dp, fsdp, ep, tp]) =
            (&self.config, AXES.map(|axis| job.axis_size(axis).unwrap_or(1)));
        let [groups, group] = config.layer(config.layers - 1).mixer.heads();
        if pp > config.layers || ep > config.experts().unwrap_or(1) || tp > groups * group {
            return None;
        }
        let rows = self.limits.running.div_ceil(dp * fsdp * ep);
        let weights = (dense + experts / ep as f64) / (tp * fsdp) as f64;
        let cache = cache * rows as f64 / (self.limits.running * tp.min(groups)) as f64;
        let hidden = self.limits.running.div_ceil(dp) * config.width * self.dtype.bytes();
        let talk = [("tp", 4), ("fsdp", 8), ("ep", 2)]
            .map(|(axis, times)| (job.gather_time(axis, hidden) * times).as_secs_f64());
        let layers = config.layers as f64 * (LAYER_SECONDS + talk.iter().sum::<f64>());
        let time = Duration::from_secs_f64((weights + cache) / BYTES_A_SECOND + layers)
            + job.gather_time("pp", hidden);
        Some((time, (((weights + cache) / pp as f64) as usize).saturating_add(job.runtime_memory())))
    }
}
