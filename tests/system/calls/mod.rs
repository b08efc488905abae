//! A step behaves as a call of its function does, whatever is replayed. Every step here has a collective.

mod arguments;
mod pools;
mod regions;
mod results;
mod storage;

use shardstep::{Array, Device, Job, Tensor, ndarray::Array2};

use crate::support::Outcome;

/// The sum of a tensor's rows, which are split, so that it takes an all-reduce.
pub fn total(x: Tensor) -> Tensor {
    x.shard(0, "tp").sum(..)
}

/// `first`, `first + 1` and so on.
pub fn counting(rows: usize, columns: usize, first: f32) -> Array2<f32> {
    crate::support::counting(rows, columns) + first
}

pub fn by_rows(job: &Job, values: &Array2<f32>) -> shardstep::Result<Array> {
    job.array(values, &[(0, "tp")])
}

fn matrix(array: &Array) -> Array2<f32> {
    array.gather().unwrap().into_dimensionality().unwrap()
}

/// What a rank has spent on some work.
#[derive(Debug)]
struct Spent {
    compiles: usize,
    captures: usize,
    copied_bytes: u64,
    sent_bytes: u64,
}

fn spent(job: &Job, work: impl FnOnce() -> Outcome) -> Outcome<Spent> {
    let before = job.usage();
    work()?;
    let after = job.usage();
    Ok(Spent {
        compiles: after.compiles - before.compiles,
        captures: after.captures - before.captures,
        copied_bytes: after.copied_bytes - before.copied_bytes,
        sent_bytes: after.sent_bytes - before.sent_bytes,
    })
}

/// How many captures `count` graphs take on the job's device.
fn graphs(job: &Job, count: usize) -> usize {
    if job.device() == Device::Cuda { count } else { 0 }
}

#[cfg(feature = "mpi")]
mod under_mpirun {
    use super::*;
    use crate::support::{Behaviour, on, under_mpirun};

    fn check(device: Device, lists: &[&[Behaviour]]) {
        under_mpirun(2, || on(device, "tp=2", |job| lists.concat().iter().try_for_each(|check| check(job))));
    }

    fn arguments_and_results(device: Device) {
        check(device, &[arguments::BEHAVIOURS, results::BEHAVIOURS]);
    }

    fn storage_pools_and_regions(device: Device) {
        check(device, &[storage::BEHAVIOURS, pools::BEHAVIOURS, regions::BEHAVIOURS]);
    }

    on_each_device!(arguments_and_results, storage_pools_and_regions);
}
