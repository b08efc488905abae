//! `shardstep train`: its flags, and what follows from them alone.

mod console;
pub mod contents;
mod curve;
mod events;
mod folder;
mod health;
mod keeper;
mod log;
mod material;
mod original;
mod position;
mod recipe;
mod run;
mod saving;
mod start;

use std::{
    env,
    num::{NonZeroU64, NonZeroUsize},
    path::PathBuf,
    time::Duration,
};

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use shardstep::models::Result;
use shardstep_training::Order;

pub use self::{original::Original, recipe::Recipe};
use self::{position::Position, recipe::Shape};
use super::stopping::Signals;
use super::{
    arguments::{Common, Inspection, Ranks, Running},
    data::Rows,
};

pub const DEFAULT_MESH: &str = "fsdp=*";

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Train {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    ranks: Ranks,
    #[command(flatten)]
    running: Running,
    /// Start from random weights, so that --model needs only its config and, for text, its tokenizer
    #[arg(long)]
    from_scratch: bool,
    /// The steps of the whole run, including any before --resume [default: one pass over the data]
    #[arg(long, value_name = "N")]
    steps: Option<NonZeroU64>,
    /// How many passes to make over the data, such as 3 or 0.5, instead of --steps
    #[arg(long, value_name = "X", conflicts_with = "steps", value_parser = positive)]
    epochs: Option<f64>,
    #[command(flatten)]
    rows: Rows,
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
    /// Take the rows in a new random order in each pass, as is the default
    #[arg(long, default_value = "true")]
    shuffle: bool,
    /// Take the rows in the file's order
    #[arg(long, overrides_with = "shuffle")]
    no_shuffle: bool,
    /// Held-out data, whose loss is reported during the run
    #[arg(long, value_name = "FILE|DIR")]
    validation: Option<PathBuf>,
    /// Report the validation loss at every Nth step, and at the last
    #[arg(long, value_name = "N", default_value = "100", requires = "validation")]
    validate_every: NonZeroU64,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Output")]
struct Output {
    /// The folder for checkpoints, metrics and the final model; all ranks must see it
    /// [default: a new one in runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Write nothing, as for a benchmark
    #[arg(long, conflicts_with_all = ["out", "save_every", "save_minutes", "keep", "resume", "overwrite"])]
    no_save: bool,
    /// Write a checkpoint at every Nth step, as well as at the end and when the run is stopped
    #[arg(long, value_name = "N")]
    save_every: Option<NonZeroU64>,
    /// Also write a checkpoint after X minutes without one, and keep the latest two such timed ones
    #[arg(long, value_name = "X", default_value = "10", value_parser = minutes)]
    save_minutes: Duration,
    /// Keep only the latest N checkpoints, not counting the timed ones [default: keep all]
    #[arg(long, value_name = "N")]
    keep: Option<NonZeroUsize>,
    /// Go on from the latest checkpoint, if there is one, with its settings as the defaults
    #[arg(long, requires = "out", conflicts_with = "overwrite")]
    resume: bool,
    /// Remove what an earlier run wrote in the folder, once a good step has followed the first update
    #[arg(long, requires = "out")]
    overwrite: bool,
}

impl Train {
    pub fn launch(&self) -> Result {
        let signals = if self.output.no_save { Signals::default() } else { Signals::take()? };
        let launch = self.inspection.apply(self.running.apply(self.ranks.launch(DEFAULT_MESH)));
        self.common.run(launch, |job| start::run(self, job, &signals))
    }

    /// This process's flags, with the settings of the `saved` run for defaults.
    fn matches(saved: Option<&Position>) -> Result<ArgMatches> {
        let with_default = |flag: Arg| {
            let values =
                saved.zip(flag.get_long()).map(|(saved, name)| saved.values_of(&format!("--{name}")));
            match values.filter(|values| !values.is_empty() && !flag.is_required_set()) {
                Some(values) => flag.default_values(values),
                None => flag,
            }
        };
        let command = Train::augment_args(Command::new("train")).mut_args(with_default);
        Ok(command.try_get_matches_from(env::args_os().skip(1))?)
    }

    /// The flags of a run that goes on from `saved`.
    fn resuming(&self, saved: &Position) -> Result<Train> {
        let mut flags = Train::from_arg_matches(&Train::matches(Some(saved))?)?;
        if flags.recipe.schedule == Shape::Constant {
            flags.recipe.min_lr = self.recipe.min_lr;
        }
        flags.epochs = flags.epochs.filter(|_| flags.steps.is_none());
        Ok(flags)
    }

    fn order(&self) -> Order {
        if self.data.is_shuffled() { Order::Shuffled(self.recipe.seed) } else { Order::File }
    }
}

impl Data {
    fn is_shuffled(&self) -> bool {
        self.shuffle && !self.no_shuffle
    }
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|&number| number > 0.0 && number <= 1e9)
        .ok_or("expected a number above 0, at most 1e9")
}

fn minutes(text: &str) -> Result<Duration, &'static str> {
    positive(text).map(|minutes| Duration::from_secs_f64(60.0 * minutes))
}
