//! Which device, libraries and GPUs a job chooses, on hosts that stand-ins make up.

use std::{env, path::Path, rc::Rc};

use shardstep_device::{Compiler, Library, find_cublas, find_driver};
use shardstep_launch::{Device, Rank, Result, run};

use crate::{
    stand_in::library_path,
    support::{Report, is_program, launchers, options, start, words},
};

const DRIVER: &str = "libcuda.so.1";
const NVRTC: &str = "libnvrtc.so.13";
const CUBLAS: &str = "libcublasLt.so.13";
/// CUDA_ERROR_STUB_LIBRARY.
const STUB: &str = "libcuda.so.1 STATUS=34";

/// Runs `work` with the default device, behind `launcher` on a host that has `libraries`.
fn on_host(libraries: &[&str], launcher: &[String], ranks: usize, work: fn(Rc<Rank>) -> Result) -> Report {
    let main = || run(&options(ranks, Device::Auto), work);
    if is_program() {
        return start(&[], main);
    }
    let folder = tempfile::tempdir().unwrap();
    let path = format!("LD_LIBRARY_PATH={}", library_path(folder.path(), libraries));
    start(&[&words("env -u CUDA_VISIBLE_DEVICES")[..], &[path], launcher].concat(), main)
}

fn print_choices(rank: Rc<Rank>) -> Result {
    let Some(gpu) = rank.gpu() else {
        eprintln!("on the CPU");
        return Ok(());
    };
    // Other libraries open the driver by its name.
    let driver = find_driver()?;
    assert_eq!(Library::open("the driver", &[DRIVER])?.found("cuInit", 0).path, driver.path);
    let nvrtc = &Compiler::shared(gpu.properties().capability)?.library().version;
    eprintln!("{}, NVRTC {nvrtc}, cuBLASLt {}", driver.version, find_cublas(None)?.version);
    Ok(())
}

#[track_caller]
fn assert_prints(report: &Report, line: &str) {
    report.assert_success();
    assert!(report.stderr.lines().any(|printed| printed == line), "no {line:?} in {}", report.stderr);
}

/// Whether this host has `name` itself, so that it cannot pass for one without.
fn is_installed(name: &str) -> bool {
    !is_program() && Library::open("it", &[name]).is_ok()
}

#[test]
fn a_card_that_cannot_be_used_stops_the_job_with_the_cause_and_the_remedy() {
    let cuda_12 = "libcuda.so.1 VERSION=12040";
    let mut hosts = vec![
        (vec!["libcuda.so.1 VERSION=12020"], "supports CUDA 12.2, but 12.4 or later is needed; install"),
        (vec!["libcuda.so.1 STATUS=999"], "did not start: the driver's words (CUDA error 999); see what"),
        (vec![STUB, "libcuda.so.1 STATUS=802"], "(CUDA error 802); start the service"),
        (
            vec!["libcuda.so.1 SM=990", NVRTC, CUBLAS],
            "an sm_990); run `pip install --upgrade nvidia-cuda-nvrtc`",
        ),
    ];
    if !is_installed("libnvrtc.so.12") {
        hosts.push((vec![cuda_12, NVRTC], "; run `pip install --upgrade nvidia-cuda-nvrtc-cu12`"));
    }
    if !is_installed("libcublasLt.so.12") {
        hosts.push((vec![cuda_12, "libnvrtc.so.12", CUBLAS], "cuBLASLt was not found"));
    }
    for (libraries, cause) in hosts {
        for launcher in launchers(2) {
            let report = on_host(&libraries, &launcher, 2, print_choices);
            report.assert_one_error(cause);
            report.assert_one_error("pass `--device cpu`");
        }
    }
}

#[test]
fn a_host_that_shows_no_card_runs_on_the_cpu() {
    let on_cpu = |libraries: &[&str], launcher: &str| {
        assert_prints(&on_host(libraries, &words(launcher), 1, print_choices), "on the CPU");
    };
    on_cpu(&["libcuda.so.1 STATUS=100 VERSION=11080"], "env");
    on_cpu(&["libcuda.so.1 STATUS=999"], "env CUDA_VISIBLE_DEVICES=");
    on_cpu(&["libcuda.so.1 STATUS=999"], "env CUDA_VISIBLE_DEVICES=-1");
    if !is_installed(DRIVER) && !Path::new("/dev/nvidiactl").exists() {
        on_cpu(&[STUB, NVRTC, CUBLAS], "env");
    }
}

