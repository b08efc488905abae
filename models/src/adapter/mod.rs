//! LoRA adapters of language models, as peft stores them.

mod settings;
mod tensors;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use shardstep::{Checkpoint, DType, Job};

use self::settings::AdapterSettings;
use crate::{
    Result,
    config::Config,
    families::ROUTER,
    hub::{ADAPTER, ADAPTER_WEIGHTS, WEIGHT_INDEX, WEIGHTS},
    model::Model,
    nn::{
        Lora,
        lora::{AdapterGroup, linear_layers},
    },
    pretrained::Pretrained,
    weights::names::Root,
};

/// What peft calls all linear layers but the head.
const ALL_LINEAR: &str = "all-linear";

/// The adapter of a [`Pretrained`] model. Its config has the layers and their ranks.
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    settings: AdapterSettings,
    /// `None` for a new one.
    file: Option<PathBuf>,
}

impl Adapter {
    pub fn open(&self) -> Result<Option<Checkpoint>> {
        Ok(self.file.as_ref().map(Checkpoint::open).transpose()?)
    }
}

impl Config {
    /// Whether a model of it has an adapter beside its weights.
    pub fn has_adapter(&self) -> bool {
        !self.adapters.is_empty()
    }

    /// The same without any adapter.
    #[must_use]
    pub fn base(&self) -> Config {
        Config { adapters: Vec::new(), ..self.clone() }
    }

    /// That of an export, which has neither an adapter nor quantised weights.
    #[must_use]
    pub fn as_exported(&self) -> Config {
        Config { quantization: Default::default(), ..self.base() }
    }

    /// For a constructor, its adapter as a tree apart from the [base](Config::base), with values that change nothing yet.
    pub fn lora(&self) -> Lora {
        Lora::of_groups(&Model::blank(&self.base(), DType::F32), &self.adapters)
    }

    /// Its adapter's layers, ranks and scales, in words.
    pub fn adapter_summary(&self) -> Option<String> {
        let mut counts = BTreeMap::new();
        for AdapterGroup { module, rank, scale, .. } in &self.adapters {
            *counts.entry(format!("{} of rank {rank} and scale {scale}", last_name(module))).or_insert(0) +=
                1;
        }
        self.has_adapter()
            .then(|| Vec::from_iter(counts.iter().map(|(kind, count)| format!("{count} {kind}"))).join(", "))
    }
}

impl Pretrained {
    /// The names of an adapter's config and of its weights.
    pub const ADAPTER_FILES: [&str; 2] = [ADAPTER, ADAPTER_WEIGHTS];

    /// Refuses the settings of an adapter whose weights need not be there yet.
    pub(crate) fn check_adapter(folder: &Path) -> Result {
        AdapterSettings::read(folder).map(drop)
    }

    /// If `folder` holds an adapter, the folder or the hub's name of its base. As in transformers, weights beside it come first.
    /// A relative path starts from the working folder, or else from the one that `folder` is in.
    pub fn base_of(folder: &Path) -> Result<Option<PathBuf>> {
        let Some(settings) = AdapterSettings::read(folder)? else { return Ok(None) };
        if [WEIGHTS, WEIGHT_INDEX].iter().any(|file| folder.join(file).exists()) {
            return Ok(Some(folder.into()));
        }
        let name = Path::new(settings.base()?);
        let beside = folder.join("..").join(name);
        let base = if !name.is_dir() && beside.is_dir() { beside } else { name.into() };
        if base.join(ADAPTER).exists() {
            return Err(format!(
                "{}, the base of {}, holds an adapter too",
                base.display(),
                folder.display()
            )
            .into());
        }
        Ok(Some(base))
    }

    /// This model with the LoRA adapter that peft has saved in `folder`, and with the tokenizer there if that is another.
    pub fn with_adapter(mut self, job: &Job, folder: &Path) -> Result<Self> {
        let name = folder.display();
        let settings = AdapterSettings::read(folder)?.ok_or_else(|| format!("{name} has no {ADAPTER}"))?;
        let file = folder.join(ADAPTER_WEIGHTS);
        if !file.exists() {
            return Err(
                format!("{name} has no {ADAPTER_WEIGHTS}; only safetensors weights are supported").into()
            );
        }
        let groups = tensors::groups(&Checkpoint::open(&file)?, modules(job, &self.config)?, &settings);
        self.config.adapters =
            groups.map_err(|cause| format!("the adapter in {name} does not fit {}: {cause}", self.name))?;
        Ok(Pretrained { adapter: Some(Adapter { settings, file: Some(file) }), ..self }
            .with_tokenizer_of(folder))
    }

