//! `shardstep links`: measures the connections along each mesh axis.

use std::path::PathBuf;

use clap::Args;
use shardstep::models::Result;

use super::{
    arguments::{Ranks, Running},
    output::print,
};

#[derive(Args)]
pub struct MeasureLinks {
    #[command(flatten)]
    ranks: Ranks,
    #[command(flatten)]
    running: Running,
    /// Also save the measured latencies and bandwidths to this file, which --links reads
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

impl MeasureLinks {
    pub fn run(&self) -> Result {
        Ok(self.running.apply(self.ranks.launch(super::generate::DEFAULT_MESH)).run(|job| {
            if self.ranks.are_auto() {
                return Err("there is no model to choose a mesh for; give --mesh its axes".into());
            }
            if job.ranks() == 1 {
                return Err(
                    "one rank has no links; give --mesh or --ranks, or start several under mpirun".into()
                );
            }
            let links = job.measure_links()?;
            if job.rank() == 0 {
                print(&(links.to_json() + "\n"))?;
                self.out.iter().try_for_each(|path| links.save(path))?;
            }
            Ok(())
        })?)
    }
}
