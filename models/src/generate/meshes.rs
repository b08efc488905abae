//! The meshes on which a model may generate, and a rough guess of how each would do.

use std::time::Duration;

use shardstep::{Array, Candidate, Data, Job};

use super::planning::Workload;
use crate::{Result, model::Model};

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

fn bytes<'a>(arrays: impl Iterator<Item = &'a (String, &'a Array)>) -> f64 {
    arrays.map(|(_, array)| (array.shape().iter().product::<usize>() * array.dtype().bytes()) as f64).sum()
}

impl Workload {
    pub fn meshes(&self, job: &Job) -> Result<Vec<Candidate>> {
        let (model, state) =
            (job.create(|| Model::blank(&self.config, self.dtype)).shapes()?, self.state(job).shapes()?);
        let (experts, dense): (Vec<_>, Vec<_>) =
            model.named_arrays().into_iter().partition(|(path, _)| path.contains(".experts."));
        let sizes = Sizes {
            dense: bytes(dense.iter()),
            experts: bytes(experts.iter()),
            cache: bytes(state.named_arrays().iter()),
        };
        let (work, mut candidates) = (Workload { memory_limit: None, ..self.clone() }, Vec::new());
        for mesh in job.meshes(&AXES) {
            let guess = job.plan_on(&mesh, |job| Ok(work.guess(job, sizes)))?;
            candidates.extend(guess.map(|(time, memory)| Candidate::new(mesh, ()).guess(time, memory)));
        }
        let plan =
            |job: &Job, (): &()| work.plans(job).map(|[decode, prefill]| decode.beside("prefill", &prefill));
        Ok(job.fastest(&candidates, self.memory_limit, plan)?)
    }

    /// The time of a decode step on the job's mesh and a rank's bytes, unless that mesh is pointless.
    fn guess(&self, job: &Job, Sizes { dense, experts, cache }: Sizes) -> Option<(Duration, usize)> {
        let (config, [pp, dp, fsdp, ep, tp]) =
            (&self.config, AXES.map(|axis| job.axis_size(axis).unwrap_or(1)));
        let [groups, group] = config.layer(config.layers - 1).mixer.heads();
        if pp > config.layers || ep > config.experts().unwrap_or(1) || tp > groups * group {
            return None;
        }
        let rows = self.rows.div_ceil(dp * fsdp * ep);
        let weights = (dense + experts / ep as f64) / (tp * fsdp) as f64;
        let cache = cache * rows as f64 / (self.rows * tp.min(groups)) as f64;
        let hidden = self.rows.div_ceil(dp) * config.width * self.dtype.bytes();
        let talk = [("tp", 4), ("fsdp", 8), ("ep", 2)]
            .map(|(axis, times)| (job.gather_time(axis, hidden) * times).as_secs_f64());
        let layers = config.layers as f64 * (LAYER_SECONDS + talk.iter().sum::<f64>());
        let time = Duration::from_secs_f64((weights + cache) / BYTES_A_SECOND + layers)
            + job.gather_time("pp", hidden);
        Some((time, (((weights + cache) / pp as f64) as usize).saturating_add(job.runtime_memory())))
    }
}
