//! `shardstep export`: a checkpoint or an adapter as a model for transformers.

use std::{fs, path::PathBuf};

use clap::Args;
use shardstep::Job;
use shardstep::models::{Files, Result};

use super::{
    arguments::{DType, Ranks, Running, byte_count},
    model::Source,
    sharing::from_first_rank,
    train::{self, Original},
};

#[derive(Args)]
pub struct Export {
    #[command(flatten)]
    source: Source,
    /// A new or empty folder for the model
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The type of the exported weights [default: that of the model which the run began with]
    #[arg(long, value_enum)]
    dtype: Option<DType>,
    /// The most bytes in a safetensors file; a larger model gets several, with an index
    #[arg(long, value_name = "SIZE", default_value = "5GB", value_parser = byte_count)]
    max_shard_size: usize,
    #[command(flatten)]
    ranks: Ranks,
    #[command(flatten)]
    running: Running,
}

impl Export {
    pub fn launch(&self) -> Result {
        Ok(self.running.apply(self.ranks.launch(train::DEFAULT_MESH)).run(|job| self.run(job))?)
    }

    fn run(&self, job: &Job) -> Result {
        let model = self.source.find(job, Files::Weights, Ok)?;
        let original = from_first_rank(job, || Original::of(&model))?;
        let dtype = self.dtype.map_or(original.dtype(), Into::into);
        // The model appears whole or not at all.
        let (out, mut draft) = (self.out.display(), None);
        let folder: PathBuf = from_first_rank(job, || {
            let failed = |error| format!("cannot export to {out}: {error}");
            if self.out.exists() && fs::read_dir(&self.out).map_err(failed)?.next().is_some() {
                return Err(format!("cannot export to {out}, which is not empty").into());
            }
            fs::create_dir_all(&self.out).map_err(failed)?;
            let new = tempfile::Builder::new().prefix(".export.").suffix(".partial").tempdir_in(&self.out);
            Ok(draft.insert(new.map_err(failed)?).path().into())
        })?;
        model.convert(job, original.tensors(&model)?, dtype, &folder, self.max_shard_size)?;
        from_first_rank(job, || {
            // Without its config, which comes last, nothing takes it for a model.
            let mut names = train::contents::names(&folder)?;
            names.sort_by_key(|name| name == shardstep_training::CONFIG);
            names.iter().try_for_each(|name| fs::rename(folder.join(name), self.out.join(name)))?;
            eprintln!("note: the model is in {out}, as {dtype}");
            Ok(())
        })
    }
}
