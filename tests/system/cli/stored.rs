//! The files that earlier releases stored, in `tests/stored/`, still open whole.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use shardstep::{
    Check, Checkpoint, DType, Device, Links, Tensor,
    ndarray::{arr1, arr2},
};

use super::{generate, new_ids, records, with};
use crate::support::{assert_fails, command_line, job, on, output_of};

fn stored(name: &str) -> PathBuf {
    Path::new("tests/stored/v1").join(name)
}

#[test]
fn saved_arrays_and_checkpoints_load_on_another_mesh() {
    for name in ["saved.safetensors", "checkpoint"] {
        on(Device::Cpu, "dp=3", |job| {
            let shapes = || (Tensor::zeros([2, 3], DType::F32), Tensor::zeros([2], DType::I64));
            let (floats, integers) = job.create(shapes).shard("*", 0, "dp").load(stored(name))?;
            assert_eq!(floats.gather::<f32>()?, arr2(&[[1.0, 2.0, 4.0], [8.0, 16.0, 32.0]]).into_dyn());
            assert_eq!(integers.gather::<i64>()?, arr1(&[-7, 1 << 40]).into_dyn());
            Ok(())
        });
    }
    assert_eq!(Checkpoint::open(stored("checkpoint")).unwrap().note(), Some("a note"));
}

#[test]
fn recorded_hashes_still_compare() {
    let compare = |last: f32| {
        job(Device::Cpu, "tp=2").debug(Check::Compare(stored("hashes.jsonl"))).run(|job| {
            let x = job.array(&arr1(&[1.0, 2.0, last]), &[(0, "tp")])?;
            Ok(job.step(|x: Tensor| (x * 2.0).sum(..)).run(&x).map(drop)?)
        })
    };
    compare(4.0).unwrap();
    assert_fails(compare(5.0), &["differs on rank 1"]);
}

#[test]
fn measured_links_keep_their_speeds() {
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("links.json");
    Links::load(stored("links.json")).unwrap().save(&copy).unwrap();
    let [old, new] = [stored("links.json"), copy].map(|path| crate::models::json(path)["axes"]["tp"].clone());
    for field in ["latency_seconds", "bytes_per_second"] {
        assert!((new[field].as_f64().unwrap() / old[field].as_f64().unwrap() - 1.0).abs() < 1e-3, "{new}");
    }
}

#[test]
fn the_model_of_a_run_still_answers() {
    assert_eq!(new_ids(&mut with(generate(stored("run")), ["--prompt", "a dog"])), [[9, 12, 3, 15, 18, 2]]);
}

/// The run is resumed twice, so the second time is from a checkpoint in today's format.
fn a_run_resumes_to_the_losses_of_its_release(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    output_of(Command::new("cp").arg("-R").arg(stored(".")).arg(folder.path()));
    let resume = |steps: &str| {
        let mut command = with(Command::new(command_line()), ["train", "--device", &device.to_string()]);
        let flags =
            "--ranks 2 --model model --data data.jsonl --batch 3 --dropout 0.1 --out run --resume --steps";
        records(command.args(flags.split(' ')).arg(steps).current_dir(folder.path()))
    };
    let lines = |path: PathBuf| -> Vec<Value> {
        fs::read_to_string(path).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    assert_eq!([resume("5").len(), resume("8").len()], [2, 3]);
    let (found, expected) = (lines(folder.path().join("run/metrics.jsonl")), lines(stored("resumed.jsonl")));
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(&expected) {
        let exact = |record: &Value| json!([record["step"], record["tokens"], record["lr"]]);
        let gap = found["loss"].as_f64().unwrap() - expected["loss"].as_f64().unwrap();
        assert!(exact(found) == exact(expected) && gap.abs() < 1e-5, "{found}, not {expected}");
    }
}

on_each_device!(a_run_resumes_to_the_losses_of_its_release);
