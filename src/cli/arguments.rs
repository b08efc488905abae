//! The flags that several commands share.

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};
use shardstep::models::{Config, Files, Generator, Limits, Pretrained, Result};
use shardstep::{Check, Job, Launch, Links};
use shardstep_device::Properties;
use shardstep_training::check_mesh;

use super::model::Source;

/// The first compute capability with tensor cores for `bf16`.
const BF16_CAPABILITY: u32 = 80;

/// The flags that say which model is meant, and what its plan must respect.
#[derive(Args)]
pub struct Common {
    #[command(flatten)]
    pub source: Source,
    /// The type to compute in [default: the config's; for training, bf16 on GPUs that have it, or else f32]
    #[arg(long, value_enum)]
    dtype: Option<DType>,
    /// Quantise the layers' matrices as they are loaded, which halves their memory
    #[arg(long, value_enum, value_name = "TYPE")]
    quantize: Option<Quantize>,
    /// The most that a rank may hold, such as 40GiB, with all that CUDA takes. The planner then places the weights
    #[arg(long, value_name = "SIZE", value_parser = byte_count)]
    pub memory_limit: Option<usize>,
    /// Price plans for this kind of GPU, such as h100, h200, a100 or b200 [default: the job's own, or else h100]
    #[arg(long, value_name = "NAME")]
    gpu: Option<String>,
    /// Price plans by the figures that `shardstep links` saved
    #[arg(long, value_name = "FILE")]
    links: Option<PathBuf>,
    /// Print each result as a line of JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Quantize {
    Fp8,
}

impl Common {
    pub fn dtype(&self) -> Option<shardstep::DType> {
        self.dtype.map(Into::into)
    }

    pub fn quantizes(&self) -> bool {
        self.quantize.is_some()
    }

    /// The type that a training step computes in. All ranks call this together.
    pub fn training_dtype(&self, job: &Job) -> Result<shardstep::DType> {
        let gpu = job.gpu().map(Properties::of).transpose()?;
        let has_bf16 = match gpu {
            Some(gpu) => !job.any(gpu.capability < BF16_CAPABILITY)?,
            None => false,
        };
        Ok(self.dtype().unwrap_or(if has_bf16 { shardstep::DType::BF16 } else { shardstep::DType::F32 }))
    }

    /// Runs `work` with the links that were asked for.
    pub fn run(&self, launch: Launch, work: impl Fn(&Job) -> Result + Sync) -> Result {
        let links = self.links();
        // An error from within the job is reported once, however many processes there are.
        let work = |job: &Job| links.clone().map_err(Into::into).and_then(|_| work(job));
        Ok(self.with_gpu(launch).links(links.clone().unwrap_or_default()).run(work)?)
    }

    pub fn with_gpu(&self, launch: Launch) -> Launch {
        self.gpu.as_deref().into_iter().fold(launch, Launch::gpu)
    }

    /// The model, with the config that all ranks agree on.
    pub fn find_model(&self, job: &Job, wanted: Files, trains: bool) -> Result<Pretrained> {
        self.check_mesh(job, None, trains)?;
        let model = self
            .source
            .find(job, wanted, |config| if self.quantizes() { config.with_fp8() } else { Ok(config) })?;
        if model.config.is_multimodal() && job.rank() == 0 {
            eprintln!(
                "note: {} is a multimodal model, of which shardstep runs only the text model",
                self.source.model
            );
        }
        self.check_mesh(job, Some(&model.config), trains)?;
        Ok(model)
    }

    pub fn generator<'a>(&self, job: &'a Job) -> Generator<'a> {
        self.memory_limit.into_iter().fold(Generator::new(job), Generator::memory_limit)
    }

    /// Refuses an axis without a meaning, unless the planner is to give it one. Most mistakes show without the
    /// `config`, and so before a download.
    pub fn check_mesh(&self, job: &Job, config: Option<&Config>, trains: bool) -> Result {
        if self.memory_limit.is_none() { check_mesh(job, config, trains) } else { Ok(()) }
    }

    pub fn links(&self) -> shardstep::Result<Links> {
        self.links.as_ref().map_or(Ok(Links::new()), Links::load)
    }
}

/// The flags that say which ranks there are.
#[derive(Args)]
pub struct Ranks {
    /// How many ranks there are; they run as threads, unless mpirun started a process for each
    #[arg(long, value_name = "N")]
    ranks: Option<NonZeroUsize>,
    /// How the ranks divide the work: dp splits the batch, tp the weights, fsdp both, ep the experts, pp the layers,
    /// and cp the tokens of a training row; `auto` takes the fastest that fits, except in `eval`, `export` and `links`
    /// [default: tp=*, or fsdp=* for training]
    #[arg(long, value_name = "dp=2,tp=2")]
    mesh: Option<String>,
}

impl Ranks {
    /// Whether the command is to choose the mesh.
    pub fn are_auto(&self) -> bool {
        self.mesh.as_ref().is_some_and(|mesh| mesh.trim().eq_ignore_ascii_case("auto"))
    }

