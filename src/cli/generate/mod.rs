//! `shardstep generate`: its flags, and what each rank does with them.

mod answers;
mod lines;
mod prompts;

use std::{
    path::PathBuf,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use clap::{ArgMatches, Args};
use serde::Serialize;
use shardstep::models::{
    Files, Generator, Limits, Model, Pretrained, Prompt, Request, Result, Statistics, Tokenizer,
};
use shardstep::{Array, DType, Data, Job};

use self::{
    answers::Printer,
    prompts::{Encoder, PromptSource},
};
use super::{
    arguments::{Common, Inspection, Ranks, Running},
    sharing::from_first_rank,
};

pub const DEFAULT_MESH: &str = "tp=*";

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Generate {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    ranks: Ranks,
    #[command(flatten)]
    running: Running,
    /// A text to continue; repeatable. With no prompt, each line of standard input is one
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// A prompt as token ids; repeatable
    #[arg(long, value_name = "5,7,9", value_parser = token_ids, conflicts_with = "chat")]
    prompt_ids: Vec<TokenIds>,
    /// A file with a prompt on each line; repeatable
    #[arg(long, value_name = "FILE|-")]
    prompt_file: Vec<PathBuf>,
    /// The three kinds of prompt, in the order in which they were given.
    #[arg(skip)]
    prompts: Vec<PromptSource>,
    /// Wrap each prompt in the model's chat template, as a user's message
    #[arg(long)]
    chat: bool,
    /// The most tokens to add to each prompt
    #[arg(long, value_name = "N", default_value_t = 128)]
    max_new_tokens: usize,
    /// Go on past the end-of-text token
    #[arg(long)]
    ignore_eos: bool,
    /// Sample at this temperature; 0 is greedy [default: 0, or 1 with --top-p]
    #[arg(long, value_name = "X", value_parser = temperature)]
    temperature: Option<f32>,
    /// Sample only from the likeliest tokens that together have this probability
    #[arg(long, value_name = "X", value_parser = probability)]
    top_p: Option<f32>,
    /// The seed for sampling
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print times and memory use as a line of JSON on standard error
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    inspection: Inspection,
}

/// Under this name clap takes a list for one value, not for the values of one occurrence.
type TokenIds = Vec<u32>;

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
    weight_bytes: usize,
    cache_bytes: usize,
}

impl Generate {
    /// Merges the three flags of prompts into `prompts`.
    pub fn order_prompts(&mut self, matches: &ArgMatches) {
        let positions = |flag| matches.indices_of(flag).into_iter().flatten();
        let mut prompts: Vec<_> = (positions("prompt").zip(self.prompt.drain(..).map(PromptSource::Text)))
            .chain(positions("prompt_ids").zip(self.prompt_ids.drain(..).map(PromptSource::Ids)))
            .chain(positions("prompt_file").zip(self.prompt_file.drain(..).map(PromptSource::File)))
            .collect();
        prompts.sort_by_key(|(position, _)| *position);
        self.prompts = prompts.into_iter().map(|(_, source)| source).collect();
    }

    pub fn launch(&self) -> Result {
        let launch = self.inspection.apply(self.running.apply(self.ranks.launch(DEFAULT_MESH)));
        self.common.run(launch, |job| self.run(job))
    }

    fn run(&self, job: &Job) -> Result {
        let source = self.common.find_model(job, Files::Weights, false)?;
        let (prompts, tokenizer) = self.share_prompts(job, &source)?;
        let mut request = Request::new(prompts, self.max_new_tokens);
        request.end_ids = if self.ignore_eos { Vec::new() } else { source.end_ids()? };
        request.sampling.temperature =
            self.temperature.unwrap_or(if self.top_p.is_some() { 1.0 } else { 0.0 });
        (request.sampling.top_p, request.sampling.seed) = (self.top_p.unwrap_or(1.0), self.seed);
        job.agree("the request", &request)?;

        let dtype = self.common.dtype().map_or_else(|| source.dtype(), Ok)?;
        if !self.ranks.are_auto() {
            return self.answer(job, self.common.generator(job), (&source, dtype), &request, tokenizer);
        }
        let best =
            self.common.generator(job).meshes_for(&source.config, dtype, &limits(&request))?.swap_remove(0);
        if job.rank() == 0 {
            eprintln!("note: chose --mesh {}", best.mesh);
        }
        let job = &job.with_mesh(&best.mesh)?;
        self.answer(job, Generator::new(job), (&source, dtype), &request, tokenizer)
    }

    fn answer(
        &self,
        job: &Job,
        mut generator: Generator,
        (source, dtype): (&Pretrained, DType),
        request: &Request,
        tokenizer: Option<Tokenizer>,
    ) -> Result {
        let start = Instant::now();
        let model = generator.load(source, dtype, &limits(request))?;
        let loading = start.elapsed();
        // A thread does the printing, so that a slow reader holds up no step, and so no other rank.
        thread::scope(|scope| {
            let (sender, events) = mpsc::channel();
            let mut printer = Printer::new(self.common.json, &request.prompts, tokenizer.as_ref());
            let printing =
                scope.spawn(move || events.into_iter().try_for_each(|event| printer.record(event)));
            let printed = || printing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            let timing = generator.stream(&model, request, |event| {
                if job.rank() == 0 { Ok(sender.send(event)?) } else { Ok(()) }
            });
            drop(sender);
            match timing {
                // If printing failed, that is the cause.
                Err(error) => printed().and(Err(error)),
                Ok(timing) => from_first_rank(job, || {
                    printed()?;
                    if self.stats {
                        let stats = Stats::new(job, loading, timing, &model);
                        eprintln!("{}", serde_json::to_string(&stats)?);
                    }
                    Ok(())
                }),
            }
        })
    }

    /// The ids of the prompts, and on rank 0 the tokenizer. Only that rank has standard input.
    fn share_prompts(&self, job: &Job, source: &Pretrained) -> Result<(Vec<Vec<u32>>, Option<Tokenizer>)> {
        let mut tokenizer = None;
        let prompts = from_first_rank(job, || {
            tokenizer = Tokenizer::read(&source.tokenizer_folder)?;
            Encoder { config: &source.config, tokenizer: tokenizer.as_ref(), chat: self.chat }
                .encode(&self.prompts)
        })?;
        Ok((prompts, tokenizer))
    }
}

impl Stats {
    fn new(job: &Job, loading: Duration, timing: Statistics, model: &Model<Array>) -> Self {
        let bytes = |array: &Array| array.local_shape().iter().product::<usize>() * array.dtype().bytes();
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
            weight_bytes: model.named_arrays().into_iter().map(|(_, array)| bytes(array)).sum(),
            cache_bytes: timing.cache_bytes,
        }
    }
}

fn limits(request: &Request) -> Limits {
    Limits::of(&Vec::from_iter(
        request.prompts.iter().map(|ids| Prompt::new(ids.clone(), request.max_new_tokens)),
    ))
}

fn token_ids(text: &str) -> Result<TokenIds, String> {
    if text.trim().is_empty() {
        return Err("the prompt is empty".to_owned());
    }
    text.split(',').map(|id| id.trim().parse().map_err(|_| format!("{id:?} is not a token id"))).collect()
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (0.0..f32::INFINITY).contains(value))
        .ok_or("expected a number, 0 or more")
}

fn probability(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|&value| value > 0.0 && value <= 1.0)
        .ok_or("expected a number above 0, at most 1")
}
