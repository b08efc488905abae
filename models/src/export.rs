//! Writing a model as Hugging Face's libraries expect it.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};

use serde_json::{Map, Value};
use shardstep::{Array, Job};

use crate::{Config, Model, Result, config::read_text, hub::WEIGHTS};

/// The file that describes a model.
pub const CONFIG: &str = "config.json";
/// What is copied from the original model, if it has it.
const COMPANIONS: [&str; 9] = [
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

/// The names of the files that an export may have.
pub fn exported_names() -> impl Iterator<Item = &'static str> {
    [CONFIG, WEIGHTS].into_iter().chain(COMPANIONS)
}

/// The files that go with a model's trained weights: its config first, and then its tokenizer's.
/// They are held in memory, so that later changes to the originals do not reach them.
pub struct Companions(Vec<(&'static str, Vec<u8>)>);

impl Companions {
    /// Those of the model in `folder`, which is trained as `config`.
    pub fn read(folder: &Path, config: &Config) -> Result<Self> {
        let text = read_text(&folder.join(CONFIG))?
            .ok_or_else(|| format!("{} has no {CONFIG}", folder.display()))?;
        let mut fields: Map<String, Value> = serde_json::from_str(&text)?;
        for field in ["dtype", "torch_dtype"] {
            fields.entry(field).and_modify(|dtype| *dtype = "float32".into());
        }
        // The original may have called a head of its own tied.
        if !config.tied && config.declares_tying(folder)? {
            fields.insert("tie_word_embeddings".into(), false.into());
        }
        let mut files = vec![(CONFIG, serde_json::to_vec_pretty(&fields)?)];
        for name in COMPANIONS.into_iter().filter(|name| folder.join(name).exists()) {
            let path = folder.join(name);
            files.push((
                name,
                fs::read(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?,
            ));
        }
        Ok(Companions(files))
    }

    /// Their names, in order.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map(|file| file.0)
    }

    /// The bytes of the one that has this name.
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.0.iter().find(|file| file.0 == name).map(|file| &file.1[..])
    }

    /// Writes them to `folder`, so that they outlast a crash.
    pub fn write(&self, folder: &Path) -> Result {
        for (name, bytes) in &self.0 {
            let path = folder.join(name);
            let written =
                File::create(&path).and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()));
            written.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
        }
        let synced = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(synced.map_err(|error| format!("cannot write to {}: {error}", folder.display()))?)
    }
}

impl Model<Array> {
    /// Writes the weights, which are `f32`, to `folder`. They appear whole. All ranks call this together.
    pub(crate) fn export(&self, job: &Job, folder: &Path) -> Result {
        Ok(job.save_as(folder.join(WEIGHTS), self, stored)?)
    }
}

/// The name and the shape that a weight is stored with: heads merge into the rows or columns of a matrix.
fn stored(path: &str, shape: &[usize]) -> (String, Vec<usize>) {
    let name = path.strip_prefix("decoder.").unwrap_or(path);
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
