//! Writing a model as Hugging Face's libraries expect it.

use std::{collections::BTreeMap, fs, path::Path};

use serde_json::{Map, Value};
use shardstep::{Array, Checkpoint, DType, Data, Job};

use crate::{
    Result,
    config::{Config, quantization, read_text},
    hub::WEIGHTS,
    model::Model,
    pretrained::Pretrained,
    weights::{
        layout::Stored,
        names::{HEAD, Root, within_root},
        write::{Entry, write_model},
    },
};

/// An export has several files if its weights are larger than this.
const FILE_BYTES: usize = 5_000_000_000;
const CONFIG: &str = "config.json";
const GENERATION: &str = "generation_config.json";

impl Pretrained {
    /// The names of the files that an export may have: its config, its weights, and what is copied from the original.
    pub const FILES: &[&str] = &[
        CONFIG,
        WEIGHTS,
        GENERATION,
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "special_tokens_map.json",
        "added_tokens.json",
        "tokenizer.model",
        "vocab.json",
        "merges.txt",
        "preprocessor_config.json",
        "processor_config.json",
    ];
    /// Those among them that make up its tokenizer.
    pub const TOKENIZER_FILES: &[&str] = Self::FILES.split_at(11).0.split_at(3).1;

    /// Writes `model`, which began as this one, to a new or empty `folder` as `dtype`, with this one's config and tokenizer.
    /// Transformers loads the result. Weights of over 5 GB go to several files, and no rank holds more than a tensor of them.
    /// All ranks call this together.
    pub fn export(&self, job: &Job, model: &Model<Array>, dtype: DType, folder: impl AsRef<Path>) -> Result {
        let folder = folder.as_ref();
        self.check(model)?;
        self.begin_export(job, dtype, folder)?;
        self.save(job, model, dtype, folder, FILE_BYTES)
    }

    /// Makes the folder, with all but the weights.
    pub(crate) fn begin_export(&self, job: &Job, dtype: DType, folder: &Path) -> Result {
        job.on_first_rank(|| -> Result<String> {
            let files = self.companions(dtype)?;
            let failed = |error| format!("cannot export to {}: {error}", folder.display());
            if fs::create_dir_all(folder)
                .and_then(|()| fs::read_dir(folder))
                .map_err(failed)?
                .next()
                .is_some()
            {
                return Err(format!("cannot export to {}, which is not empty", folder.display()).into());
            }
            files.iter().try_for_each(|(name, bytes)| fs::write(folder.join(name), bytes)).map_err(failed)?;
            Ok(String::new())
        })?;
        Ok(())
    }

    /// The name and the bytes of each file that an export in `dtype` has beside its weights, the config first.
    pub fn companions(&self, dtype: DType) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let folder = &self.folder;
        let text = read_text(&folder.join(CONFIG))?
            .ok_or_else(|| format!("{} has no {CONFIG}", folder.display()))?;
        let mut fields: Map<String, Value> = serde_json::from_str(&text)?;
        let name =
            if dtype == DType::BF16 { "bfloat16".into() } else { format!("float{}", 8 * dtype.bytes()) };
        let update = |fields: &mut Map<String, Value>| {
            fields.remove(quantization::FIELD);
            for field in ["dtype", "torch_dtype"] {
                fields.entry(field).and_modify(|old| *old = name.clone().into());
            }
        };
        update(&mut fields);
        fields
            .values_mut()
            .filter_map(Value::as_object_mut)
            .filter(|inner| inner.contains_key("model_type"))
            .for_each(update);
        // The original may have called a head of its own tied.
        if !self.config.tied && Config::declared(folder)?.tied {
            fields.insert("tie_word_embeddings".into(), false.into());
        }
        Ok([vec![(CONFIG, serde_json::to_vec_pretty(&fields)?)], self.copied_files()?].concat())
    }

    /// Those of the tokenizer and of generation, which must stop where that tokenizer ends a text.
    pub(crate) fn copied_files(&self) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let mut files = Vec::new();
        for &name in &Self::FILES[2..] {
            let path =
                if Self::TOKENIZER_FILES.contains(&name) { &self.tokenizer_folder } else { &self.folder }
                    .join(name);
            if name == GENERATION && self.tokenizer_folder != self.folder {
                let mut fields: Map<String, Value> =
                    serde_json::from_str(read_text(&path)?.as_deref().unwrap_or("{}"))?;
                fields.insert("eos_token_id".into(), self.end_ids()?.into());
                files.push((name, serde_json::to_vec_pretty(&fields)?));
            } else if path.exists() {
                files.push((
                    name,
                    fs::read(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?,
                ));
            }
        }
        Ok(files)
    }

    /// Writes only the weights of an [export](Pretrained::export) to `folder`, in files of about `file_bytes` at most, each of which
    /// appears whole. They keep what this one stores besides the text model. All ranks call this together.
    pub fn save(
        &self,
        job: &Job,
        model: &Model<Array>,
        dtype: DType,
        folder: impl AsRef<Path>,
        file_bytes: usize,
    ) -> Result {
        self.check(model)?;
        let arrays = BTreeMap::from_iter(model.named_arrays());
        let entry = |stored: Stored| {
            // Buffers keep their precision.
            let own = arrays.get(&stored.parts[0].path).map_or(dtype, |array| array.dtype());
            stored.entry(&arrays, if own == model.dtype() { dtype } else { own })
        };
        // A run that is resumed may have lost its original.
        self.write_weights(job, Checkpoint::open(&self.folder).ok(), folder.as_ref(), file_bytes, entry)
    }

    /// Writes the `entry` of each tensor of the text model, and what else the `original` stores.
    pub(crate) fn write_weights<'a>(
        &self,
        job: &Job,
        original: Option<Checkpoint>,
        folder: &Path,
        file_bytes: usize,
        entry: impl Fn(Stored) -> Entry<'a>,
    ) -> Result {
        let original = original.filter(|file| file.note().is_none());
        let found = Root::of(&self.config, original.as_ref());
        let root = found.or_class(&self.config);
        let mut entries = Vec::new();
        for mut stored in Stored::all(job, &self.config, root, original.as_ref())? {
            let path = &stored.parts[0].path;
            if within_root(&stored.name) == HEAD && path != HEAD {
                stored.name = root.candidates(&self.config, path).swap_remove(0).name;
            }
            entries.push(entry(stored));
        }
        for (file, name) in original.iter().flat_map(|file| file.names().map(move |name| (file, name))) {
            if let Some((kind, bytes)) = file.bytes(name).filter(|_| self.is_foreign(found, name)) {
                let (shape, dtype) =
                    (file.shape(name).unwrap_or_default().into(), serde_json::from_value(kind.into())?);
                entries.push(Entry {
                    names: vec![name.into()],
                    shape,
                    dtype,
                    bytes: Box::new(|| Ok(bytes.into())),
                });
            }
        }
        job.agree("the tensors to export", &Vec::from_iter(entries.iter().map(|entry| &entry.names)))?;
        write_model(job, folder, entries, file_bytes)
    }

    fn check(&self, model: &Model<Array>) -> Result {
        let has = |part: &str| model.named_arrays().iter().any(|(path, _)| path.contains(part));
        let problem = match () {
            () if model.config.as_exported() != self.config.as_exported() => {
                format!("has another config than that in {}", self.folder.display())
            }
            () if has(".lora_A.") => {
                "has adapters, which transformers would ignore; export what `Lora::merge` gives".into()
            }
            () if has(".weight_scale") => {
                "has quantised weights; load it with `Config::dequantized` to export it".into()
            }
            () => return Ok(()),
        };
        Err(format!("the model {problem}").into())
    }
}
