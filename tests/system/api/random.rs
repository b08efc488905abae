//! A job's seed, and its random numbers after a restore.

use std::path::Path;

use shardstep::{Array, DType, Device, Job, Tensor};

use crate::support::{Outcome, assert_fails, on};

fn zeros(job: &Job) -> shardstep::Create<'_, Array> {
    job.create(|| Tensor::zeros([6], DType::F32)).shard("*", 0, "dp")
}

fn walk(job: &Job, position: &mut Array, steps: usize) -> Outcome<Vec<f32>> {
    let mut step = job.step(|position: &mut Tensor| *position += Tensor::randn([6]));
    (0..steps).try_for_each(|_| step.run(&mut *position))?;
    Ok(position.gather::<f32>()?.into_iter().collect())
}

fn seeded(job: &Job, seed: u64, steps: usize) -> Outcome<Vec<f32>> {
    job.set_seed(seed)?;
    walk(job, &mut zeros(job).init(0)?, steps)
}

fn the_seed_alone_decides_the_numbers(device: Device) {
    let unseeded = on(device, "dp=1", |job| walk(job, &mut zeros(job).init(0)?, 2));
    on(device, "dp=3", |job| {
        let first = seeded(job, 1, 2)?;
        assert_eq!(seeded(job, 0, 2)?, unseeded);
        assert_eq!(seeded(job, 1, 2)?, first);
        assert!(first.iter().zip(&unseeded).all(|(a, b)| a != b));
        assert_fails(job.set_seed(job.rank() as u64), &["the seed"]);
        Ok(())
    });
}

fn a_restored_job_goes_on_as_if_unbroken(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let (checkpoint, file) = (folder.path().join("checkpoint"), folder.path().join("file"));
    let unbroken = on(device, "dp=2", |job| {
        job.set_seed(5)?;
        let mut position = zeros(job).init(0)?;
        walk(job, &mut position, 2)?;
        job.checkpoint(&checkpoint, &position, "")?;
        job.save(&file, &position)?;
        walk(job, &mut position, 3)
    });
    let restored = |job: &Job, path: &Path| {
        let mut position = zeros(job).init(0)?;
        job.restore(path, &mut position)?;
        walk(job, &mut position, 3)
    };
    let loaded = |job: &Job, seed: u64| {
        job.set_seed(seed)?;
        walk(job, &mut zeros(job).load(&checkpoint)?, 3)
    };
    on(device, "dp=3", |job| {
        assert_eq!(restored(job, &checkpoint)?, unbroken);
        assert_eq!(restored(job, &file)?, unbroken);
        assert_eq!(loaded(job, 5)?, unbroken);
        // A load neither takes the job back to numbers that it has drawn, nor overrides its seed.
        assert_ne!(walk(job, &mut zeros(job).load(&checkpoint)?, 3)?, unbroken);
        assert_ne!(loaded(job, 6)?, unbroken);
        Ok(())
    });
}

on_each_device!(the_seed_alone_decides_the_numbers, a_restored_job_goes_on_as_if_unbroken);
