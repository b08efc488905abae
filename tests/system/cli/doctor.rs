//! `shardstep doctor`.

#[path = "../../stand_in/mod.rs"]
mod stand_in;

use std::process::Command;

use serde_json::Value;

use crate::support::{command_line, oracle, output_of};

fn report(command: &mut Command) -> Value {
    serde_json::from_str(&output_of(command.args(["doctor", "--json"]))).unwrap()
}

fn library(report: &Value, name: &str) -> Value {
    report["libraries"].as_array().unwrap().iter().find(|library| library["name"] == name).unwrap().clone()
}

#[test]
fn every_library_has_a_version_or_a_remedy_and_a_collective_runs() {
    let report = report(&mut Command::new(command_line()));
    for name in ["driver", "NVRTC", "cuBLASLt", "NCCL", "MPI"] {
        let library = library(&report, name);
        assert_ne!(
            library["version"].is_string(),
            library["problem"].is_string() && library["remedy"].is_string()
        );
    }
    assert_eq!(library(&report, "MPI")["version"].is_string(), cfg!(feature = "mpi"));
    let text = output_of(Command::new(command_line()).args(["doctor", "--ranks", "3", "--device", "cpu"]));
    assert!(text.ends_with("all-reduce  works among 3 ranks on cpu\n"), "{text}");
}

#[test]
fn a_collective_that_fails_is_an_error_after_the_report() {
    let mut command = Command::new(command_line());
    let output =
        command.args(["doctor", "--device", "cuda"]).env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(out.contains("NCCL") && out.ends_with("all-reduce  failed\n"), "{out}");
    assert!(
        output.status.code() == Some(1) && err.contains("the all-reduce failed: cannot use CUDA"),
        "{err}"
    );
}

#[test]
#[cfg(feature = "mpi")]
fn processes_print_one_report() {
    let text = output_of(crate::support::mpirun(3, command_line()).args(["doctor", "--device", "cpu"]));
    assert_eq!(text.matches("works among 3 ranks").count(), 1, "{text}");
}

#[test]
fn a_card_that_stops_jobs_is_reported_alike_and_the_cpu_is_the_way_round() {
    let folder = tempfile::tempdir().unwrap();
    let path = stand_in::library_path(folder.path(), &["libcuda.so.1 SM=990", "libnvrtc.so.13"]);
    let model = oracle().join("models/llama");
    let on_host = |arguments: &str| {
        let mut command = Command::new(command_line());
        command.env("LD_LIBRARY_PATH", &path).env_remove("CUDA_VISIBLE_DEVICES").args(arguments.split(' '));
        command
    };
    let doctor = on_host("doctor --json").output().unwrap();
    let job = on_host("generate --prompt a --model").arg(&model).output().unwrap();
    assert_eq!([doctor.status.code(), job.status.code()], [Some(1); 2]);
    let nvrtc = library(&serde_json::from_slice(&doctor.stdout).unwrap(), "NVRTC");
    let [problem, remedy] = ["problem", "remedy"].map(|field| nvrtc[field].as_str().unwrap());
    let error = String::from_utf8(job.stderr).unwrap();
    assert!(
        problem.contains("sm_990") && error.contains(&format!("{problem}; {remedy}")),
        "{nvrtc}\n{error}"
    );
    assert!(output_of(&mut on_host("doctor --device cpu")).ends_with("ranks on cpu\n"));
    output_of(on_host("explain --model").arg(&model));
}

#[test]
fn nccl_is_found_under_its_run_time_name_and_among_pips_wheels() {
    let folder = tempfile::tempdir().unwrap();
    let site = folder.path().join("lib/python3.12/site-packages");
    let (lib, file) = (site.join("nvidia/nccl/lib"), site.join("nvidia/nccl/lib/libnccl.so.2"));
    let built = stand_in::library_path(folder.path(), &["libnccl.so.2 VERSION=29907"]);
    std::fs::create_dir_all(lib.parent().unwrap()).unwrap();
    std::fs::rename(built, &lib).unwrap();
    let nccl = |variables: &[(&str, &std::path::Path)]| {
        library(
            &report(
                Command::new(command_line()).envs(variables.iter().copied()).env("CUDA_VISIBLE_DEVICES", ""),
            ),
            "NCCL",
        )
    };
    let mut ways = vec![("LD_LIBRARY_PATH", lib.as_path())];
    // One that the host has installed would come before the wheels.
    if nccl(&[])["version"].is_null() {
        ways.extend([("VIRTUAL_ENV", folder.path()), ("PYTHONPATH", &site)]);
    }
    for way in ways {
        let found = nccl(&[way]);
        assert_eq!(
            (found["version"].as_str(), found["path"].as_str()),
            (Some("2.99.7"), file.to_str()),
            "{way:?}"
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_is_described_and_runs_the_collective() {
    let mut commands = [
        Command::new(command_line()),
        #[cfg(feature = "mpi")]
        crate::support::mpirun(2, command_line()),
    ];
    for report in commands.iter_mut().map(report) {
        let gpu = &report["gpus"][0];
        assert!(
            gpu["multiprocessors"].as_u64() > Some(0) && gpu["memory_bytes"].as_u64() > Some(1 << 30),
            "{report}"
        );
        assert!(
            ["driver", "NVRTC", "cuBLASLt", "NCCL"]
                .iter()
                .all(|name| library(&report, name)["version"].is_string())
        );
        assert_eq!(report["collective"]["device"], "cuda");
    }
}