#[test]
fn the_driver_is_found_behind_a_stub() {
    for stub in ["libcuda.so STATUS=34", STUB, "libcuda.so.1 STATUS=34 VERSION=0"] {
        let libraries = [stub, "libcuda.so.1 VERSION=13010", NVRTC, "libcublasLt.so.13 VERSION=130100"];
        assert_prints(&on_host(&libraries, &[], 1, print_choices), "CUDA 13.1, NVRTC 13.0, cuBLASLt 13.1.0");
    }
}

#[test]
fn the_libraries_suit_the_card_and_the_driver() {
    let toolkits = [
        "libnvrtc.so.13 SM=100",
        "libnvrtc.so.12 VERSION=12040 SM=70",
        "libnvrtc.so.12 VERSION=12080 SM=100",
        "libnvrtc-builtins.so.12.8",
        "libcublasLt.so.13 VERSION=130000",
        "libcublasLt.so.12 VERSION=120800",
    ];
    for (driver, choices) in [
        ("libcuda.so.1 SM=100", "CUDA 13.0, NVRTC 13.0, cuBLASLt 13.0.0"),
        ("libcuda.so.1 SM=100 VERSION=12080", "CUDA 12.8, NVRTC 12.8, cuBLASLt 12.8.0"),
        ("libcuda.so.1 SM=70", "CUDA 13.0, NVRTC 12.4, cuBLASLt 12.8.0"),
    ] {
        assert_prints(&on_host(&[&[driver], &toolkits[..]].concat(), &[], 1, print_choices), choices);
    }
}

#[test]
fn an_older_nccl_is_kept_from_memory_that_it_would_misuse() {
    let launcher = words("env -u NCCL_P2P_DIRECT_DISABLE NCCL_GRAPH_REGISTER=1");
    for (version, variables) in [
        (21903, "P2P_DIRECT_DISABLE=1 GRAPH_REGISTER=0"),
        (22203, "P2P_DIRECT_DISABLE=1 GRAPH_REGISTER=0"),
        (22304, "P2P_DIRECT_DISABLE= GRAPH_REGISTER=0"),
        (22707, "P2P_DIRECT_DISABLE= GRAPH_REGISTER=0"),
        (22803, "P2P_DIRECT_DISABLE= GRAPH_REGISTER=1"),
    ] {
        let nccl = format!("libnccl.so.2 VERSION={version}");
        let libraries = [DRIVER, NVRTC, CUBLAS, "libnccl.so.2 VERSION=21605", &nccl];
        assert_prints(
            &on_host(&libraries, &launcher, 2, |rank| rank.device_group(&[0, 1]).map(drop)),
            variables,
        );
    }
}

#[test]
fn threads_take_a_card_each() {
    let report = on_host(&[DRIVER, NVRTC, CUBLAS], &[], 4, |rank| {
        assert_eq!(usize::from(rank.gpu().unwrap().properties().uuid[0]), rank.index());
        assert!(env::var_os("CUDA_DEVICE_MAX_CONNECTIONS").is_some());
        Ok(())
    });
    report.assert_success();
}

#[cfg(feature = "mpi")]
mod under_mpirun {
    use super::*;
    use crate::support::mpirun;

    /// Each word of `visible` has the GPUs that a rank sees.
    fn bound_to(visible: &str) -> Report {
        let script =
            format!(r#"lists=({visible}); CUDA_VISIBLE_DEVICES=${{lists[OMPI_COMM_WORLD_RANK]}} exec "$@""#);
        let ranks = visible.split(' ').count();
        let launcher = [mpirun(ranks), ["bash", "-c", &script, "bash"].map(String::from).to_vec()].concat();
        on_host(&[DRIVER, NVRTC, CUBLAS], &launcher, 4, |rank| {
            let taken = rank.all_gather("a test", &rank.gpu().unwrap().properties().uuid[..1])?.concat();
            if rank.index() == 0 {
                eprintln!("{taken:?}, over sockets: {}", env::var_os("NCCL_HOSTID").is_some());
            }
            Ok(())
        })
    }

    #[test]
    fn processes_take_distinct_cards_where_there_are_enough() {
        assert_prints(&bound_to("0,1 2,3 0,1 2,3"), "[0, 2, 1, 3], over sockets: false");
        assert_prints(&bound_to("0,1 0,1 0,1 0"), "[1, 1, 0, 0], over sockets: true");
    }

    #[test]
    fn a_rank_without_a_card_does_not_take_the_others_to_the_cpu() {
        bound_to("0 1 '' 3").assert_one_error("rank 0 sees a GPU, but rank 2 sees none");
    }
}
