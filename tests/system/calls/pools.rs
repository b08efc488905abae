//! What the steps of a pool share.

use std::{any::Any, cell::RefCell, time::Duration};

use shardstep::{DType, Device, Job, Step, Tensor, ndarray::Array2};
use shardstep_device::{Gpu, Stream};

use super::{by_rows, counting, graphs, matrix, spent, storage::Foreign, total};
use crate::support::{Outcome, assert_fails, on};

behaviours! {
    a_step_that_cannot_be_built_leaves_the_pool_usable,
    an_audit_names_what_has_leaked_and_what_is_missing,
    steps_run_on_the_callers_stream,
}

on_each_device! {
    ten_steps_cost_the_scratch_of_the_largest,
    building_a_step_takes_no_more_memory_than_replaying_it,
    steps_arrays_and_the_job_may_be_dropped_in_any_order,
}

/// Multiplies a sum by `size`, with a mebibyte of scratch space for each unit of that.
fn hungry(job: &Job, size: usize) -> Step<(Tensor,), Tensor> {
    job.step(move |x: Tensor| {
        let spread = Tensor::full([size, 1 << 18], total(x), DType::F32).replicate("tp");
        spread.cumsum(0).replicate("tp").max(..)
    })
}

fn ten_steps_cost_the_scratch_of_the_largest(device: Device) {
    let x = counting(2, 2, 0.0);
    let largest = on(device, "tp=2", |job| {
        hungry(job, 10).run(&x)?;
        Ok(job.usage())
    });
    assert!(largest.scratch_bytes >= 5 << 20, "{largest:?}");
    on(device, "tp=2", |job| {
        let mut steps: Vec<_> = [3, 1, 7, 2, 10, 4, 9, 5, 8, 6].map(|size| (size, hungry(job, size))).into();
        let mut random = fastrand::Rng::with_seed(1);
        while !steps.is_empty() {
            let results = steps.iter_mut().map(|(_, step)| step.run(&x)).collect::<Result<Vec<_>, _>>()?;
            for ((size, _), result) in steps.iter().zip(results) {
                assert_eq!(result.item::<f32>()?, 6.0 * *size as f32);
            }
            random.shuffle(&mut steps);
            steps.pop();
        }
        let usage = job.usage();
        assert_eq!((usage.scratch_bytes, usage.captures), (largest.scratch_bytes, graphs(job, 10)));
        assert!(usage.peak_bytes < largest.peak_bytes + (1 << 20), "{usage:?} against {largest:?}");
        Ok(())
    });
}

/// A product into a result, a product into an argument, and a collective into a result, each large.
fn check_building(job: &Job) -> Outcome {
    let (x, w) = (by_rows(job, &Array2::ones((4096, 8)))?, Array2::<f32>::ones((8, 1024)));
    let mut out = by_rows(job, &Array2::zeros((4096, 1024)))?;
    let mut step = job.step(|out: &mut Tensor, x: &Tensor, w: Tensor| {
        *out = x.matmul(w);
        (x.matmul(w * 2.0), out.replicate("tp"))
    });
    step.view(&mut out, &x, &w)?;
    let building = job.usage().peak_bytes;
    let (doubled, whole) = step.view(&mut out, &x, &w)?;
    assert_eq!([doubled, whole].map(|result| matrix(result)[[4095, 1023]]), [16.0, 8.0]);
    let replaying = job.usage().held_bytes;
    assert!(building <= replaying * 105 / 100, "{building} bytes against {replaying}");
    Ok(())
}

fn building_a_step_takes_no_more_memory_than_replaying_it(device: Device) {
    on(device, "tp=2", check_building);
}

fn a_step_that_cannot_be_built_leaves_the_pool_usable(job: &Job) -> Outcome {
    let x = counting(2, 2, 0.0);
    let mut earlier = hungry(job, 2);
    assert_eq!(earlier.run(&x)?.item::<f32>()?, 12.0);
    let mut huge = hungry(job, 1 << 28);
    for _ in 0..2 {
        assert_fails(huge.run(&x), &["the scratch space of step", "out of", "memory", "bytes"]);
        assert_eq!(earlier.run(&x)?.item::<f32>()?, 12.0);
    }
    assert_eq!(hungry(job, 3).run(&x)?.item::<f32>()?, 18.0);
    let too_large = job.create(|| Tensor::zeros([1 << 24, 1 << 24], DType::F32)).init(0);
    assert_fails(too_large, &["f32[16777216, 16777216]", "the init of `value`", "1125899906842624 bytes"]);
    Ok(())
}

