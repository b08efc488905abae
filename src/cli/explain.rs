//! `shardstep explain`: a model's plan on any mesh, from its config alone.

use std::{fs, num::NonZeroUsize, path::PathBuf};

use clap::{Args, ValueEnum};
use shardstep::{Job, Plan};
use shardstep_models::{Config, Result, Sampling, Workload, check_mesh, locate_config, stored_dtype};

use super::{
    arguments::{Common, Ranks},
    output::print,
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
    /// How many prompts run together
    #[arg(long, value_name = "N", default_value = "1")]
    batch: NonZeroUsize,
    /// How many tokens the cache holds for each [default: 2048, or the model's context]
    #[arg(long, value_name = "N")]
    seq_len: Option<NonZeroUsize>,
    /// How many neighbouring ranks share a host
    #[arg(long, value_name = "N", default_value = "8")]
    ranks_per_host: NonZeroUsize,
    /// Also write the plan as a page that draws the mesh, the shards and the costs
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Work {
    /// One new token for each prompt
    Decode,
}

impl Explain {
    pub fn run(&self) -> Result {
        let launch =
            self.ranks.launch().links(self.common.links()?).ranks_per_host(self.ranks_per_host.get());
        let plan = launch.plan(|job| self.plan(job))?;
        if let Some(path) = &self.html {
            fs::write(path, plan.to_html())
                .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        }
        print(&if self.common.json { plan.to_json() + "\n" } else { plan.to_string() })
    }

    fn plan(&self, job: &Job) -> Result<Plan> {
        let (Work::Decode, memory_limit) = (self.work, self.common.memory_limit);
        if memory_limit.is_none() {
            check_mesh(job)?;
        }
        let folder = locate_config(&self.common.model)?;
        let config = Config::read(&folder)?;
        let capacity = self.seq_len.map_or(config.context.min(DEFAULT_LENGTH), NonZeroUsize::get);
        if capacity > config.context {
            return Err(
                format!("--seq-len {capacity} is past the model's context of {}", config.context).into()
            );
        }
        let dtype = self.common.dtype().map_or_else(|| stored_dtype(&folder), Ok)?;
        Workload { rows: self.batch.get(), capacity, sampling: Sampling::default(), memory_limit }
            .plan(job, config, dtype)
    }
}
