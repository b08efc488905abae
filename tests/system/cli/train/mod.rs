//! `shardstep train`, as a user runs it.

mod adapters;
mod data;
mod families;
mod keeping;
mod output;
mod resuming;
mod stopping;
mod tuning;

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use super::{Scratch, assert_refused, records, with};
use crate::{
    models::{expected, tiny, training::rows},
    support::{command_line, output_of},
};

impl Scratch {
    fn file(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    /// A model with the file `data.jsonl`, which has `count` rows of 3 to 9 tokens.
    fn with_rows(count: usize) -> Self {
        let scratch = Scratch::new();
        let row = |row: usize| Vec::from_iter((0..3 + row % 7).map(|at| (row * 5 + at * at) % 50));
        scratch.write("data.jsonl", json_lines((0..count).map(|at| json!({"input_ids": row(at)}))));
        scratch
    }

    /// `train` with `flags` on this model, on the CPU. Paths are relative to the model's folder.
    fn train(&self, flags: &str) -> Command {
        self.train_with(Command::new(command_line()), "cpu", flags)
    }

    /// Any subcommand, in the model's folder and on the CPU.
    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(command_line());
        command.args(arguments.split_whitespace()).current_dir(self.path()).env("CUDA_VISIBLE_DEVICES", "");
        command
    }

    fn train_with(&self, launcher: Command, device: &str, flags: &str) -> Command {
        let mut command = with(launcher, ["train", "--device", device, "--model", "."]);
        command.args(flags.split_whitespace()).current_dir(self.path());
        command
    }
}

fn json_lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

fn stderr_of(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

fn column(records: &[Value], field: &str) -> Vec<f64> {
    records.iter().map(|record| record[field].as_f64().unwrap()).collect()
}

#[track_caller]
fn assert_near(found: &[f64], expected: &[f64], tolerance: f64) {
    let is_near =
        found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(is_near, "{found:?}, not {expected:?}");
}

fn check_reference(launcher: Command, device: &str, mesh: &str) {
    let model = Scratch::new();
    model.write("data", json_lines(rows(&tiny("llama")).iter().map(|row| json!({"input_ids": row}))));
    let losses = Vec::from_iter(expected(&tiny("llama"), "train_losses").iter().map(|&loss| f64::from(loss)));
    let (steps, batch) = (losses.len(), rows(&tiny("llama")).len());
    let flags = format!(
        "--data data --steps {steps} --batch {batch} --lr 1e-3 --betas 0.9,0.95 --weight-decay 0.1 --clip 1 --dtype f32"
    );
    let found = records(&mut model.train_with(launcher, device, &format!("{flags} {mesh} --out run")));
    assert_eq!(column(&found, "step"), Vec::from_iter((1..=steps).map(|step| step as f64)));
    assert_near(&column(&found, "loss"), &losses, 2e-5);
}

#[test]
fn oracle_training_gives_the_reference_losses() {
    check_reference(Command::new(command_line()), "cpu", "--ranks 2");
    check_reference(
        Command::new(command_line()),
        "cpu",
        "--mesh pp=2,cp=2 --interleave 2 --recompute --offload",
    );
    #[cfg(feature = "mpi")]
    check_reference(crate::support::mpirun(4, command_line()), "cpu", "--mesh fsdp=2,tp=2");
}

#[test]
#[ignore = "needs a GPU"]
fn oracle_gpu_training_gives_the_reference_losses() {
    check_reference(Command::new(command_line()), "cuda", "--ranks 2");
}

#[test]
fn oracle_a_config_is_enough_to_learn_from_and_to_explain() {
    let model = Scratch::with_rows(4);
    fs::remove_file(model.file("model.safetensors")).unwrap();
    assert_refused(&mut model.train("--data data.jsonl"), "has no model.safetensors");
    let flags = "--data data.jsonl --from-scratch --steps 40 --batch 4 --lr 0.01 --warmup-steps 4 --schedule cosine --min-lr 0.002";
    let found = records(&mut model.train(flags));
    let (losses, rates) = (column(&found, "loss"), column(&found, "lr"));
    assert!(
        (losses[0] - (model.size("vocab_size") as f64).ln()).abs() < 0.2 && losses[39] < 0.5,
        "{losses:?}"
    );
    assert_near(&[rates[0], rates[3], rates[22]], &[0.0025, 0.01, 0.006], 1e-12);

    let mut explain =
        with(Command::new(command_line()), ["explain", "--work", "train", "--ranks", "2", "--model"]);
    let plan = output_of(explain.arg(model.path()));
    assert!(
        plan.contains("reduce-scatter over fsdp") && plan.contains("input state.optimizer.steps"),
        "{plan}"
    );
    let unfolded = output_of(explain.arg("--json"));
    assert!(unfolded.contains("state.optimizer.second"), "{unfolded}");
}

#[test]
fn oracle_a_step_whose_gradients_overflow_is_skipped_and_says_so() {
    let output = Scratch::with_rows(2)
        .train("--data data.jsonl --ranks 2 --steps 3 --lr 1e30 --json")
        .output()
        .unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let skipped = out.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["skipped"].as_bool());
    assert_eq!(Vec::from_iter(skipped.flatten()), [false, true, true], "{out}{err}");
    assert_eq!(err.matches("step 2 changed nothing, as the norm of its gradients is").count(), 1, "{err}");
}