fn an_audit_names_what_has_leaked_and_what_is_missing(job: &Job) -> Outcome {
    let (pool, x) = (job.pool(), by_rows(job, &counting(4, 3, 0.0))?);
    let mut step = job.step(|x: &Tensor, shift: Tensor| *x + total(*x) + shift).names(["x", "shift"]);
    step.view(&x, 1.0f32)?;
    pool.audit(&[&x, &step])?;

    let stray = step.run(&x, 1.0f32)?;
    assert_fails(
        pool.audit(&[&x, &step]),
        &["leaked: 24 bytes of an array of f32[4, 3] (dim 0 over tp) from step"],
    );
    assert_fails(pool.audit(&[&x, &stray]), &["room for `shift` in step", "room for result 0 of step"]);
    let hollow = job.create(|| vec![Tensor::zeros([5], DType::I32)]).shapes()?;
    assert_fails(pool.audit(&[&x, &stray, &step, &hollow]), &["missing: `3.0`, an array of i32[5]"]);
    drop((stray, step));
    Ok(pool.audit(&[&x])?)
}

fn steps_run_on_the_callers_stream(job: &Job) -> Outcome {
    let Some(gpu) = job.gpu() else {
        // SAFETY: there is no stream to use.
        assert_fails(unsafe { job.pool().on_stream(std::ptr::null_mut(), || ()) }, &["on the CPU"]);
        return Ok(());
    };
    const LEN: usize = 1 << 20;
    let (stream, mut memory) = (Stream::new(&Gpu::open(gpu)?)?, Foreign::new(job, &vec![0.0; LEN])?);
    let start = memory.pointer().cast::<i32>();
    // SAFETY: the memory outlives the array and the wait for its work.
    let x = unsafe { job.wrap(start, &[1], &[2 * LEN], &[(0, "tp")]) }?;
    let mut step = job.step(|x: &Tensor| x.max(..));
    assert_eq!(step.run(&x)?.item::<i32>()?, 0);
    // Only the stream orders the caller's writes and the calls, as the host waits for neither.
    let work = || -> Outcome {
        let mut results = Vec::new();
        for byte in 1..=20 {
            // SAFETY: the range is the memory.
            unsafe { stream.fill(start as u64, byte, LEN * 4) }?;
            results.push((byte, step.run(&x)?));
        }
        stream.finish(Duration::from_secs(60))?;
        for (byte, result) in results {
            assert_eq!(result.item::<i32>()?, i32::from_ne_bytes([byte; 4]));
        }
        Ok(())
    };
    // SAFETY: the stream is of this GPU, and outlives the call.
    let cost = spent(job, || unsafe { job.pool().on_stream(stream.bind()?.cast(), work) }?)?;
    assert_eq!(cost.captures, 0);
    drop(stream);
    assert_eq!(step.run(&x)?.item::<i32>()?, i32::from_ne_bytes([20; 4]));
    Ok(())
}

thread_local! {
    /// What outlives its job, and keeps the pool alive until the thread ends.
    static SURVIVORS: RefCell<Vec<Box<dyn Any>>> = RefCell::default();
}

/// Drops things whose work is still under way, in another order on each rank, and some only after the job.
fn drop_in_any_order(job: &Job, seed: u64) -> Outcome {
    let mut x = by_rows(job, &counting(4, 4, 0.0))?;
    let (mut add, mut read) = (job.step(|x: &mut Tensor| *x += total(*x)), job.step(|x: &Tensor| total(*x)));
    add.run(&mut x)?;
    let last = read.run(&x)?;
    add.run(&mut x)?;
    read.view(&x)?;
    let result = read.run(&x)?;
    let mut things: Vec<Box<dyn Any>> = vec![Box::new(x), Box::new(add), Box::new(read), Box::new(result)];
    fastrand::Rng::with_seed(seed * 10 + job.rank() as u64).shuffle(&mut things);
    SURVIVORS.set(things.split_off(seed as usize % 5));
    drop(things);
    assert_eq!(last.item::<f32>()?, 17.0 * 120.0);
    Ok(())
}

fn steps_arrays_and_the_job_may_be_dropped_in_any_order(device: Device) {
    (0..15).for_each(|seed| on(device, "tp=2", |job| drop_in_any_order(job, seed)));
}

#[cfg(feature = "mpi")]
mod under_mpirun {
    use super::*;

    fn building_and_dropping(device: Device) {
        crate::support::under_mpirun(2, || {
            on(device, "tp=2", check_building);
            for seed in [0, 2, 4] {
                on(device, "tp=2", |job| drop_in_any_order(job, seed));
                SURVIVORS.take();
            }
        });
    }

    on_each_device!(building_and_dropping);
}
