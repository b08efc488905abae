//! `shardstep generate`, as each rank runs it.

use std::{
    io,
    path::Path,
    time::{Duration, Instant},
};

use serde::Serialize;
use shardstep::Job;
use shardstep_models::{
    ChatTemplate, Config, Generator, Loaded, Model, Request, Result, Sampling, Timing, Tokenizer, Wanted,
    Workload, end_ids,
};

use super::{
    arguments::Generate,
    output::Printer,
    prompts::Encoder,
    sharing::{find_model, from_first_rank},
};

pub const DEFAULT_MESH: &str = "tp=*";

/// The line of `--stats`. Counts and bytes are those of rank 0.
#[derive(Serialize)]
struct Stats {
    device: String,
    ranks: usize,
    load_seconds: f64,
    prefill_seconds: f64,
    first_step_seconds: Option<f64>,
    decode_tokens: usize,
    decode_tokens_per_second: Option<f64>,
    compiles: usize,
    captures: usize,
    peak_bytes: usize,
    weight_bytes: u64,
    cache_bytes: usize,
}

impl Generate {
    pub fn launch(&self) -> Result {
        let launch = self.inspection.apply(self.running.apply(self.ranks.launch(DEFAULT_MESH)));
        self.common.run(launch, |job| self.run(job))
    }

    fn run(&self, job: &Job) -> Result {
        let memory_limit = self.common.memory_limit;
        self.common.check_mesh(job, None, false)?;
        let folder = find_model(job, &self.common.model, Wanted::Weights)?;
        let config = Config::read(&folder)?;
        self.common.check_mesh(job, Some(&config), false)?;
        job.agree("the model's config", &config)?;
        let (prompts, tokenizer) = self.share_prompts(job, &config, &folder)?;
        let end_ids = if self.ignore_eos { Vec::new() } else { end_ids(&folder)? };
        let request = Request {
            prompts,
            max_new_tokens: self.max_new_tokens,
            end_ids,
            sampling: self.sampling(),
            memory_limit,
        };
        job.agree("the request", &request)?;
        let work = Workload::of(&request, &config)?;

        let start = Instant::now();
        let Loaded { model, bytes, plan } =
            Model::load(job, config, &folder, self.common.dtype(), Some(work))?;
        let loading = start.elapsed();
        let mut generator = Generator::new(job, &model, &request, plan.as_ref())?;
        let cache_bytes = generator.cache_bytes();
        if job.rank() != 0 {
            return generator.run(|_| Ok(())).map(drop);
        }
        let mut printer = Printer::new(io::stdout(), self.common.json, &request.prompts, tokenizer.as_ref());
        let timing = generator.run(|event| printer.record(event))?;
        if self.stats {
            eprintln!("{}", serde_json::to_string(&Stats::new(job, loading, timing, bytes, cache_bytes))?);
        }
        Ok(())
    }

    /// The ids of the prompts, and on rank 0 the tokenizer. Only that rank has standard input.
    fn share_prompts(
        &self,
        job: &Job,
        config: &Config,
        folder: &Path,
    ) -> Result<(Vec<Vec<u32>>, Option<Tokenizer>)> {
        let mut tokenizer = None;
        let prompts = from_first_rank(job, || {
            tokenizer = Tokenizer::read(folder)?;
            let chat = self.chat.then(|| ChatTemplate::read(folder)).transpose()?;
            let encoder = Encoder { config, tokenizer: tokenizer.as_ref(), chat };
            encoder.encode(&self.prompts)
        })?;
        Ok((prompts, tokenizer))
    }

    fn sampling(&self) -> Sampling {
        let temperature = self.temperature.unwrap_or(if self.top_p.is_some() { 1.0 } else { 0.0 });
        Sampling { temperature, top_p: self.top_p, seed: self.seed }
    }
}

impl Stats {
    fn new(job: &Job, loading: Duration, timing: Timing, weight_bytes: u64, cache_bytes: usize) -> Self {
        let (usage, tokens) = (job.usage(), timing.later_tokens);
        Stats {
            device: job.device().to_string(),
            ranks: job.ranks(),
            load_seconds: loading.as_secs_f64(),
            prefill_seconds: timing.prefill.as_secs_f64(),
            first_step_seconds: timing.first_step.map(|time| time.as_secs_f64()),
            decode_tokens: tokens,
            decode_tokens_per_second: (tokens > 0).then(|| tokens as f64 / timing.later_steps.as_secs_f64()),
            compiles: usage.compiles,
            captures: usage.captures,
            peak_bytes: usage.peak_bytes,
            weight_bytes,
            cache_bytes,
        }
    }
}
