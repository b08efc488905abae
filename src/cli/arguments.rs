//! The flags of the command line.

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, ValueEnum};

use super::prompts::Source;

/// Runs language models sharded over threads, processes and GPUs.
#[derive(Parser)]
#[command(name = "shardstep", version)]
pub enum Command {
    /// Continue prompts with a Hugging Face model
    Generate(Generate),
}

/// The flags that say which model runs, and where.
#[derive(Args)]
pub struct Common {
    /// A folder with config.json and safetensors weights, or a name on the Hugging Face hub
    #[arg(long, value_name = "DIR|HUB_NAME")]
    pub model: String,
    /// Run this many ranks as threads; under mpirun, each process is a rank
    #[arg(long, value_name = "N")]
    pub ranks: Option<NonZeroUsize>,
    /// How the ranks divide the work: dp splits the prompts, and tp the weights
    #[arg(long, value_name = "dp=2,tp=2", default_value = "tp=*")]
    pub mesh: String,
    /// Where to compute
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    pub device: Device,
    /// The type of the weights and the cache [default: the checkpoint's]
    #[arg(long, value_enum)]
    pub dtype: Option<DType>,
    /// How long a rank waits for another
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub timeout: Option<Duration>,
    /// Print each result as a line of JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Device {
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

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Generate {
    #[command(flatten)]
    pub common: Common,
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
    pub prompts: Vec<Source>,
    /// Wrap each prompt in the model's chat template, as a user's message
    #[arg(long)]
    pub chat: bool,
    /// The most tokens to add to each prompt
    #[arg(long, value_name = "N", default_value_t = 128)]
    pub max_new_tokens: usize,
    /// Go on past the end-of-text token
    #[arg(long)]
    pub ignore_eos: bool,
    /// Sample at this temperature; 0 is greedy [default: 0, or 1 with --top-p]
    #[arg(long, value_name = "X", value_parser = temperature)]
    pub temperature: Option<f32>,
    /// Sample only from the likeliest tokens that together have this probability
    #[arg(long, value_name = "X", value_parser = probability)]
    pub top_p: Option<f32>,
    /// The seed for sampling
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Print times and memory use as a line of JSON on standard error
    #[arg(long)]
    pub stats: bool,
}

/// Under this name clap takes a list for one value, not for the values of one occurrence.
type TokenIds = Vec<u32>;

impl Command {
    /// The command that this process was given.
    pub fn read() -> Result<Self, clap::Error> {
        let matches = Self::command().try_get_matches()?;
        let Command::Generate(mut generate) = Self::from_arg_matches(&matches)?;
        if let Some((_, matches)) = matches.subcommand() {
            generate.order_prompts(matches);
        }
        Ok(Command::Generate(generate))
    }
}

impl Generate {
    fn order_prompts(&mut self, matches: &ArgMatches) {
        let positions = |flag| matches.indices_of(flag).into_iter().flatten();
        let mut prompts: Vec<_> = (positions("prompt").zip(self.prompt.drain(..).map(Source::Text)))
            .chain(positions("prompt_ids").zip(self.prompt_ids.drain(..).map(Source::Ids)))
            .chain(positions("prompt_file").zip(self.prompt_file.drain(..).map(Source::File)))
            .collect();
        prompts.sort_by_key(|(position, _)| *position);
        self.prompts = prompts.into_iter().map(|(_, source)| source).collect();
    }
}

fn token_ids(text: &str) -> Result<TokenIds, String> {
    if text.trim().is_empty() {
        return Err("the prompt is empty".to_owned());
    }
    text.split(',').map(|id| id.trim().parse().map_err(|_| format!("{id:?} is not a token id"))).collect()
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e7).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number from 0.001 to 10000000")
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
