//! A model in its folder: its config, its weights and its tokenizer.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use shardstep::{Array, Checkpoint, Create, DType, Job};

use crate::{
    Result,
    config::{Config, declared_dtype, end_ids},
    export::by_expert,
    hub::{self, Files},
    model::Model,
    progress,
    tokenizer::Tokenizer,
    tying,
};

/// What older checkpoints store beside the weights: masks, frequencies, and a copy of a tied embedding.
const DERIVED: [&str; 4] = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq", tying::HEAD];
/// Lies in the folder of a run whose latest checkpoint is newer than its exported model.
const OUTDATED: &str = "model.outdated";
/// Begins the name of each of the model's weights in a checkpoint of `shardstep train`.
const IN_RUN: &str = "model.";
/// The same for all but the head, where the run is of version 1.
const IN_OLD_RUN: &str = "model.decoder.";

/// A language model as Hugging Face's libraries or `shardstep train` store it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pretrained {
    /// What a model that is loaded from it will be.
    pub config: Config,
    /// Has its `config.json` and its tokenizer.
    pub folder: PathBuf,
    /// Has its weights. It is the same folder unless you change it.
    pub weights: PathBuf,
}

impl Pretrained {
    /// The `model` in a folder or with a name on the Hugging Face hub, which is downloaded unless it is cached.
    /// All ranks call this together.
    pub fn open(job: &Job, model: impl AsRef<Path>) -> Result<Self> {
        let folder = hub::download(job, model, Files::Weights)?;
        if folder.join(OUTDATED).exists() {
            let folder = folder.display();
            return Err(format!(
                "the run in {folder} went on after its model was exported; open its latest checkpoint"
            )
            .into());
        }
        let config = job.slowly(|| Config::read(&folder))?;
        job.agree("the model's config", &config)?;
        Ok(Pretrained::new(folder, config))
    }

    /// The model in `folder`, as a `config` that you have read or changed describes it.
    pub fn new(folder: impl Into<PathBuf>, config: Config) -> Self {
        let folder = folder.into();
        Pretrained { config, weights: folder.clone(), folder }
    }

    /// The type that its config gives, or else that of its largest weight, or else `f32`.
    pub fn dtype(&self) -> Result<DType> {
        let of_largest = || {
            let file = Checkpoint::open(&self.weights).ok()?;
            let size = |name: &&str| file.shape(name).map(|shape| shape.iter().product::<usize>());
            let largest = file.names().filter(|name| name.ends_with(".weight")).max_by_key(size)?;
            file.dtype(largest).filter(|dtype| dtype.is_float())
        };
        Ok(declared_dtype(&self.weights)?.or_else(of_largest).unwrap_or(DType::F32))
    }

    /// Its tokenizer, which is an error if it has none.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Ok(Tokenizer::read(&self.folder)?
            .ok_or_else(|| format!("{} has no tokenizer.json", self.folder.display()))?)
    }

    /// The ids that end a text: those of its `generation_config.json`, or else those of its `config.json`.
    pub fn end_ids(&self) -> Result<Vec<u32>> {
        end_ids(&self.folder)
    }

    /// Its weights as `dtype`, split as [`Config::shard`] splits them. Each rank reads only its own shards.
    /// All ranks call this together.
    pub fn load(&self, job: &Job, dtype: DType) -> Result<Model<Array>> {
        self.fill(job, self.config.shard(job, job.create(|| Model::new(self.config, dtype))))
    }

    /// The same into a `model` that you have placed yourself, which must have a place for every stored weight.
    pub fn fill(&self, job: &Job, model: Create<'static, Model<Array>>) -> Result<Model<Array>> {
        // This words a missing or damaged index in Hugging Face's terms.
        if !self.weights.join("checkpoint.json").exists() {
            hub::weight_files(&self.weights)?;
        }
        let file = Checkpoint::open(&self.weights)?;
        let is_of_run = file.note().is_some();
        let stored = BTreeSet::from_iter(file.names().filter(|name| !is_of_run || name.starts_with(IN_RUN)));
        let unused = RefCell::new(stored.clone());
        let rename = |path: &str| {
            let name = match is_of_run {
                true => name_in_run(path, &stored),
                false => by_expert(tied_name(stored_name(path, &stored), &self.config, &stored)),
            };
            let count = self.config.experts().filter(|_| name.contains("{}")).unwrap_or(1);
            for expert in 0..count {
                unused.borrow_mut().remove(&*name.replace("{}", &expert.to_string()));
            }
            name
        };
        let mut bar = None;
        let report = |done, total| {
            if job.rank() == 0 {
                bar.get_or_insert_with(|| progress::bytes("loading", total)).set_position(done);
            }
        };
        let model = model.rename(rename).progress(report).load(&self.weights)?;
        match unused.take().into_iter().find(|name| !DERIVED.iter().any(|end| name.ends_with(end))) {
            Some(name) => {
                let folder = self.weights.display();
                Err(format!(
                    "the weights in {folder} do not match its config.json, which has no place for `{name}`"
                )
                .into())
            }
            None => Ok(model),
        }
    }
}

fn name_in_run(path: &str, stored: &BTreeSet<&str>) -> String {
    Some(format!("{IN_OLD_RUN}{path}"))
        .filter(|old| stored.contains(&**old))
        .unwrap_or_else(|| format!("{IN_RUN}{path}"))
}

/// A tied embedding may be stored only as the head.
fn tied_name<'a>(name: &'a str, config: &Config, stored: &BTreeSet<&str>) -> &'a str {
    let is_head = config.tied && tying::is_embedding(name) && !stored.contains(name);
    if is_head && stored.contains(tying::HEAD) { tying::HEAD } else { name }
}

/// A checkpoint that was saved without its head lacks the first part of each name.
fn stored_name<'a>(full: &'a str, stored: &BTreeSet<&str>) -> &'a str {
    let short = full.strip_prefix("transformer.").or_else(|| full.strip_prefix("model."));
    short.filter(|short| !stored.contains(full) && stored.contains(short)).unwrap_or(full)
}
