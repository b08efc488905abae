//! Loops and branches that a value on the device decides.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use shardstep::{
    Array, DType, Dim, Job, Placement, Size, Tensor, Tree, cond,
    ndarray::{Array1, Array2, Ix1, Ix2, arr1},
    scan, while_loop,
};

use super::{collectives, log_sum, noise, report};
use crate::support::Outcome;

#[derive(Tree)]
struct Descent<T = Tensor> {
    x: T,
    residual: T,
    direction: T,
    error: T,
    steps: T,
}

fn conjugate_gradient(matrix: &Tensor, b: Tensor, most: Dim) -> (Tensor, Tensor) {
    let (error, steps) = (b.square().sum(..), Tensor::zeros((), DType::I64));
    let first = Descent { x: b.zeros_like(), residual: b, direction: b, error, steps };
    let last = while_loop(
        most,
        first,
        |now| now.error.gt(1e-20),
        |Descent { x, residual, direction, error, steps }| {
            let image = Tensor::einsum("ij,j->i", *matrix, direction);
            let length = error / (direction * image).sum(..);
            let residual = residual - length * image;
            let less = residual.square().sum(..);
            let x = x + length * direction;
            Descent {
                x,
                residual,
                direction: residual + less / error * direction,
                error: less,
                steps: steps + 1,
            }
        },
    );
    (last.x, last.steps)
}

fn conjugate_gradient_converges_in_one_call(job: &Job) -> Outcome {
    let root = noise(&[37, 37], 1).into_dimensionality::<Ix2>()?;
    let matrix = root.t().dot(&root) + Array2::<f64>::eye(37) * 20.0;
    let split = job.array(&matrix, Placement::new().shard(0, "tp"))?;
    let mut solve = job.step(conjugate_gradient).size("2", &Size::new("most", 0..=500)).most_variants(1);
    let b = noise(&[37], 2).into_dimensionality::<Ix1>()?;

    let (x, steps) = solve.run(&split, &b, 500)?;
    let residual = matrix.dot(&x.gather::<f64>()?.into_dimensionality::<Ix1>()?) - &b;
    assert!(residual.iter().all(|value| value.abs() < 1e-9), "{residual}");
    assert!((10..=37).contains(&steps.item::<i64>()?), "{} steps", steps.item::<i64>()?);
    assert_eq!(solve.run(&split, &b, 3)?.1.item::<i64>()?, 3);
    assert_eq!(solve.run(&split, &Array1::<f64>::zeros(37), 500)?.1.item::<i64>()?, 0);
    assert!(collectives(&solve.plan(&split, &b, 500)?).iter().any(|(_, times)| *times == 500));
    Ok(())
}

fn only_the_chosen_branch_runs(job: &Job) -> Outcome {
    let mut step = job.step(|table: Tensor, index: Tensor| {
        let table = table.shard(0, "tp");
        let value = cond(index.lt(3), || table.take(0, index).square(), || table.sum(..));
        (value, value.grad(&table))
    });
    let mut run = |index: i64| -> Outcome<(f32, Vec<f32>)> {
        let (value, gradient) = step.run(&arr1(&[1f32, 2.0, 4.0]), index)?;
        Ok((value.item()?, gradient.gather()?.into_iter().collect()))
    };
    assert_eq!(run(2)?, (16.0, vec![0.0, 0.0, 8.0]));
    // The lookup would be out of range.
    assert_eq!(run(7)?, (7.0, vec![1.0; 3]));
    assert_eq!(run(0)?, (1.0, vec![2.0, 0.0, 0.0]));
    Ok(())
}

fn a_branch_that_is_not_taken_gives_no_nan_to_a_gradient(job: &Job) -> Outcome {
    let mut step = job.step(|x: Tensor| cond(x.gt(0), || x.sqrt(), || -x).grad(&x));
    assert_eq!([step.run(4f32)?.item::<f32>()?, step.run(-4f32)?.item()?], [0.25, -1.0]);
    Ok(())
}

