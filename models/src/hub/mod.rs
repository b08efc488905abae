//! Finding a model's files: in a folder, in the Hugging Face cache, or on the hub.

#[cfg(feature = "hub")]
mod download;

use std::{
    collections::BTreeSet,
    env, fs,
    path::{Path, PathBuf},
};

use shardstep::Job;

use crate::{Result, config::Fields, pretrained::Pretrained};

/// The file of a model's weights, unless they are in several.
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const WEIGHT_INDEX: &str = "model.safetensors.index.json";
pub(crate) const ADAPTER: &str = "adapter_config.json";
pub(crate) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// Which of a model's files are needed. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Files {
    /// `config.json`.
    Config,
    /// The tokenizer and the settings for generation, if there are any.
    Tokenizer,
    /// The weights.
    Weights,
    /// The same, of a model of any kind, for one that you write yourself. The others ask for a language model that
    /// [`Config`](crate::config::Config) describes, and refuse any other before its weights arrive.
    OfAnyModel,
}

/// The folder of `model`, which is one already or else a name on the Hugging Face hub. Rank 0 downloads the `wanted` files
/// that its cache lacks, and the others take the same commit. All ranks call this together.
pub fn download(job: &Job, model: impl AsRef<Path>, wanted: Files) -> Result<PathBuf> {
    let path = model.as_ref();
    let name = path.to_string_lossy();
    let commit = job.on_first_rank(|| match path {
        _ if path.is_dir() => Ok(String::new()),
        _ if path.exists() => {
            Err(format!("{name} is a file; a model is the folder that holds config.json").into())
        }
        _ => repository(&name, wanted)?.fetch(None),
    })?;
    if commit.is_empty() {
        return Ok(path.into());
    }
    // This asks the hub only if this host lacks the files.
    Ok(job.slowly(|| {
        repository(&name, wanted).and_then(|found| Ok(found.snapshot(&found.fetch(Some(&commit))?)))
    })?)
}

fn repository(model: &str, wanted: Files) -> Result<Repository> {
    if model.split('/').count() > 2 || !model.split('/').all(is_plain_name) {
        return Err(format!("there is no folder {model:?}").into());
    }
    Ok(Repository { name: model.to_owned(), cache: cache_folder()?, wanted })
}

/// The folders of the cache that hold a commit of the hub's `model`, which [`download`] may give.
pub fn cached_snapshots(model: &str) -> Vec<PathBuf> {
    let Ok(cache) = cache_folder() else { return Vec::new() };
    let all = Repository { name: model.to_owned(), cache, wanted: Files::Config }.snapshot("");
    fs::read_dir(all).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// The files that hold the weights of the checkpoint in a folder.
pub(crate) fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
    if folder.join(WEIGHTS).exists() {
        return Ok([WEIGHTS.to_owned()].into());
    }
    let index = Fields::read(&folder.join(WEIGHT_INDEX))?.ok_or_else(|| {
        format!(
            "{} has no {WEIGHTS} or {WEIGHT_INDEX}; only safetensors weights are supported",
            folder.display()
        )
    })?;
    index.read_as("weight_map", None, "a map from tensors to files in the same folder", |map| {
        let files = map.as_object()?.values();
        files.map(|file| file.as_str().filter(|file| is_plain_name(file)).map(str::to_owned)).collect()
    })
}

fn is_plain_name(name: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(allowed)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The cache that the Python clients use too.
fn cache_folder() -> Result<PathBuf> {
    let under = |name, rest| variable(name).map(|folder| Path::new(&folder).join(rest));
    under("HF_HUB_CACHE", "")
        .or_else(|| under("HUGGINGFACE_HUB_CACHE", ""))
        .or_else(|| under("HF_HOME", "hub"))
        .or_else(|| under("XDG_CACHE_HOME", "huggingface/hub"))
        .or_else(|| Some(env::home_dir()?.join(".cache/huggingface/hub")))
        .ok_or_else(|| "there is no home folder to keep downloads in; set HF_HOME".into())
}

/// A model on the hub, and the cache that holds its copies.
struct Repository {
    name: String,
    cache: PathBuf,
    wanted: Files,
}

impl Repository {
    fn folder(&self) -> PathBuf {
        self.cache.join(format!("models--{}", self.name.replace('/', "--")))
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder().join("snapshots").join(commit)
    }

    /// The latest commit that the cache has seen.
    fn latest(&self) -> Option<String> {
        Some(fs::read_to_string(self.folder().join("refs/main")).ok()?.trim().to_owned())
    }

    /// `commit`, or else the latest one seen, if the cache has what is wanted.
    fn cached(&self, commit: Option<&str>) -> Option<String> {
        let commit = commit.map(str::to_owned).or_else(|| self.latest())?;
        let snapshot = self.snapshot(&commit);
        let has = |file: &str| snapshot.join(file).exists();
        if has(ADAPTER) && !(has(ADAPTER_WEIGHTS) && has("config.json") && weight_files(&snapshot).is_ok()) {
            return has(ADAPTER_WEIGHTS).then_some(commit);
        }
        let is_enough = match self.wanted {
            Files::Config => true,
            Files::Tokenizer => {
                has("tokenizer.json")
                    || self.folder().join(".no_exist").join(&commit).join("tokenizer.json").exists()
            }
            Files::Weights | Files::OfAnyModel => weight_files(&snapshot).ok()?.iter().all(|file| has(file)),
        };
        (has("config.json") && is_enough).then_some(commit)
    }

    /// Brings `commit`, or else the latest one, into the cache, and returns it.
    fn fetch(&self, commit: Option<&str>) -> Result<String> {
        let switch = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
            .into_iter()
            .find_map(|name| Some((name, variable(name)?)));
        let offline =
            switch.filter(|(_, value)| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()));
        #[cfg(feature = "hub")]
        if offline.is_none() {
            return self.update(commit);
        }
        if let Some(commit) = self.cached(commit) {
            return Ok(commit);
        }
        self.latest().map_or(Ok(()), |latest| Pretrained::check_adapter(&self.snapshot(&latest)))?;
        let reason = offline
            .map_or("this build lacks the `hub` feature".to_owned(), |(name, _)| format!("{name} is set"));
        let (name, cache) = (&self.name, self.cache.display());
        Err(format!("there is no folder {name:?}, no such model is cached in {cache}, and it cannot be downloaded: {reason}")
            .into())
    }
}
