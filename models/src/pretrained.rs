//! A model in its folder: its config, its weights and its tokenizer.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use shardstep::{Array, Checkpoint, Create, DType, Elements, Job};

use crate::{
    Result,
    adapter::Adapter,
    config::{Config, declared_dtype, end_ids},
    hub::{self, Files},
    model::Model,
    progress,
    tokenizer::Tokenizer,
    weights::{
        layout::Stored,
        names::{HEAD, Root, within_root},
    },
};

/// What checkpoints store beside the weights: masks, frequencies, a copy of a tied embedding, and scales for rounding activations.
const DERIVED: [&str; 8] = [
    ".attn.bias",
    ".attn.masked_bias",
    "rotary_emb.inv_freq",
    HEAD,
    ".input_scale",
    ".activation_scale",
    ".k_scale",
    ".v_scale",
];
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
    /// Has its `config.json`.
    pub folder: PathBuf,
    /// Has its weights. It is the same folder unless you change it.
    pub weights: PathBuf,
    /// Has its tokenizer, likewise.
    pub tokenizer_folder: PathBuf,
    /// What an adapter calls it: its name on the hub, or else its folder.
    pub name: String,
    pub(crate) adapter: Option<Adapter>,
}

/// Where the tensors of a model come from, by their paths.
pub(crate) struct Sources<'a> {
    pub names: BTreeMap<String, String>,
    /// Those that are stored in another form.
    pub derived: BTreeMap<String, Elements<'a>>,
    /// About a stored tensor that has no place.
    pub complaint: Option<String>,
}

impl Pretrained {
    /// The `model` in a folder or with a name on the Hugging Face hub, which is downloaded unless it is cached.
    /// A peft adapter stands for its base with that adapter. All ranks call this together.
    pub fn open(job: &Job, model: impl AsRef<Path>) -> Result<Self> {
        let folder = hub::download(job, model, Files::Weights)?;
        if folder.join(OUTDATED).exists() {
            let folder = folder.display();
            return Err(format!(
                "the run in {folder} went on after its model was exported; open its latest checkpoint"
            )
            .into());
        }
        let base =
            Pretrained::base_of(&folder)?.map(|base| hub::download(job, base, Files::Weights)).transpose()?;
        let own = base.as_ref().unwrap_or(&folder);
        let model = Pretrained::new(own, job.slowly(|| Config::read(own))?);
        let model = if base.is_some() { model.with_adapter(job, &folder)? } else { model };
        job.agree("the model's config", &model.config)?;
        Ok(model)
    }

    /// The model in `folder`, as a `config` that you have read or changed describes it.
    pub fn new(folder: impl Into<PathBuf>, config: Config) -> Self {
        let folder = folder.into();
        let name = folder.canonicalize().as_ref().unwrap_or(&folder).display().to_string();
        Pretrained {
            config,
            weights: folder.clone(),
            tokenizer_folder: folder.clone(),
            folder,
            name,
            adapter: None,
        }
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
        Ok(Tokenizer::read(&self.tokenizer_folder)?
            .ok_or_else(|| format!("{} has no tokenizer.json", self.tokenizer_folder.display()))?)
    }

    /// The ids that end a text: those of its `generation_config.json`, or else those of its `config.json`.
    /// A tokenizer from another folder adds its own.
    pub fn end_ids(&self) -> Result<Vec<u32>> {
        let mut ids = end_ids(&self.folder)?;
        if self.tokenizer_folder != self.folder {
            for id in self.tokenizer()?.end_ids()? {
                ids.extend((!ids.contains(id)).then_some(id));
            }
        }
        Ok(ids)
    }

    /// Its weights as `dtype`, split as [`Config::shard`] splits them. Each rank reads only its own shards.
    /// All ranks call this together.
    pub fn load(&self, job: &Job, dtype: DType) -> Result<Model<Array>> {
        self.fill(job, self.config.shard(job, job.create(|| Model::blank(&self.config, dtype))))
    }