fn an_update_is_skipped_in_place(job: &Job) -> Outcome {
    const LEN: usize = 1 << 16;
    let mut weights: Array = job.array(&Array1::<f32>::ones(LEN), Placement::new().shard(0, "tp"))?;
    let mut step = job.step(|weights: &mut Tensor, rate: Tensor| {
        let old = *weights;
        *weights = cond(rate.eq(rate), || old * (1 - rate), || old);
    });
    for (rate, expected) in [(0.5, 0.5), (f32::NAN, 0.5), (0.5, 0.25)] {
        step.run(&mut weights, rate)?;
        assert!(weights.gather::<f32>()?.iter().all(|&weight| weight == expected));
    }
    let report = report(&step.plan(&mut weights, 0.5f32)?);
    assert!(report["memory"]["scratch"].as_u64().unwrap() < 4096, "{}", report["memory"]);
    Ok(())
}

fn loops_and_branches_nest(job: &Job) -> Outcome {
    let mut collatz = job.step(|starts: Tensor| {
        let steps = |(), start: Tensor| {
            let next =
                |(n, steps): (Tensor, Tensor)| (cond((n / 2 * 2).eq(n), || n / 2, || 3 * n + 1), steps + 1);
            ((), while_loop(1000, (start, start.zeros_like()), |(n, _)| n.gt(1), next).1)
        };
        scan((), &starts.shard(0, "tp"), steps).1
    });
    assert_eq!(Vec::from_iter(collatz.run(&arr1(&[1i64, 6, 27, 7]))?.gather::<i64>()?), [0, 8, 111, 16]);
    Ok(())
}

/// On a GPU, the host drives the outer loop and the first branch. The others stay within graphs.
fn the_host_is_called_only_in_the_trips_and_branches_that_run(job: &Job) -> Outcome {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let mut step = job.step(move |x: Tensor| {
        let noted = |x: Tensor| {
            log_sum(x, &log);
            x
        };
        let twice = |x: Tensor| scan(x, &Tensor::arange(2), |x, _| (x + x.min(..), ())).0;
        while_loop(
            99,
            x.shard(0, "tp"),
            |x| x.sum(..).lt(500),
            |x| {
                let next = twice(x);
                cond(next.sum(..).gt(20), || noted(next), || next + 0)
            },
        )
    });
    assert_eq!(Vec::from_iter(step.run(&arr1(&[1i64, 2]))?.gather::<i64>()?), [256, 257]);
    assert_eq!(Vec::from_iter(step.run(&arr1(&[600i64, 2]))?.gather::<i64>()?), [600, 2]);
    assert_eq!(*seen.lock().unwrap(), [33.0, 129.0, 513.0]);
    Ok(())
}

behaviours!(
    the_host_is_called_only_in_the_trips_and_branches_that_run,
    conjugate_gradient_converges_in_one_call,
    only_the_chosen_branch_runs,
    a_branch_that_is_not_taken_gives_no_nan_to_a_gradient,
    an_update_is_skipped_in_place,
    loops_and_branches_nest,
);

/// The loop would take hours. A failed job waits ten seconds for work that does not stop.
#[test]
#[ignore = "needs a GPU"]
fn a_long_loop_on_a_gpu_ends_with_its_job() {
    let start = Instant::now();
    let result =
        crate::support::job(shardstep::Device::Cuda, "tp=1").timeout(Duration::from_secs(2)).run(|job| {
            let mut spin = job.step(|x: Tensor| while_loop(i32::MAX as usize, x, |x| x.ge(0), |x| x.abs()));
            Ok(spin.run(1f32)?.item::<f32>()?)
        });
    assert!(result.is_err() && start.elapsed() < Duration::from_secs(11), "{result:?} {:?}", start.elapsed());
}

/// On a GPU these have NCCL's collectives, so the host relaunches each body.
#[cfg(feature = "mpi")]
mod under_mpirun {
    use shardstep::Device;

    use crate::support::{on, under_mpirun};

    fn all_behave(device: Device) {
        under_mpirun(2, || on(device, "tp=2", crate::loops::all_behave));
    }

    on_each_device!(all_behave);
}
