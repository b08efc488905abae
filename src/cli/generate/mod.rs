//! `shardstep generate`: its flags, and what each rank does with them.

mod lines;
mod prompts;
mod rows;

use std::{path::PathBuf, thread, time::Duration};

use clap::{ArgMatches, Args};
use serde::Serialize;
use shardstep::models::{Files, Limits, Model, Pretrained, Prompt, Result, Statistics, Tokenizer};
use shardstep::{Array, Data, Job};

use self::prompts::{Encoder, PromptSource};
use super::{
    arguments::{Capacity, Common, Inspection, Ranks, Running},
    driver::{self, Driver},
    loading::{self, Loaded},
    printer::Printer,
    sampling::Choosing,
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
    #[arg(long, value_name = "5,7,9", value_parser = token_ids, conflicts_with_all = ["chat", "system"])]
    prompt_ids: Vec<TokenIds>,
    /// A file with a prompt on each line, or of JSON Lines with `prompt` or `messages`; repeatable
    #[arg(long, value_name = "FILE|-")]
    prompt_file: Vec<PathBuf>,
    /// The three kinds of prompt, in the order in which they were given.
    #[arg(skip)]
    prompts: Vec<PromptSource>,
    /// Wrap each prompt in the model's chat template, as a user's message
    #[arg(long)]
    chat: bool,
    /// Put this system message before each prompt; implies --chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens to add to each prompt
    #[arg(long, value_name = "N", default_value_t = 128)]
    max_new_tokens: usize,
    /// Print times and memory use as a line of JSON on standard error
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    capacity: Capacity,
    #[command(flatten)]
    choosing: Choosing,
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
        let pattern = self.choosing.pattern(job, &source, self.max_new_tokens)?;
        let (ids, tokenizer) = self.share_prompts(job, &source)?;
        job.agree("the request", &(&pattern, &ids))?;
        let prompts =
            Vec::from_iter(ids.into_iter().zip(0..).map(|(ids, place)| driver::like(&pattern, ids, place)));
        let limits = self.capacity.apply(Limits::of(&prompts));
        loading::with_engine(job, (&self.common, &self.ranks), &source, &limits, |loaded| {
            self.answer(loaded, &prompts, tokenizer.as_ref())
        })
    }

    fn answer(&self, loaded: Loaded, prompts: &[Prompt], tokenizer: Option<&Tokenizer>) -> Result {
        let Loaded { job, model, mut engine, dtype, loading } = loaded;
        for (prompt, number) in prompts.iter().zip(1..) {
            prompt
                .check(model.config(), engine.length())
                .map_err(|error| format!("prompt {number}: {error}"))?;
        }
        let (driver, orders, reports) = Driver::new();
        if job.rank() == 0 {
            orders.add(prompts.iter().cloned().enumerate());
        }
        let printer =
            Printer::new(self.common.json, tokenizer, &self.choosing, model.config().context, dtype);
        let printed = thread::scope(|scope| {
            let print = move || printer.print(0, prompts, &orders, &reports, drop);
            let printing = (job.rank() == 0).then(|| scope.spawn(print));
            let driven = driver.run(job, &mut engine);
            let printed = printing.map_or(Ok(()), |thread| driver::joined(thread.join()));
            driven.map(|()| printed)
        })?;
        from_first_rank(job, || {
            printed?;
            if self.stats {
                eprintln!(
                    "{}",
                    serde_json::to_string(&Stats::new(job, loading, engine.statistics(), model))?
                );
            }
            Ok(())
        })
    }

    /// The ids of the prompts, and on rank 0 the tokenizer. Only that rank has standard input.
    fn share_prompts(&self, job: &Job, source: &Pretrained) -> Result<(Vec<Vec<u32>>, Option<Tokenizer>)> {
        let mut tokenizer = None;
        let prompts = from_first_rank(job, || {
            tokenizer = Tokenizer::read(&source.tokenizer_folder)?;
            self.choosing.check(tokenizer.as_ref())?;
            let (chat, system) = (self.chat || self.system.is_some(), self.system.as_deref());
            Encoder { config: &source.config, tokenizer: tokenizer.as_ref(), chat, system }
                .encode(&self.prompts)
        })?;
        Ok((prompts, tokenizer))
    }
}

impl Stats {
    fn new(job: &Job, loading: Duration, timing: Statistics, model: &Model<Array>) -> Self {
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
            weight_bytes: model.named_arrays().into_iter().map(|(_, array)| array.local_bytes()).sum(),
            cache_bytes: timing.cache_bytes,
        }
    }
}

fn token_ids(text: &str) -> Result<TokenIds, String> {
    if text.trim().is_empty() {
        return Err("the prompt is empty".to_owned());
    }
    text.split(',').map(|id| id.trim().parse().map_err(|_| format!("{id:?} is not a token id"))).collect()
}