    /// A job that has yet to choose its mesh starts on the default one.
    pub fn launch(&self, default_mesh: &str) -> Launch {
        let launch = Launch::new(self.mesh.as_deref().filter(|_| !self.are_auto()).unwrap_or(default_mesh));
        self.ranks.into_iter().fold(launch, |launch, ranks| launch.ranks(ranks.get()))
    }
}

/// The flags that say how the ranks run.
#[derive(Args)]
pub struct Running {
    /// Where to compute
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    device: Device,
    /// How long a rank waits for another
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Let processes on one host read each other's GPU memory, instead of using NCCL
    #[arg(long)]
    peer_memory: bool,
}

impl Running {
    pub fn apply(&self, launch: Launch) -> Launch {
        let launch = self.timeout.into_iter().fold(launch, Launch::timeout).peer_memory(self.peer_memory);
        match self.device {
            Device::Auto => launch,
            Device::Cpu => launch.device(shardstep::Device::Cpu),
            Device::Cuda => launch.device(shardstep::Device::Cuda),
        }
    }
}

/// The flags that size the engine.
#[derive(Args)]
pub struct Capacity {
    /// The most answers that are under way at once; further prompts wait [default: 256, or fewer for fewer prompts]
    #[arg(long, value_name = "N")]
    max_running: Option<NonZeroUsize>,
    /// The most tokens of a prompt with its answer [default: the model's context, if the cache holds that]
    #[arg(long, value_name = "N")]
    max_length: Option<NonZeroUsize>,
    /// The most tokens in the key-value cache [default: what free memory holds, or what the prompts need]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<NonZeroUsize>,
}

impl Capacity {
    pub fn apply(&self, mut limits: Limits) -> Limits {
        limits.running = self.max_running.map_or(limits.running, NonZeroUsize::get);
        limits.length = self.max_length.map(NonZeroUsize::get).into_iter().chain(limits.length).min();
        limits.cache_tokens = self.cache_tokens.map(NonZeroUsize::get).or(limits.cache_tokens);
        limits
    }
}

/// The flags that look inside a job.
#[derive(Args)]
#[command(next_help_heading = "Looking inside")]
pub struct Inspection {
    /// Write all ranks' timeline, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Run op by op, and stop at the first NaN or difference between replicas; slow
    #[arg(long)]
    debug: bool,
    /// As --debug, and write the hash of every op's result
    #[arg(long, value_name = "FILE", conflicts_with = "compare_hashes")]
    record_hashes: Option<PathBuf>,
    /// As --debug, and also stop at the first op that differs from the recorded run
    #[arg(long, value_name = "FILE")]
    compare_hashes: Option<PathBuf>,
}

impl Inspection {
    pub fn compares(&self) -> bool {
        self.compare_hashes.is_some()
    }

    pub fn apply(&self, launch: Launch) -> Launch {
        let check = (self.record_hashes.clone().map(Check::Record))
            .or(self.compare_hashes.clone().map(Check::Compare))
            .or(self.debug.then_some(Check::Values));
        self.trace.iter().fold(check.into_iter().fold(launch, Launch::debug), Launch::trace)
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Device {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DType {
    F32,
    Bf16,
    F16,
}

impl From<DType> for shardstep::DType {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::F32 => shardstep::DType::F32,
            DType::Bf16 => shardstep::DType::BF16,
            DType::F16 => shardstep::DType::F16,
        }
    }
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e7).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number from 0.001 to 10000000")
}

/// A number of bytes, perhaps with a unit: `GB` counts in thousands, and `GiB` or a bare `G` in 1,024s.
pub fn byte_count(text: &str) -> Result<usize, &'static str> {
    const EXPECTED: &str = "expected a number of bytes, or a size such as 512MiB or 1.5GB";
    let text = text.trim().to_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim_start();
    let power = unit.chars().next().and_then(|prefix| "kmgt".find(prefix)).map_or(0, |at| at as i32 + 1);
    let base: f64 = match (power, &unit[usize::from(power > 0)..]) {
        (0, "") | (_, "b") => 1000.0,
        (1.., "" | "ib") => 1024.0,
        _ => return Err(EXPECTED),
    };
    Ok((number.parse::<f64>().map_err(|_| EXPECTED)? * base.powi(power)) as usize)
}

#[cfg(test)]
mod tests {
    use super::byte_count;

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        for (text, bytes) in
            [("123", 123), ("7 B", 7), ("1.5GB", 1_500_000_000), ("2MiB", 2 << 20), ("40g", 40 << 30)]
        {
            assert_eq!(byte_count(text), Ok(bytes));
        }
        for text in ["", "GB", "-1", "1,5GB", "1e9", "3 apples", "1.2.3", "5é", "1ib"] {
            assert!(byte_count(text).is_err(), "{text}");
        }
    }
}
