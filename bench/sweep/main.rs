//! Times single ops of random shapes, as a line of JSON for each: `sweep SEED_OR_CASE..`.
//!
//! A case is given as the JSON that this prints. `bench/sweep.py` runs this beside PyTorch.

mod cases;

use std::time::Instant;

use cases::Case;
use serde_json::json;
use shardstep::{Job, Result, launch};

const RUNS: usize = 5;
const CALLS: usize = 4;

/// The median time of one copy of the work.
fn microseconds(job: &Job, case: Case) -> Result<f64> {
    let (inputs, mut step) = (job.create(|| case.inputs()).init(0)?, case.step(job));
    let mut times = Vec::new();
    for _ in 0..RUNS {
        // The clock starts while the GPU is idle, as it does for the peer.
        step.view(&inputs, case.work.live())?;
        job.wait()?;
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| step.view(&inputs, case.work.live()).map(drop))?;
        job.wait()?;
        times.push(start.elapsed().as_secs_f64() * 1e6 / (CALLS * case.copies()) as f64);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[RUNS / 2])
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let parse = |word: String| word.parse().map(Case::draw).or_else(|_| serde_json::from_str(&word));
    let cases = std::env::args().skip(1).map(parse).collect::<Result<Vec<_>, _>>()?;
    Ok(launch("tp=1", |job| {
        for &case in &cases {
            job.print(json!({"case": case, "copies": case.copies(), "us": microseconds(job, case)?}));
        }
        Ok(())
    })?)
}
