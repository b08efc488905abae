//! `shardstep train`: its flags, and what follows from them alone.

mod curve;
mod folder;
mod log;
mod position;
mod run;

use std::{
    num::{NonZeroU64, NonZeroUsize},
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
};

use clap::{Args, ValueEnum};
use shardstep::{DType, Job, Optimizer, Schedule};
use shardstep_models::{Order, Result, Training};

use super::arguments::{Common, Inspection, Ranks, Running};

pub const DEFAULT_MESH: &str = "fsdp=*";
pub const DEFAULT_BATCH: usize = 8;
pub const DEFAULT_LENGTH: usize = 1024;
const ADAM_EPSILON: f64 = 1e-8;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Train {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    ranks: Ranks,
    #[command(flatten)]
    running: Running,
    /// Start from random weights; the model then needs no others
    #[arg(long)]
    from_scratch: bool,
    /// How many steps the run has, counted from its start [default: one pass over the data]
    #[arg(long, value_name = "N")]
    steps: Option<NonZeroU64>,
    #[command(flatten)]
    data: Data,
    #[command(flatten)]
    recipe: Recipe,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    inspection: Inspection,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Data")]
struct Data {
    /// Text, or JSON Lines of {"text": ...} or {"input_ids": [...]}
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// The rows in a step, over all ranks
    #[arg(long, value_name = "N", default_value_t = NonZeroUsize::new(DEFAULT_BATCH).unwrap())]
    batch: NonZeroUsize,
    /// The most tokens to predict in a row [default: 1024, or the model's context]
    #[arg(long, value_name = "N")]
    seq_len: Option<NonZeroUsize>,
    /// Take the rows in a new random order in each pass
    #[arg(long)]
    shuffle: bool,
    /// A second file, whose loss is reported
    #[arg(long, value_name = "FILE")]
    validation: Option<PathBuf>,
    /// Report that loss at every Nth step, and at the last
    #[arg(long, value_name = "N", default_value = "100", requires = "validation")]
    validate_every: NonZeroU64,
}

/// The flags that say what a step does with a batch.
#[derive(Args, Debug)]
#[command(next_help_heading = "The training step")]
pub struct Recipe {
    /// Cut a batch into parts that run one after another, to save memory or to fill a pipeline
    /// [default: 1, or up to 4 for each stage]
    #[arg(long, value_name = "N")]
    micro_batches: Option<NonZeroUsize>,
    /// Give each stage along pp this many separate chunks of the model, which shrinks the bubble
    #[arg(long, value_name = "N", default_value = "1")]
    interleave: NonZeroUsize,
    /// Compute each layer's activations again in the backward pass, instead of saving them
    #[arg(long)]
    recompute: bool,
    /// Park saved activations in host memory, as far as that costs no time
    #[arg(long)]
    offload: bool,
    /// The update rule
    #[arg(long, value_enum, default_value_t = Rule::Adamw)]
    optimizer: Rule,
    /// The learning rate
    #[arg(long, value_name = "X", default_value = "3e-4", value_parser = not_negative)]
    lr: f64,
    /// Raise the rate from 0 over this many steps
    #[arg(long, value_name = "N", default_value_t = 0)]
    warmup_steps: u64,
    /// What the rate does after that
    #[arg(long, value_enum, default_value_t = Shape::Constant)]
    schedule: Shape,
    /// Where the cosine ends [default: 0]
    #[arg(long, value_name = "X", value_parser = not_negative)]
    min_lr: Option<f64>,
    /// For adamw [default: 0.9,0.95]
    #[arg(long, value_name = "A,B", value_parser = betas)]
    betas: Option<(f64, f64)>,
    /// For sgd [default: 0]
    #[arg(long, value_name = "X", value_parser = fraction)]
    momentum: Option<f64>,
    /// [default: 0.1 for adamw, 0 for sgd]
    #[arg(long, value_name = "X", value_parser = not_negative)]
    weight_decay: Option<f64>,
    /// The greatest length of all gradients together; 0 for no limit
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = not_negative)]
    clip: f64,
    /// The share of the embeddings and of each block's outputs to drop
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = fraction)]
    dropout: f64,
    /// Do not train the weights whose names end so, where * is any text; repeatable
    #[arg(long, value_name = "PATTERN")]
    freeze: Vec<String>,
    /// Do not decay the weights whose names end so; repeatable
    #[arg(long, value_name = "PATTERN")]
    no_decay: Vec<String>,
    /// For random weights, dropout and shuffling
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Output")]
struct Output {
    /// The folder for checkpoints, metrics and the final model; all ranks must see it
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Write a checkpoint at every Nth step, as well as at the end and on SIGTERM
    #[arg(long, value_name = "N", requires = "out")]
    save_every: Option<NonZeroU64>,
    /// Keep only the latest N checkpoints
    #[arg(long, value_name = "N", requires = "out")]
    keep: Option<NonZeroUsize>,
    /// Go on from the latest checkpoint, if there is one
    #[arg(long, requires = "out", conflicts_with = "overwrite")]
    resume: bool,
    /// Remove what an earlier run left in the folder
    #[arg(long, requires = "out")]
    overwrite: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Rule {
    Adamw,
    Sgd,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Shape {
    Constant,
    /// Half a cosine, which ends with the run
    Cosine,
}

impl Train {
    pub fn launch(&self) -> Result {
        let is_told_to_stop = Arc::new(AtomicBool::new(false));
        if self.output.out.is_some() {
            signal_hook::flag::register(signal_hook::consts::SIGTERM, is_told_to_stop.clone())?;
        }
        let launch = self.inspection.apply(self.running.apply(self.ranks.launch(DEFAULT_MESH)));
        self.common.run(launch, |job| run::run(self, job, &is_told_to_stop))
    }

    fn order(&self) -> Order {
        if self.data.shuffle { Order::Shuffled(self.recipe.seed) } else { Order::File }
    }
}

impl Recipe {
    /// The step for batches of `rows` by `length`, in a run of `steps`.
    pub fn training(
        &self,
        job: &Job,
        common: &Common,
        (rows, length): (usize, usize),
        steps: u64,
    ) -> Result<Training> {
        let rising = Schedule::new(self.lr).warm_up(self.warmup_steps);
        Ok(Training {
            rows,
            length,
            micro_batches: self
                .micro_batches
                .map_or_else(|| Training::usual_micro_batches(job, rows), NonZeroUsize::get),
            interleave: self.interleave.get(),
            recompute: self.recompute,
            offload: self.offload,
            dtype: common.dtype().unwrap_or(DType::F32),
            dropout: self.dropout,
            seed: self.seed,
            optimizer: self.optimizer()?,
            schedule: match (self.schedule, self.min_lr) {
                (Shape::Constant, None) => rising,
                (Shape::Constant, Some(_)) => return Err("--min-lr needs --schedule cosine".into()),
                (Shape::Cosine, last) => rising.cosine(steps, last.unwrap_or(0.0)),
            },
            memory_limit: common.memory_limit,
        })
    }

    fn optimizer(&self) -> Result<Optimizer> {
        let (optimizer, decay) = match (self.optimizer, self.betas, self.momentum) {
            (Rule::Adamw, betas, None) => {
                let (first, second) = betas.unwrap_or((0.9, 0.95));
                (Optimizer::adamw(first, second, ADAM_EPSILON), 0.1)
            }
            (Rule::Sgd, None, momentum) => (Optimizer::sgd(momentum.unwrap_or(0.0)), 0.0),
            (Rule::Adamw, ..) => return Err("--momentum needs --optimizer sgd".into()),
            (Rule::Sgd, ..) => return Err("--betas needs --optimizer adamw".into()),
        };
        let mut optimizer = optimizer.weight_decay(self.weight_decay.unwrap_or(decay));
        if self.clip > 0.0 {
            optimizer = optimizer.clip(self.clip);
        }
        let optimizer = self.freeze.iter().fold(optimizer, |all, end| all.freeze(&format!("*{end}")));
        Ok(self.no_decay.iter().fold(optimizer, |all, end| all.no_decay(&format!("*{end}"))))
    }
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    let is_usable = |value: &f64| (0.0..f32::MAX.into()).contains(value);
    text.parse().ok().filter(is_usable).ok_or("expected a number, 0 or more")
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|value| (0.0..1.0).contains(value))
        .ok_or("expected a number from 0 to below 1")
}

fn betas(text: &str) -> Result<(f64, f64), &'static str> {
    let (first, second) = text.split_once(',').ok_or("expected two numbers, such as 0.9,0.95")?;
    Ok((fraction(first)?, fraction(second)?))
}