    /// This model with the tokenizer in an adapter's `folder`, if that has one and it is not the model's own.
    #[must_use]
    pub fn with_tokenizer_of(self, folder: &Path) -> Self {
        let read = |folder: &Path, file: &str| fs::read(folder.join(file)).ok();
        let is_new =
            |file: &&str| read(folder, file).is_some_and(|own| Some(own) != read(&self.folder, file));
        let is_other =
            folder.join("tokenizer.json").exists() && Pretrained::TOKENIZER_FILES.iter().any(is_new);
        Pretrained { tokenizer_folder: if is_other { folder.into() } else { self.folder.clone() }, ..self }
    }

    /// This model with an adapter that is yet to be trained. As in peft, each of `targets` is the end of the names of modules
    /// in transformers, such as `q_proj`. Without any, all linear layers get one but the head and the routers.
    pub fn with_new_adapter(
        mut self,
        job: &Job,
        rank: usize,
        alpha: f64,
        targets: &[String],
    ) -> Result<Self> {
        let all = modules(job, &self.config)?;
        let is_named = |group: &AdapterGroup, target: &str| match target {
            ALL_LINEAR => !["lm_head", ROUTER].iter().any(|end| group.layers[0].0.ends_with(end)),
            _ => ends_with_name(&group.module, target),
        };
        if let Some(target) = targets.iter().find(|target| !all.iter().any(|group| is_named(group, target))) {
            let known = last_names(&all).join(", ");
            return Err(
                format!("`{target}` is no layer that can take an adapter; the model has {known}").into()
            );
        }
        let targets = if targets.is_empty() { &[ALL_LINEAR.into()] } else { targets };
        let mut groups = all.clone();
        groups.retain(|group| targets.iter().any(|target| is_named(group, target)));
        groups.iter_mut().for_each(|group| (group.rank, group.scale) = (rank, alpha / rank as f64));
        // A short name would also match a layer of that name in a model for images, or among experts.
        let short = last_names(&groups);
        let matched = all.iter().filter(|group| short.contains(&last_name(&group.module))).count();
        let is_plain =
            matched == groups.len() && !self.config.is_multimodal() && self.config.experts().is_none();
        let names = if is_plain { short } else { groups.iter().map(|group| &*group.module).collect() };
        let settings = AdapterSettings::new(rank, alpha, &names, self.config.is_gpt2());
        self.config.adapters = groups;
        Ok(Pretrained { adapter: Some(Adapter { settings, file: None }), ..self })
    }

    /// The same model without its adapter.
    #[must_use]
    pub fn base(&self) -> Self {
        Pretrained { config: self.config.base(), adapter: None, ..self.clone() }
    }

    /// As [`Pretrained::companions`], for its adapter alone. Fails if that asks for a way of training that we lack.
    pub fn adapter_companions(&self) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let Adapter { settings, .. } = self.adapter.as_ref().ok_or("the model has no adapter")?;
        Ok([vec![(ADAPTER, settings.for_training(&self.name)?)], self.copied_files()?].concat())
    }
}

/// The modules of transformers that can take an adapter, as yet without a rank.
fn modules(job: &Job, config: &Config) -> Result<Vec<AdapterGroup>> {
    let mut parts = Vec::new();
    let list = || {
        for (path, layer) in linear_layers(&Model::blank(&config.as_exported(), DType::F32)) {
            let stored = Root::of_class(config).candidates(config, &format!("{path}.weight")).swap_remove(0);
            let module = stored.name.trim_end_matches(".weight").to_owned();
            parts.push((stored.place, AdapterGroup { module, ..AdapterGroup::of(&path, &layer) }));
        }
    };
    job.create(list).shapes()?;
    parts.sort_by_key(|(place, part)| (part.module.clone(), *place));
    let joined = parts.chunk_by(|a, b| a.1.module == b.1.module).map(|parts| AdapterGroup {
        layers: parts.iter().flat_map(|(_, part)| part.layers.clone()).collect(),
        ..parts[0].1.clone()
    });
    Ok(joined.collect())
}

fn ends_with_name(module: &str, end: &str) -> bool {
    module.strip_suffix(end).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

fn last_name(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

fn last_names(groups: &[AdapterGroup]) -> Vec<&str> {
    let mut names = Vec::from_iter(groups.iter().map(|group| last_name(&group.module)));
    names.sort_unstable();
    names.dedup();
    names
}
