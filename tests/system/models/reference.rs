//! Every tiny dense model of the oracle, on every kind of mesh.

use std::{
    fs,
    path::{Path, PathBuf},
};

use shardstep::models::Model;
use shardstep::{Checkpoint, DType, Device, Job};

use super::{assert_close, expected, generate, greedy, greedy_cases, json, load, tiny};
use crate::support::{Outcome, on, oracle};

const TOLERANCE: f32 = 1e-4;

pub fn dense_models() -> Vec<PathBuf> {
    let entries = fs::read_dir(oracle().join("models")).unwrap().map(|entry| entry.unwrap().path());
    let is_dense = |folder: &PathBuf| json(folder.join("config.json")).get("num_local_experts").is_none();
    let mut folders: Vec<_> = entries.filter(|path| path.is_dir()).filter(is_dense).collect();
    assert!(!folders.is_empty());
    folders.sort();
    folders
}

fn check_all(device: Device, mesh: &str) {
    on(device, mesh, |job| dense_models().iter().try_for_each(|folder| check(job, folder)));
}

pub(super) fn check(job: &Job, folder: &Path) -> Outcome {
    let model = load(job, folder, DType::F32)?;
    check_share(job, folder, super::bytes(&model))?;

    let ids = expected(folder, "input_ids").mapv(|id| id as i64);
    let logits = job.step(Model::logits).run(&model, &ids)?.gather()?;
    assert_close(&logits, &expected(folder, "logits"), TOLERANCE, folder);

    let (prompts, tokens) = greedy_cases(folder);
    assert_eq!(generate(job, &model, &greedy(&prompts, tokens[0].len()))?, tokens, "{}", folder.display());
    Ok(())
}

/// Heads and norms do not divide evenly, but a rank holds less than halfway from its share to the whole.
fn check_share(job: &Job, folder: &Path, bytes: usize) -> Outcome {
    let checkpoint = Checkpoint::open(folder)?;
    let weights = checkpoint.names().filter(|name| !name.ends_with(".attn.bias"));
    let whole: usize = weights.map(|name| checkpoint.shape(name).unwrap().iter().product::<usize>()).sum();
    let share = bytes as f64 / (whole * size_of::<f32>()) as f64;
    match job.axis_size("tp").unwrap_or(1) {
        1 if job.axis_size("ep") > Some(1) => assert!(share < 0.7, "one rank holds {share}"),
        1 => assert_eq!(share, 1.0),
        parts => assert!(
            share < 0.5 + 0.5 / parts as f64,
            "{}: one of {parts} ranks holds {share}",
            folder.display()
        ),
    }
    Ok(())
}

/// Half floats stay as close to `f32` as transformers' own `bf16` arithmetic does, give or take its own error.
fn check_half_floats(device: Device) {
    let folder = tiny("llama_bf16");
    let (ids, exact) = (expected(&folder, "input_ids").mapv(|id| id as i64), expected(&folder, "logits"));
    let theirs =
        (expected(&folder, "logits_bf16_compute") - &exact).fold(0f32, |most, error| most.max(error.abs()));
    for (mesh, dtype) in [("tp=1", DType::BF16), ("tp=2", DType::BF16), ("tp=2", DType::F16)] {
        let logits = on(device, mesh, |job| {
            let logits = job.step(Model::logits).run(&load(job, &folder, dtype)?, &ids)?;
            assert_eq!(logits.dtype(), dtype);
            Ok(logits.gather()?)
        });
        assert_close(&logits, &exact, 2.0 * theirs, &folder);
    }
}

#[test]
fn oracle_models_on_threads() {
    for mesh in ["tp=1", "tp=2", "tp=3", "tp=4"] {
        check_all(Device::Cpu, mesh);
    }
}

#[test]
fn oracle_models_with_split_prompts() {
    for mesh in ["dp=2,tp=2", "dp=4", "fsdp=2,tp=2"] {
        check_all(Device::Cpu, mesh);
    }
}

#[test]
fn oracle_models_in_half_floats() {
    check_half_floats(Device::Cpu);
}

#[cfg(feature = "mpi")]
#[test]
fn oracle_models_under_mpirun() {
    for ranks in 1..=4 {
        crate::support::under_mpirun(ranks, || check_all(Device::Cpu, "tp=*"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_models_on_one_rank() {
    check_all(Device::Cuda, "tp=1");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_models_on_threads() {
    check_all(Device::Cuda, "tp=2");
    check_all(Device::Cuda, "tp=4");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_models_in_half_floats() {
    check_half_floats(Device::Cuda);
}

/// Processes that share a GPU take turns on it, so this runs few collectives.
#[cfg(feature = "mpi")]
#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_model_under_mpirun() {
    const STEPS: usize = 4;
    let folder = tiny("llama");
    let (prompts, mut tokens) = greedy_cases(&folder);
    tokens.iter_mut().for_each(|tokens| tokens.truncate(STEPS));
    let check = |job: &Job| -> Outcome {
        assert_eq!(generate(job, &load(job, &folder, DType::F32)?, &greedy(&prompts, STEPS))?, tokens);
        assert!(job.usage().captures > 0);
        Ok(())
    };
    for ranks in [2, 4] {
        crate::support::under_mpirun(ranks, || on(Device::Cuda, "tp=*", check));
    }
}
