//! `scan`, `while_loop` and `cond`. Most tests compare one with the same work written out in Rust.

mod calls;
mod conditions;
mod micro_batches;
mod mistakes;
mod random;
mod scans;

use std::sync::{Arc, Mutex};

use shardstep::{
    Array, DType, Plan, Tensor,
    ndarray::{ArrayD, IxDyn},
};

use crate::support::report;

/// Numbers between -1 and 1 without any pattern, which differ with `salt`.
fn noise(shape: &[usize], salt: u64) -> ArrayD<f64> {
    let mut random = fastrand::Rng::with_seed(salt);
    ArrayD::from_shape_simple_fn(IxDyn(shape), || 2.0 * random.f64() - 1.0)
}

/// What `scan` does, as a loop in Rust over a length that is fixed.
fn unrolled<C>(init: C, xs: Tensor, mut body: impl FnMut(C, Tensor) -> (C, Tensor)) -> (C, Tensor) {
    let (mut carry, mut ys) = (init, Vec::new());
    for at in 0..xs.dim(0).known().unwrap() {
        let (next, y) = body(carry, xs.narrow(0, at, 1).squeeze(0));
        ys.push(y.unsqueeze(0));
        carry = next;
    }
    (carry, if ys.is_empty() { xs } else { Tensor::cat(ys, 0) })
}

fn difference(found: &[Array], expected: &[Array], tolerance: f64) -> Option<String> {
    assert_eq!(found.len(), expected.len());
    found.iter().zip(expected).enumerate().find_map(|(at, (found, expected))| {
        let [found, expected] = [found, expected].map(|array| array.gather::<f64>().unwrap());
        let is_near = |(a, b): (&f64, &f64)| (a - b).abs() <= tolerance * b.abs().max(1.0);
        let agrees = found.shape() == expected.shape() && found.iter().zip(&expected).all(is_near);
        (!agrees).then(|| format!("result {at} is\n{found}\nand not\n{expected}"))
    })
}

#[track_caller]
fn assert_same(found: &[Array], expected: &[Array]) {
    if let Some(difference) = difference(found, expected, 1e-9) {
        panic!("{difference}");
    }
}

/// Has the host add the sum of `x` to `log`.
fn log_sum(x: Tensor, log: &Arc<Mutex<Vec<f64>>>) {
    let log = log.clone();
    let _seen = x.sum(..).cast(DType::F64).on_host::<f64>(move |sum| {
        log.lock().unwrap().extend(sum.iter().copied());
        Ok(())
    });
}

#[cfg(feature = "mpi")]
fn all_behave(job: &shardstep::Job) -> crate::support::Outcome {
    [conditions::BEHAVIOURS, scans::BEHAVIOURS].concat().iter().try_for_each(|behaviour| behaviour(job))
}

/// The kind of each collective of `plan`, and how often it runs.
fn collectives(plan: &Plan) -> Vec<(String, u64)> {
    let report = report(plan);
    let all = report["collectives"].as_array().unwrap().iter();
    all.map(|one| (one["kind"].as_str().unwrap().into(), one["times"].as_u64().unwrap())).collect()
}

/// Without graphs, the host learns each condition and launches each trip.
#[test]
#[cfg(feature = "mpi")]
#[ignore = "needs a GPU"]
fn all_behave_on_a_gpu_without_graphs() {
    crate::support::job(shardstep::Device::Cuda, "tp=2").capture(false).run(all_behave).unwrap();
}