#[test]
fn oracle_the_defaults_spare_a_pretrained_model_and_shuffle() {
    let model = Scratch::with_rows(7);
    let run =
        |flags: &str| records(&mut model.train(&format!("--data data.jsonl --batch 1 --no-save {flags}")));
    assert_eq!(run(""), run("--lr 2e-5 --weight-decay 0 --shuffle --dtype f32"));
    assert_eq!(run("--lr 0.01"), run("--lr 0.01 --weight-decay 0"));
    assert_eq!(run("--from-scratch"), run("--from-scratch --lr 3e-4 --weight-decay 0.1"));
    assert_ne!(column(&run(""), "tokens"), column(&run("--no-shuffle"), "tokens"));
    assert!(!model.file("runs").exists());
}

#[test]
#[ignore = "needs a GPU"]
fn oracle_gpu_training_is_in_bf16_by_default() {
    let model = Scratch::with_rows(7);
    let run = |flags: &str| {
        let flags = format!("--data data.jsonl --ranks 2 --no-save {flags}");
        records(&mut model.train_with(Command::new(command_line()), "cuda", &flags))
    };
    assert_eq!(run(""), run("--dtype bf16"));
    assert_ne!(run(""), run("--dtype f32"));
}

#[test]
fn oracle_bad_flags_are_refused() {
    let model = Scratch::with_rows(2);
    for (flags, cause) in [
        ("--steps 0", "--steps"),
        ("--lr -1", "0 or more"),
        ("--lr nan", "0 or more"),
        ("--betas 0.9", "two numbers"),
        ("--dropout 1", "below 1"),
        ("--momentum 0.9", "--momentum needs --optimizer sgd"),
        ("--min-lr 0", "--min-lr needs --schedule cosine"),
        ("--seq-len 1000000", "past the model's context"),
        ("--batch 1000000000000", "at most 268435456 tokens"),
        ("--batch 2 --micro-batches 3", "has no 3 micro-batches"),
        ("--dtype f16", "train in bf16 or f32"),
        ("--freeze nothing", "`*nothing` matches nothing"),
        ("--mesh ep=2", "the axis `ep`"),
        ("--interleave 2", "needs a mesh with the axis `pp`"),
        ("--mesh pp=2 --interleave 99", "needs 198 chunks"),
        ("--no-save --keep 1", "cannot be used with"),
        ("--save-minutes 0", "above 0"),
        ("--resume", "required arguments"),
        ("--memory-limit 1kB", "the smallest limit that would fit"),
        ("--out .", "holds the model to start from"),
        ("--out data.jsonl", "cannot use the folder"),
    ] {
        assert_refused(&mut model.train(&format!("--data data.jsonl {flags}")), cause);
    }
}
