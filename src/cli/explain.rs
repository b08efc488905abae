//! `shardstep explain`: a model's plan on any mesh, from its config alone.

use std::{fs, num::NonZeroUsize, path::PathBuf};

use clap::{ArgMatches, Args, ValueEnum, error::ErrorKind, parser::ValueSource};
use shardstep::models::{Files, Generator, Pretrained, Result};
use shardstep::{DType, Job, Plan};
use shardstep_training::Training;

use super::{
    arguments::{Common, Ranks},
    data, generate,
    output::print,
    train::{self, Recipe},
};

const DEFAULT_LENGTH: usize = 2048;

#[derive(Args)]
pub struct Explain {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    ranks: Ranks,
    /// The step to plan
    #[arg(long, value_enum, default_value_t = Work::Decode)]
    work: Work,
    /// How many prompts or rows run together [default: 1, or 8 for training]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// The tokens in each prompt or row [default: 2048, or 1024 for training; at most the model's context]
    #[arg(long, value_name = "N")]
    seq_len: Option<NonZeroUsize>,
    /// How many neighbouring ranks share a host
    #[arg(long, value_name = "N", default_value = "8")]
    ranks_per_host: NonZeroUsize,
    /// Also write the plan as an HTML page that draws the mesh, the shards and the costs
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    recipe: Recipe,
}

#[derive(Clone, Copy, ValueEnum)]
enum Work {
    /// The model's pass for one new token of each prompt, without the sampling
    Decode,
    /// The model's pass over one chunk of the prompts
    Prefill,
    /// A training step: the forward pass, the backward pass and the update
    Train,
}

impl Explain {
    /// Refuses a flag that would have no effect.
    pub fn check_flags(&self, matches: &ArgMatches) -> Result<(), clap::Error> {
        let of_training = Recipe::augment_args(clap::Command::new(""));
        let is_given = |flag: &&clap::Arg| {
            matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
        };
        match (self.work, of_training.get_arguments().find(is_given).and_then(clap::Arg::get_long)) {
            (Work::Decode | Work::Prefill, Some(flag)) => {
                Err(clap::Error::raw(ErrorKind::ArgumentConflict, format!("--{flag} needs --work train\n")))
            }
            _ => Ok(()),
        }
    }

    pub fn run(&self) -> Result {
        let mesh = match self.work {
            Work::Decode | Work::Prefill => generate::DEFAULT_MESH,
            Work::Train => train::DEFAULT_MESH,
        };
        let launch = self
            .common
            .with_gpu(self.ranks.launch(mesh))
            .links(self.common.links()?)
            .ranks_per_host(self.ranks_per_host.get());
        let plan =
            self.common.memory_limit.into_iter().fold(launch.plan(|job| self.plan(job))?, Plan::within);
        if let Some(path) = &self.html {
            fs::write(path, plan.to_html())
                .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        }
        print(&if self.common.json { plan.to_json() + "\n" } else { plan.to_string() })
    }

    fn plan(&self, job: &Job) -> Result<Plan> {
        let trains = matches!(self.work, Work::Train);
        let model = self.common.find_model(job, Files::Config, trains)?;
        let config = model.config.clone();
        let (rows, length) = match self.work {
            Work::Decode | Work::Prefill => (1, DEFAULT_LENGTH),
            Work::Train => (data::DEFAULT_BATCH, data::DEFAULT_LENGTH),
        };
        let rows = self.batch.map_or(rows, NonZeroUsize::get);
        let length = self.seq_len.map_or(config.context.min(length), NonZeroUsize::get);
        if length > config.context {
            return Err(
                format!("--seq-len {length} is past the model's context of {}", config.context).into()
            );
        }
        if trains {
            return self.plan_training(job, &self.recipe.trained(job, &self.common, model)?, (rows, length));
        }
        let (generator, dtype) =
            (self.common.generator(job), self.common.dtype().map_or_else(|| model.dtype(), Ok)?);
        let plan = |generator: Generator| -> Result<Plan> {
            let [decode, prefill] = generator.plans(&config, dtype, rows, length)?;
            Ok(match self.work {
                Work::Prefill => prefill.beside("decode", &decode),
                _ => decode.beside("prefill", &prefill),
            })
        };
        if !self.ranks.are_auto() {
            return plan(generator);
        }
        if let Work::Prefill = self.work {
            return Err("--mesh auto chooses for --work decode or train".into());
        }
        let candidates = generator.meshes(&config, dtype, rows, length)?;
        Ok(plan(Generator::new(&job.with_mesh(&candidates[0].mesh)?))?.among(&candidates, |()| String::new()))
    }

    fn plan_training(&self, job: &Job, model: &Pretrained, batch: (usize, usize)) -> Result<Plan> {
        let config = &model.config;
        // The plan is for GPUs, on which `train` computes in this type.
        let dtype = self.common.dtype().unwrap_or(DType::BF16);
        let work = Training { dtype, ..self.recipe.training(job, &self.common, model, batch, 1, false)? };
        if !self.ranks.are_auto() {
            return Ok(work.settled(job, config)?.1);
        }
        let candidates = work.meshes(job, config, self.recipe.micro_batches())?;
        let plan = work.with(candidates[0].settings).plan(&job.with_mesh(&candidates[0].mesh)?, config)?;
        Ok(plan.among(&candidates, ToString::to_string))
    }
}
