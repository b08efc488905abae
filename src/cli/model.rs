//! What `--model` stands for: a Hugging Face model, an adapter, a checkpoint of `train`, or the folder of a run.

use std::{
    fs,
    path::{Path, PathBuf},
};

use clap::Args;
use shardstep::Job;
use shardstep::models::{Config, Files, Pretrained, Result, cached_snapshots, download};
use shardstep_training::{ADAPTER_CONFIG, CONFIG};

use super::{sharing::from_first_rank, train::contents};

/// What a model is read from, besides safetensors files and what an export has.
const INDEXES: [&str; 2] = ["model.safetensors.index.json", contents::MANIFEST];

/// The flags that say which model is meant.
#[derive(Args)]
pub struct Source {
    /// A name on the Hugging Face hub, or a folder: a model with config.json and safetensors weights, a peft
    /// adapter, or a run or a checkpoint of `train`
    #[arg(long, value_name = "DIR|HUB_NAME")]
    pub model: String,
    /// A LoRA adapter for that model, as peft or `train` saves it
    #[arg(long, value_name = "DIR|HUB_NAME")]
    adapter: Option<String>,
    /// Take the tokenizer and the chat template from this model, instead of from --model
    #[arg(long, value_name = "DIR|HUB_NAME")]
    tokenizer: Option<String>,
}

impl Source {
    /// The flags above, by their ids.
    pub const FLAGS: [&str; 3] = ["model", "adapter", "tokenizer"];

    /// The model, with the config that `change` makes of its own and that all ranks agree on.
    pub fn find(
        &self,
        job: &Job,
        wanted: Files,
        change: impl FnOnce(Config) -> Result<Config>,
    ) -> Result<Pretrained> {
        let (mut name, mut adapter) = (self.model.clone(), None);
        let mut found = ModelFolders::find(job, &name, wanted)?;
        if let Some(base) = job.slowly(|| Pretrained::base_of(&found.weights))? {
            if self.adapter.is_some() {
                return Err(format!(
                    "{name} holds an adapter, so it takes no --adapter; give its base as --model"
                )
                .into());
            }
            let advice = format!(
                "the adapter in {name} is for {}; if that has moved, give it as --model, and the adapter as --adapter",
                base.display()
            );
            (name, adapter) = (base.display().to_string(), Some(found.weights));
            found = ModelFolders::find(job, &name, wanted).map_err(|error| format!("{error} ({advice})"))?;
        }
        if let Some(given) = &self.adapter {
            adapter = Some(ModelFolders::find(job, given, Files::Weights)?.weights);
        }
        let read = if wanted == Files::Tokenizer { Config::declared } else { Config::read };
        let mut model = Pretrained::new(&found.folder, change(job.slowly(|| read(&found.folder))?)?);
        model.name = if Path::new(&name).is_dir() {
            found.weights.canonicalize()?.display().to_string()
        } else {
            name
        };
        model.weights = found.weights;
        let mut model = adapter.iter().try_fold(model, |model, folder| model.with_adapter(job, folder))?;
        if let Some(given) = &self.tokenizer {
            model.tokenizer_folder = ModelFolders::find(job, given, Files::Tokenizer)?.folder;
            if !model.tokenizer_folder.join("tokenizer.json").exists() {
                return Err(format!("--tokenizer {given} has no tokenizer.json").into());
            }
        }
        job.agree("the model's config", &model.config)?;
        Ok(model)
    }
}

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
        let is_described = [CONFIG, ADAPTER_CONFIG].iter().any(|name| weights.join(name).exists());
        let folder = if is_described || contents::saved_as(weights).is_none() {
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
    let bases = Vec::from_iter(folders.iter().filter_map(|folder| Pretrained::base_of(folder).ok()?));
    folders
        .extend(bases.iter().flat_map(|base| cached_snapshots(&base.to_string_lossy())).chain(bases.clone()));
    folders.iter().flat_map(|folder| files_in(folder)).collect()
}

/// The files that a model in this very folder may have.
pub fn files_in(folder: &Path) -> Vec<PathBuf> {
    let present = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let weights = present.filter(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
    Pretrained::FILES
        .iter()
        .copied()
        .chain(INDEXES)
        .chain([ADAPTER_CONFIG])
        .map(|name| folder.join(name))
        .chain(weights)
        .collect()
}
