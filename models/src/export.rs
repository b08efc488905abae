//! Writing a model as Hugging Face's libraries expect it.

use std::{fs, path::Path};

use serde_json::{Map, Value};
use shardstep::{Array, DType, Data, Job};

use crate::{
    Result,
    config::{Config, read_text},
    hub::WEIGHTS,
    model::Model,
    pretrained::Pretrained,
};

const CONFIG: &str = "config.json";

impl Pretrained {
    /// The names of the files that an export may have: its config, its weights, and what is copied from the original.
    pub const FILES: &[&str] = &[
        CONFIG,
        WEIGHTS,
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "special_tokens_map.json",
        "added_tokens.json",
        "tokenizer.model",
        "vocab.json",
        "merges.txt",
    ];

    /// Writes `model`, which began as this one, to a new or empty `folder`, with this one's config and tokenizer.
    /// Transformers loads the result. All ranks call this together.
    pub fn export(&self, job: &Job, model: &Model<Array>, folder: impl AsRef<Path>) -> Result {
        let folder = folder.as_ref();
        if model.config != self.config {
            return Err(format!("the model has another config than that in {}", self.folder.display()).into());
        }
        model.refuse_adapters()?;
        job.on_first_rank(|| -> Result<String> {
            let files = self.companions(model.dtype())?;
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
        model.save(job, folder)
    }

    /// The name and the bytes of each file that an export in `dtype` has beside its weights, the config first.
    pub fn companions(&self, dtype: DType) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let folder = &self.folder;
        let text = read_text(&folder.join(CONFIG))?
            .ok_or_else(|| format!("{} has no {CONFIG}", folder.display()))?;
        let mut fields: Map<String, Value> = serde_json::from_str(&text)?;
        let name =
            if dtype == DType::BF16 { "bfloat16".into() } else { format!("float{}", 8 * dtype.bytes()) };
        for field in ["dtype", "torch_dtype"] {
            fields.entry(field).and_modify(|old| *old = name.clone().into());
        }
        // The original may have called a head of its own tied.
        if !self.config.tied && Config::declared(folder)?.tied {
            fields.insert("tie_word_embeddings".into(), false.into());
        }
        let mut files = vec![(CONFIG, serde_json::to_vec_pretty(&fields)?)];
        for &name in Self::FILES[2..].iter().filter(|name| folder.join(name).exists()) {
            let path = folder.join(name);
            files.push((
                name,
                fs::read(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?,
            ));
        }
        Ok(files)
    }
}

impl Model<Array> {
    /// Writes only the weights of an [export](Pretrained::export) to `folder`, as `model.safetensors`, which appears whole.
    /// All ranks call this together.
    pub fn save(&self, job: &Job, folder: impl AsRef<Path>) -> Result {
        self.refuse_adapters()?;
        Ok(job.save_as(folder.as_ref().join(WEIGHTS), self, stored)?)
    }

    fn refuse_adapters(&self) -> Result {
        match self.named_arrays().iter().any(|(path, _)| path.contains(".lora_A.")) {
            true => Err(
                "the model has adapters, which transformers would ignore; export what `Lora::merge` gives"
                    .into(),
            ),
            false => Ok(()),
        }
    }
}

/// The name and the shape that a weight is stored with: heads merge into the rows or columns of a matrix.
fn stored(name: &str, shape: &[usize]) -> (String, Vec<usize>) {
    let parts = match shape.len() {
        0 | 1 => vec![shape],
        _ if name.contains(".experts.") => shape.chunks(1).collect(),
        _ if name.ends_with(".bias") => vec![shape],
        _ if name.ends_with(".c_attn.weight") || name.ends_with(".o_proj.weight") => {
            vec![&shape[..1], &shape[1..]]
        }
        count => vec![&shape[..count - 1], &shape[count - 1..]],
    };
    (by_expert(name), parts.into_iter().map(|part| part.iter().product()).collect())
}

/// Each expert's matrix is stored under a name of its own.
pub(crate) fn by_expert(name: &str) -> String {
    name.replace(".experts.", ".experts.{}.")
}
