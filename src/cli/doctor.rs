//! `shardstep doctor`: what this host has, and whether its ranks can add up a number.

use std::{fmt::Display, num::NonZeroUsize, path::PathBuf, time::Duration};

use clap::Args;
use serde::Serialize;
use shardstep::{Device, Job, Launch, Tensor, ndarray::Array1};
use shardstep_collectives::find_nccl;
use shardstep_device::{Compiler, Found, Properties, driver_version, find_cublas, find_cudnn, gpu_count};
use shardstep_models::Result;

use super::{arguments::Running, output::print};

/// Ample for a sum, and short enough to wait for.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Doctor {
    /// How many threads test a collective [default: one for each GPU, and at least 2]
    #[arg(long, value_name = "N")]
    ranks: Option<NonZeroUsize>,
    #[command(flatten)]
    running: Running,
    /// Print the report as a line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    gpus: Vec<Gpu>,
    libraries: Vec<Library>,
    collective: Trial,
}

#[derive(Serialize)]
struct Gpu {
    index: usize,
    name: String,
    capability: String,
    multiprocessors: usize,
    memory_bytes: usize,
}

/// It has a version, or else a problem and a remedy.
#[derive(Default, Serialize)]
struct Library {
    name: &'static str,
    version: Option<String>,
    path: Option<String>,
    problem: Option<String>,
    remedy: Option<String>,
}

/// It has ranks and a device, or else a problem.
#[derive(Clone, Default, Serialize)]
struct Trial {
    ranks: Option<usize>,
    device: Option<String>,
    problem: Option<String>,
}

impl Doctor {
    pub fn run(&self) -> Result {
        let mut launch = self.running.apply(Launch::new("all=*").timeout(TIMEOUT));
        if self.ranks.is_some() || shardstep_launch::launched_ranks()?.is_none() {
            launch =
                launch.ranks(self.ranks.map_or_else(|| gpu_count().unwrap_or(0).max(2), NonZeroUsize::get));
        }
        let trial = launch
            .run(add_up)
            .unwrap_or_else(|error| Trial { problem: Some(error.to_string()), ..Trial::default() });
        // Within a job, the report is printed once however many processes there are.
        Ok(Launch::new("all=*").device(Device::Cpu).run(|job| {
            job.on_first_rank(|| -> Result<String> {
                let report = Report::new(trial.clone());
                print(&if self.json { serde_json::to_string(&report)? + "\n" } else { report.text() })?;
                trial.problem.as_ref().map_or(Ok(String::new()), |problem| {
                    Err(format!("the all-reduce failed: {problem}").into())
                })
            })?;
            Ok(())
        })?)
    }
}

fn add_up(job: &Job) -> Result<Trial> {
    let ranks = job.ranks();
    let terms = job.array(&Array1::from_iter(1..=ranks as i64), &[(0, "all")])?;
    let sum = job.step(|terms: &Tensor| terms.sum(..)).run(&terms)?.item::<i64>()?;
    if sum != (1..=ranks as i64).sum::<i64>() {
        return Err(format!("the numbers from 1 to {ranks} added up to {sum}").into());
    }
    Ok(Trial { ranks: Some(ranks), device: Some(job.device().to_string()), problem: None })
}

impl Report {
    fn new(collective: Trial) -> Self {
        let cuda = driver_version().map_or(13, |(major, _)| major.min(13));
        let pip = |wheel: &str, is_suffixed: bool| {
            format!(
                "pip install {wheel}{}",
                if is_suffixed || cuda < 13 { format!("-cu{cuda}") } else { String::new() }
            )
        };
        let nameless = |version: String| Found { path: PathBuf::new(), version };
        let driver =
            gpu_count().and(driver_version()).map(|(major, minor)| nameless(format!("CUDA {major}.{minor}")));
        let mpi = shardstep_launch::mpi_library().map(nameless).ok_or("this build has no MPI");
        let libraries = vec![
            Library::new("driver", driver, "install NVIDIA's driver for CUDA 12.4 or later".into()),
            Library::new(
                "NVRTC",
                Compiler::shared().map(|nvrtc| nvrtc.library().clone()),
                pip("nvidia-cuda-nvrtc", false),
            ),
            Library::new("cuBLASLt", find_cublas(), pip("nvidia-cublas", false)),
            Library::new("NCCL", find_nccl(), pip("nvidia-nccl", true)),
            Library::new("cuDNN", find_cudnn(), "nothing needs it".into()),
            Library::new("MPI", mpi, "build with `--features mpi` to run under mpirun or srun".into()),
        ];
        let gpus =
            (0..gpu_count().unwrap_or(0)).filter_map(|index| Properties::of(index).ok()).map(|gpu| Gpu {
                index: gpu.ordinal,
                capability: format!("{}.{}", gpu.capability / 10, gpu.capability % 10),
                multiprocessors: gpu.multiprocessors,
                memory_bytes: gpu.total_bytes,
                name: gpu.name,
            });
        Report { version: env!("CARGO_PKG_VERSION"), gpus: gpus.collect(), libraries, collective }
    }

    fn text(&self) -> String {
        let mut rows = vec![("shardstep".to_owned(), self.version.to_owned())];
        for Gpu { index, name, capability, multiprocessors, memory_bytes } in &self.gpus {
            let gib = *memory_bytes as f64 / f64::from(1 << 30);
            let text = format!(
                "{name}, compute capability {capability}, {multiprocessors} multiprocessors, {gib:.1} GiB"
            );
            rows.push((format!("GPU {index}"), text));
        }
        for Library { name, version, path, problem, remedy } in &self.libraries {
            let parts: Vec<_> = [version, path, problem].into_iter().flatten().cloned().collect();
            rows.push((name.to_string(), parts.join(", ")));
            rows.extend(remedy.iter().map(|remedy| (String::new(), format!("-> {remedy}"))));
        }
        let outcome = match &self.collective {
            Trial { ranks: Some(ranks), device: Some(device), .. } => {
                format!("works among {ranks} ranks on {device}")
            }
            _ => "failed".into(),
        };
        rows.push(("all-reduce".into(), outcome));
        rows.iter().map(|(name, text)| format!("{name:11} {text}\n")).collect()
    }
}

impl Library {
    fn new(name: &'static str, found: Result<Found, impl Display>, remedy: String) -> Self {
        match found {
            Ok(Found { path, version }) => {
                let path = Some(path.display().to_string()).filter(|path| !path.is_empty());
                Library { name, version: Some(version), path, ..Library::default() }
            }
            Err(problem) => Library {
                name,
                problem: Some(problem.to_string()),
                remedy: Some(remedy),
                ..Library::default()
            },
        }
    }
}
