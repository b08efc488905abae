//! The first step of each family against transformers' loss and gradient, with its rows padded and end to end.

use std::path::Path;

use super::*;
use crate::models::{
    families::{families, family, for_each},
    json,
};

/// With `--pack`, rows lie end to end even if they are all equally long.
fn check(device: &str, folder: &Path, flags: &str) {
    let (expected, scratch) = (json(folder.join("expected.json")), Scratch(tempfile::tempdir().unwrap()));
    let Some(rows) = expected["train_batch"].as_array() else { return };
    scratch.write("data.jsonl", json_lines(rows.iter().map(|row| json!({"input_ids": row}))));
    let flags = format!(
        "train --data data.jsonl --epochs 1 --batch 3 --no-save --dtype f32 --device {device} {flags} --model"
    );
    let step = records(
        scratch.command(&flags).arg(folder.canonicalize().unwrap()).env_remove("CUDA_VISIBLE_DEVICES"),
    );
    assert_near(&column(&step, "loss"), &[expected["loss"].as_f64().unwrap()], 2e-5);
    assert_near(&[column(&step, "grad_norm")[0] / expected["grad_norm"].as_f64().unwrap()], &[1.0], 1e-4);
}

#[test]
fn oracle_each_family_trains_as_in_transformers() {
    for flags in ["--mesh pp=2,dp=2", "--mesh cp=2,tp=2 --pack --seq-len 50"] {
        for_each(&families(), |folder| check("cpu", folder, flags));
    }
}

#[test]
fn oracle_a_balancing_loss_depends_on_no_mesh_and_no_micro_batch() {
    for flags in [
        "",
        "--micro-batches 2",
        "--mesh ep=2 --pack --seq-len 30 --micro-batches 2",
        "--mesh fsdp=2,pp=2 --pack --seq-len 50",
    ] {
        check("cpu", &family("mixtral_balanced"), flags);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn oracle_gpu_families_train_as_in_transformers() {
    let folders = ["gemma4", "qwen3_5_moe", "mixtral_balanced"].map(family);
    for_each(&folders, |folder| check("cuda", folder, "--pack --seq-len 50 --micro-batches 2"));
}
