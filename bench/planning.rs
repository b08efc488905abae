//! Times the planner, on the CPU and with nothing cached. It prints a line of JSON for each case.

use std::{fs, time::Instant};

use serde_json::json;
use shardstep::models::{Config, Generator, Result};
use shardstep::{DType, Launch, Optimizer, Schedule, Tensor, scan};
use shardstep_training::{Layout, Training};

/// Each mesh axis replicates a matrix, or cuts one of its dimensions.
const SPLITS: [Option<usize>; 3] = [None, Some(0), Some(1)];

/// The times of `Step::plan` for a product, over every way to place its two operands on three axes.
fn products() -> Result<Vec<f64>> {
    Ok(Launch::new("a=2,b=2,c=2").plan(|job| {
        let matrix = |way: usize| {
            let splits = ["a", "b", "c"].into_iter().zip([way % 3, way / 3 % 3, way / 9]);
            let splits = splits.filter_map(|(axis, split)| Some((SPLITS[split]?, axis)));
            let zeros = job.create(|| Tensor::zeros([4096, 4096], DType::F32));
            splits.fold(zeros, |matrix, (dim, axis)| matrix.shard("*", dim, axis)).shapes()
        };
        let matrices = (0..27).map(matrix).collect::<shardstep::Result<Vec<_>>>()?;
        let mut times = Vec::new();
        for (a, b) in matrices.iter().flat_map(|a| matrices.iter().map(move |b| (a, b))) {
            let start = Instant::now();
            job.step(Tensor::matmul).plan(a, b)?;
            times.push(start.elapsed().as_secs_f64() * 1e3);
        }
        times.sort_by(f64::total_cmp);
        Ok(times)
    })?)
}

/// The config of a Llama with the widths of 70B.
fn llama(layers: usize) -> Result<Config> {
    let config = json!({
        "model_type": "llama", "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672,
        "num_hidden_layers": layers, "num_attention_heads": 64, "num_key_value_heads": 8,
    });
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("config.json"), config.to_string())?;
    Config::read(folder.path())
}

/// The seconds from a config to the reports of its decode and prefill steps.
fn decode(config: Config, memory_limit: Option<usize>) -> Result<f64> {
    let start = Instant::now();
    Launch::new("dp=16,fsdp=8,tp=8").plan(|job| {
        let generator = memory_limit.into_iter().fold(Generator::new(job), Generator::memory_limit);
        generator.plans(&config, DType::BF16, 1024, 2048)
    })?;
    Ok(start.elapsed().as_secs_f64())
}

/// The same for its training step.
fn train(config: Config, mesh: &str, rows: usize, micro_batches: usize) -> Result<f64> {
    let work = Training {
        rows,
        length: 1024,
        micro_batches,
        interleave: 1,
        recompute: false,
        offload: false,
        dtype: DType::BF16,
        base_dtype: DType::BF16,
        layout: Layout::Padded,
        dropout: 0.0,
        seed: 0,
        optimizer: Optimizer::adamw(0.9, 0.95, 1e-8).weight_decay(0.1).clip(1.0),
        schedule: Schedule::new(3e-4),
        memory_limit: None,
        is_of_version_1: false,
    };
    let start = Instant::now();
    Launch::new(mesh).plan(|job| work.plan(job, &config))?;
    Ok(start.elapsed().as_secs_f64())
}

/// The median milliseconds to plan a recurrence of so many `steps`, with its gradient.
fn recurrence(steps: usize) -> Result<f64> {
    Ok(Launch::new("dp=4,tp=2").plan(|job| {
        let weight = job.create(|| Tensor::zeros([1024, 1024], DType::BF16)).shard("*", 1, "tp").shapes()?;
        let xs =
            job.create(|| Tensor::zeros([steps, 256, 1024], DType::BF16)).shard("*", 1, "dp").shapes()?;
        let learn = |weight: &Tensor, xs: Tensor| {
            let cell = |hidden: Tensor, x: Tensor| ((x + hidden.matmul(*weight)).tanh(), ());
            scan(Tensor::zeros([256, 1024], DType::BF16), &xs, cell).0.square().mean(..).grad(weight)
        };
        let mut times = Vec::new();
        for _ in 0..21 {
            let start = Instant::now();
            job.step(learn).plan(&weight, &xs)?;
            times.push(start.elapsed().as_secs_f64() * 1e3);
        }
        times.sort_by(f64::total_cmp);
        Ok(times[times.len() / 2])
    })?)
}

fn peak_megabytes() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no peak memory is known")?;
    Ok(line.trim_end_matches("kB").trim().parse::<u64>()? * 1024 / 1_000_000)
}

fn main() -> Result {
    let empty = tempfile::tempdir()?;
    // SAFETY: no other thread has started.
    unsafe { std::env::set_var("SHARDSTEP_CACHE", empty.path()) };
    let times = products()?;
    println!(
        "{}",
        json!({"work": "matmul", "median_ms": times[times.len() / 2], "p99_ms": times[times.len() * 99 / 100]})
    );
    for steps in [8, 2048] {
        println!("{}", json!({"work": "recurrence", "steps": steps, "median_ms": recurrence(steps)?}));
    }
    let report = |work: &str, seconds: f64| -> Result {
        println!("{}", json!({"work": work, "seconds": seconds, "peak_mb": peak_megabytes()?}));
        Ok(())
    };
    // The peak only grows, so these are in the order of their memory.
    report("decode", decode(llama(80)?, None)?)?;
    report("decode under a limit", decode(llama(80)?, Some(6 << 30))?)?;
    report("8 micro-batches", train(llama(80)?, "pp=8,fsdp=16,tp=8", 128, 8)?)?;
    report("64 micro-batches", train(llama(80)?, "pp=8,fsdp=16,tp=8", 1024, 64)?)?;
    report("train", train(llama(80)?, "dp=8,fsdp=16,tp=8", 512, 1)?)?;
    report("decode of 800 layers", decode(llama(800)?, None)?)
}