    /// The same into a `model` that you have placed yourself, which must have a place for every stored weight.
    pub fn fill(&self, job: &Job, model: Create<'_, Model<Array>>) -> Result<Model<Array>> {
        let (file, adapter) = self.open_files()?;
        let Sources { names, derived, complaint } = self.sources(job, &file, adapter.as_ref())?;
        let model = derived.into_iter().fold(model, |model, (path, elements)| model.derive(path, elements));
        let rename = |path: &str| names.get(path).cloned().unwrap_or_else(|| path.into());
        let mut bar = None;
        let report = |done, total| {
            if job.rank() == 0 {
                bar.get_or_insert_with(|| progress::bytes("loading", total)).set_position(done);
            }
        };
        let model = model.rename(rename).progress(report).load(&self.weights)?;
        complaint.map_or(Ok(model), |complaint| Err(complaint.into()))
    }

    /// Its weights, and those of its adapter.
    pub(crate) fn open_files(&self) -> Result<(Checkpoint, Option<Checkpoint>)> {
        // This words a missing or damaged index in Hugging Face's terms.
        if !self.weights.join("checkpoint.json").exists() {
            hub::weight_files(&self.weights)?;
        }
        Ok((Checkpoint::open(&self.weights)?, self.adapter.as_ref().map_or(Ok(None), Adapter::open)?))
    }

    pub(crate) fn sources<'a>(
        &self,
        job: &Job,
        file: &'a Checkpoint,
        adapter: Option<&'a Checkpoint>,
    ) -> Result<Sources<'a>> {
        let mut derived = adapter.map(|file| self.config.adapter_elements(file)).unwrap_or_default();
        let mut names = BTreeMap::new();
        let mismatch = |cause| {
            format!("the weights in {} do not match its config.json: {cause}", self.weights.display())
        };
        let (is_of_run, root) = (file.note().is_some(), Root::of(&self.config, Some(file)));
        let stored = BTreeSet::from_iter(file.names().filter(|name| !is_of_run || name.starts_with(IN_RUN)));
        let mut unused = stored.clone();
        unused.retain(|name| {
            !DERIVED.iter().any(|end| name.ends_with(end)) && (is_of_run || !self.is_foreign(root, name))
        });
        for tensor in Stored::all(job, &self.config, root, Some(file))? {
            for part in &tensor.parts {
                let name = if is_of_run { name_in_run(&part.path, &stored) } else { tensor.name.clone() };
                unused.remove(&*name);
                names.insert(part.path.clone(), name);
            }
            if !is_of_run {
                let reading = tensor.read(file, &self.config).map_err(mismatch)?;
                reading.used.iter().for_each(|name| _ = unused.remove(name.as_str()));
                derived.extend(reading.derived);
            }
        }
        // Some quantisers give every layer a bias of zeros.
        let is_empty = |name: &str| {
            self.config.quantization.stored.is_some()
                && name.ends_with(".bias")
                && file.bytes(name).is_some_and(|(_, bytes)| bytes.iter().all(|&byte| byte == 0))
        };
        let complaint = unused.into_iter().find(|name| !is_empty(name)).map(|name| {
            let folder = self.weights.display();
            format!("the weights in {folder} do not match its config.json, which has no place for `{name}`")
        });
        Ok(Sources { names, derived, complaint })
    }

    /// Whether a stored tensor belongs to the checkpoint but not to the text model: to one for images, to a head that predicts
    /// further tokens, or to the keys of a layer that borrows another's.
    pub(crate) fn is_foreign(&self, root: Root, name: &str) -> bool {
        let (config, own) = (&self.config, within_root(name));
        let layer = own.strip_prefix("layers.").and_then(|rest| rest.split_once('.'));
        match layer.and_then(|(number, rest)| Some((number.parse::<usize>().ok()?, rest))) {
            _ if own.starts_with("mtp.") || (config.is_wrapped && !root.holds(name)) => true,
            Some((index, _)) if index >= config.layers => index < config.layers + config.further_layers,
            Some((index, rest)) => {
                config.layer(index).lender().is_some()
                    && ["self_attn.k_", "self_attn.v_"].iter().any(|part| rest.starts_with(part))
            }
            None => false,
        }
    }
}

fn name_in_run(path: &str, stored: &BTreeSet<&str>) -> String {
    Some(format!("{IN_OLD_RUN}{path}"))
        .filter(|old| stored.contains(&**old))
        .unwrap_or_else(|| format!("{IN_RUN}{path}"))
}
