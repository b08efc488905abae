//! The flags that look inside a job, and ranks that are given different jobs.

use std::{fs, process::Command};

use safetensors::SafeTensors;

use super::{Scratch, assert_refused, launchers, new_ids, with};
use crate::models::json;

fn run(launcher: fn() -> Command, model: &Scratch, device: &str, prompt: &str) -> Command {
    let mut command =
        with(launcher(), ["--device", device, "--prompt", prompt, "--max-new-tokens", "3", "--ignore-eos"]);
    command.env("OMPI_MCA_odls_base_sigkill_timeout", "0").arg("--model").arg(model.path());
    command
}

fn check_inspection(device: &str, launcher: fn() -> Command) {
    let model = Scratch::new();
    let [hashes, timeline] = ["hashes", "timeline"].map(|name| model.path().join(name));
    let run = |prompt| run(launcher, &model, device, prompt);
    let expected = new_ids(run("w1 w2").arg("--trace").arg(&timeline));
    assert!(
        json(timeline)["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .any(|event| event["name"] == "load" && event["pid"] == 1)
    );
    assert_eq!(new_ids(run("w1 w2").arg("--record-hashes").arg(&hashes)), expected);
    assert_eq!(new_ids(run("w1 w2").arg("--compare-hashes").arg(&hashes)), expected);
    assert_refused(
        run("w1 w3").arg("--compare-hashes").arg(&hashes),
        "the argument `batch.tokens` differs on rank 0",
    );

    let mut bytes = fs::read(model.path().join("model.safetensors")).unwrap();
    let (header, metadata) = SafeTensors::read_metadata(&bytes).unwrap();
    let start = 8 + header + metadata.info("model.norm.weight").unwrap().data_offsets.0;
    bytes[start..start + 4].fill(0xff);
    model.write("model.safetensors", bytes);
    assert_refused(run("w1 w2").arg("--debug"), "has a NaN on rank 0");
}

#[test]
fn oracle_a_model_is_traced_recorded_compared_and_debugged() {
    launchers().into_iter().for_each(|launcher| check_inspection("cpu", launcher));
}

#[test]
#[ignore = "needs a GPU"]
fn oracle_gpu_a_model_is_traced_recorded_compared_and_debugged() {
    check_inspection("cuda", launchers()[0]);
}

#[test]
#[cfg(feature = "mpi")]
fn oracle_processes_with_different_configs_or_flags_are_told_the_field() {
    use crate::support::{command_line, mpirun};

    let (usual, other) = (Scratch::new(), Scratch::new());
    other.configure("rms_norm_eps", 0.5);
    for (model, seed, cause) in
        [(&other, "0", "disagree in the model's config"), (&usual, "1", "but rank 1 has seed: 1")]
    {
        let flags = ["generate", "--device", "cpu", "--prompt", "w1", "--model"];
        let mut command = with(mpirun(1, command_line()), flags);
        command.arg(usual.path()).args([":", "-np", "1"]).arg(command_line()).args(flags).arg(model.path());
        assert_refused(command.args(["--seed", seed]), cause);
    }
}
