//! What `--model` stands for: a Hugging Face model, a checkpoint of `train`, or the folder of a run.

use std::{
    fs,
    path::{Path, PathBuf},
};

use shardstep::Job;
use shardstep::models::{Files, Pretrained, Result, cached_snapshots, download};
use shardstep_training::CONFIG;

use super::{sharing::from_first_rank, train::contents};

/// What a model is read from, besides safetensors files and what an export has.
const INDEXES: [&str; 2] = ["model.safetensors.index.json", contents::MANIFEST];

/// Where a model's parts are.
pub struct ModelFolders {
    /// Has the config and the tokenizer.
    pub folder: PathBuf,
    /// The same, unless this is a checkpoint that has neither.
    pub weights: PathBuf,
}

impl ModelFolders {
    pub fn find(job: &Job, model: &str, wanted: Files) -> Result<Self> {
        let folder = download(job, model, wanted)?;
        // A run that is under way may add a checkpoint at any time, so one rank chooses.
        match from_first_rank(job, || Ok(contents::unexported_step(&folder)))? {
            Some(step) => Self::of(&contents::checkpoint(&folder, step)),
            None => Self::of(&folder),
        }
    }

    /// The model in a folder, which for a run is the one with its latest weights.
    pub fn latest(folder: &Path) -> Result<Self> {
        let step = contents::unexported_step(folder);
        Self::of(&step.map_or_else(|| folder.into(), |step| contents::checkpoint(folder, step)))
    }

    pub fn of(weights: &Path) -> Result<Self> {
        let run = weights.join("..");
        let folder = if weights.join(CONFIG).exists() || contents::saved_as(weights).is_none() {
            weights
        } else if run.join(CONFIG).exists() && contents::has_export(&run) {
            &run
        } else {
            return Err(format!(
                "{} is a checkpoint with no {CONFIG}; copy that and the tokenizer's files into it from the model \
                 that its run started with, or finish the run with --resume",
                weights.display()
            )
            .into());
        };
        Ok(ModelFolders { folder: folder.into(), weights: weights.into() })
    }
}

/// The files that `--model` may read. Some need not exist.
pub fn files(model: &str) -> Vec<PathBuf> {
    let path = Path::new(model);
    let mut folders = if path.is_dir() { vec![path.into()] } else { cached_snapshots(model) };
    folders.extend(ModelFolders::latest(path).into_iter().flat_map(|found| [found.folder, found.weights]));
    folders.iter().flat_map(|folder| files_in(folder)).collect()
}

/// The files that a model in this very folder may have.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let present = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let weights = present.filter(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
    Pretrained::FILES.iter().copied().chain(INDEXES).map(|name| folder.join(name)).chain(weights).collect()
}
