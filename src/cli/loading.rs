//! From a model's files to an engine, on the mesh that the flags ask for.

use std::time::{Duration, Instant};

use shardstep::models::{Engine, Limits, Model, Pretrained, Result};
use shardstep::{Array, DType, Job};

use super::arguments::{Common, Ranks};

/// No real text has longer tokens on average, so a longer one is refused without the wait for its tokens.
pub const MAX_BYTES_PER_TOKEN: usize = 64;

/// An engine, and what it was made of.
pub struct Loaded<'a> {
    /// The job on the mesh that was chosen.
    pub job: &'a Job,
    pub model: &'a Model<Array>,
    pub engine: Engine<'a>,
    pub dtype: DType,
    /// How long the weights took.
    pub loading: Duration,
}

/// Loads the model and gives its engine to `work`. All ranks call this together.
pub fn with_engine(
    job: &Job,
    (common, ranks): (&Common, &Ranks),
    source: &Pretrained,
    limits: &Limits,
    work: impl FnOnce(Loaded) -> Result,
) -> Result {
    job.agree("the engine's limits", limits)?;
    let dtype = common.dtype().map_or_else(|| source.dtype(), Ok)?;
    let chosen;
    let job = if ranks.are_auto() {
        let best = common.generator(job).meshes_for(&source.config, dtype, limits)?.swap_remove(0);
        if job.rank() == 0 {
            eprintln!("note: chose --mesh {}", best.mesh);
        }
        chosen = job.with_mesh(&best.mesh)?;
        &chosen
    } else {
        job
    };
    let mut generator = common.generator(job);
    let start = Instant::now();
    let model = &generator.load(source, dtype, limits)?;
    let loading = start.elapsed();
    work(Loaded { job, model, engine: generator.engine(model, limits)?, dtype, loading })
}
