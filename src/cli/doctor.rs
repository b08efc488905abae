//! `shardstep doctor`: what this host has, and whether its ranks can add up a number.

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

use clap::Args;
use serde::Serialize;
use shardstep::models::Result;
use shardstep::{Device, Job, Launch, Tensor, ndarray::Array1};
use shardstep_collectives::find_nccl;
use shardstep_device::{Compiler, Error, Found, Properties, find_cublas, find_driver, gpu_count};

use super::{arguments::Running, output::print};

/// Ample for a sum, and short enough to wait for.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Doctor {
    /// How many ranks, as threads, test an all-reduce [default: one for each GPU, and at least 2]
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
        let gpus =
            Vec::from_iter((0..gpu_count().unwrap_or(0)).filter_map(|index| Properties::of(index).ok()));
        let capability = gpus.first().map(|gpu| gpu.capability);
        let compilers = gpus.iter().map(|gpu| Ok(Compiler::shared(gpu.capability)?.library().clone()));
        let nvrtc = compilers.reduce(|first, other| first.and_then(|first| other.and(Ok(first))));
        let nvrtc = nvrtc.unwrap_or_else(|| Ok(Compiler::new(None)?.library().clone()));
        let mpi = shardstep_launch::mpi_library()
            .map(|version| Found { path: PathBuf::new(), version })
            .ok_or_else(|| {
                Error::Missing("this build has no MPI".into())
                    .remedied_by("build with `--features mpi` to run under mpirun or srun")
            });
        let libraries = vec![
            Library::new("driver", find_driver()),
            Library::new("NVRTC", nvrtc),
            Library::new("cuBLASLt", find_cublas(capability)),
            Library::new("NCCL", find_nccl()),
            Library::new("MPI", mpi),
        ];
        let gpus = gpus.into_iter().map(|gpu| Gpu {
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
    fn new(name: &'static str, found: Result<Found, Error>) -> Self {
        let (problem, remedy) = match found {
            Ok(Found { path, version }) => {
                let path = Some(path.display().to_string()).filter(|path| !path.is_empty());
                return Library { name, version: Some(version), path, ..Library::default() };
            }
            Err(Error::Unusable { problem, remedy }) => (problem, remedy),
            Err(Error::NoGpu(problem)) => {
                (problem, "jobs run on the CPU; a GPU needs NVIDIA's driver for CUDA 12.4 or later".into())
            }
            Err(other) => (other.to_string(), "mend that, or pass `--device cpu`".into()),
        };
        Library { name, problem: Some(problem), remedy: Some(remedy), ..Library::default() }
    }
}
