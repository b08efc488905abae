//! Random graphs with random shardings, unbacked sizes and updated arguments equal a plain reference, and so do
//! their gradients, by arguments and by intermediates, some of which repeat others.
//! Values are exact, and so are gradients wherever their type holds every partial sum.
//!
//! Besides the planner, this tries fusion, memory planning and the executors on programs that nobody wrote.

mod case;
mod draw;
mod op;
mod tape;

use std::{
    env,
    num::NonZero,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    process::Command,
    thread,
};

use case::Case;
use shardstep::{Device, Job, Links};

#[cfg(feature = "mpi")]
use crate::support::under_mpirun;
use crate::support::{Outcome, job, output_of};

/// Batches take these in turn. Their number is odd, so that each meets both kinds of links.
const MESHES: [&str; 13] = [
    "a=1",
    "a=2",
    "a=2,b=2",
    "a=1",
    "a=3",
    "a=2",
    "a=3,b=1,c=2",
    "a=1",
    "a=4",
    "a=2,b=2",
    "a=2",
    "a=1",
    "a=2,b=2,c=2",
];
/// So many seeds in a row share a job, and find each other's data in its memory.
const BATCH: u64 = 10;
const CPU_CASES: u64 = 520;
const GPU_CASES: u64 = 300;

fn variable(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} is no number: {text:?}")))
}

/// The seeds to check, in batches. A seed alone decides its graph, its data, its mesh and its links.
fn batches(default_cases: u64) -> impl Iterator<Item = Range<u64>> {
    let first = variable("SHARDSTEP_FIRST_SEED").unwrap_or(0);
    let end = first + variable("SHARDSTEP_CASES").unwrap_or(default_cases);
    (first / BATCH..end.div_ceil(BATCH))
        .map(move |batch| first.max(batch * BATCH)..end.min((batch + 1) * BATCH))
}

fn mesh(batch: &Range<u64>) -> &'static str {
    MESHES[(batch.start / BATCH) as usize % MESHES.len()]
}

fn naming_panics<T>(seed: u64, work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        eprintln!("seed {seed} panicked");
        resume_unwind(panic)
    })
}

fn check_case(job: &Job, case: &Case) -> Outcome {
    let checked = naming_panics(case.seed, || case.check(job));
    checked
        .map_err(|problem| format!("{problem}\n{}\nThat was seed {}", case.describe(job), case.seed).into())
}

fn check_batch(device: Device, batch: Range<u64>) -> Result<(), String> {
    let mesh = mesh(&batch);
    // Without latency, the planner takes far more roundabout routes.
    let links = if (batch.start / BATCH).is_multiple_of(2) { Links::new() } else { Links::bytes_only() };
    let axes: Vec<_> = mesh.split(',').map(|axis| axis[..1].to_owned()).collect();
    println!("seeds {batch:?} on {mesh}");
    let cases: Vec<_> = batch.clone().map(|seed| naming_panics(seed, || Case::new(seed, &axes))).collect();
    let checked =
        job(device, mesh).links(links).run(|job| cases.iter().try_for_each(|case| check_case(job, case)));
    checked.map_err(|error| format!("{error}\n(seeds {batch:?} on {mesh})"))
}

fn check(device: Device, batches: impl Iterator<Item = Range<u64>>) {
    let failures: Vec<_> = batches.filter_map(|batch| check_batch(device, batch).err()).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

fn check_on_cpu(is_chosen: fn(&str) -> bool) {
    check(Device::Cpu, batches(CPU_CASES).filter(|batch| is_chosen(mesh(batch))));
}

#[test]
fn on_one_rank() {
    check_on_cpu(|mesh| mesh == "a=1");
}

#[test]
fn over_one_axis() {
    check_on_cpu(|mesh| mesh != "a=1" && !mesh.contains(','));
}

#[test]
fn over_several_axes() {
    check_on_cpu(|mesh| mesh.contains(','));
}

#[test]
#[cfg(feature = "mpi")]
fn under_mpirun_over_two_axes() {
    under_mpirun(4, || {
        check(Device::Cpu, batches(CPU_CASES).filter(|batch| mesh(batch) == "a=2,b=2").take(3))
    });
}

/// Compiling kernels takes most of the time, so the batches are dealt to copies of this test. Those are processes,
/// as a job that loads a kernel would hold up the waiting ranks of another job in its process.
#[test]
#[ignore = "needs a GPU"]
fn on_gpu_threads() {
    const SHARE: &str = "SHARDSTEP_TEST_SHARE";
    let shares = thread::available_parallelism().map_or(1, NonZero::get).min(10);
    if let Some(share) = variable(SHARE) {
        return check(Device::Cuda, batches(GPU_CASES).skip(share as usize).step_by(shares));
    }
    let test = thread::current();
    thread::scope(|scope| {
        for share in 0..shares {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args(["--ignored", "--nocapture", "--exact", test.name().unwrap()]);
            scope.spawn(move || {
                assert!(output_of(command.env(SHARE, share.to_string())).contains(" 1 passed"))
            });
        }
    });
}
