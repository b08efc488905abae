//! Writing a model as Hugging Face's libraries expect it.

use std::{fs, path::Path};

use serde_json::{Map, Value};
use shardstep::{Array, Job};

use crate::{Model, Result, config::read_text, hub::WEIGHTS};

const CONFIG: &str = "config.json";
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

/// Whether an export may write a file of this name.
pub fn is_exported(name: &str) -> bool {
    [CONFIG, WEIGHTS].contains(&name) || COMPANIONS.contains(&name)
}

impl Model<Array> {
    /// Writes the weights, which are `f32`, to `folder`, with the config and the tokenizer of the model in `original`.
    /// The weights appear last, and whole. All ranks call this together.
    pub(crate) fn export(&self, job: &Job, original: &Path, folder: &Path) -> Result {
        job.on_first_rank(|| copy_companions(original, folder).map(|()| String::new()))?;
        Ok(job.save_as(folder.join(WEIGHTS), self, stored)?)
    }
}

fn copy_companions(original: &Path, folder: &Path) -> Result {
    let write = |name: &str, bytes: &[u8]| {
        fs::write(folder.join(name), bytes)
            .map_err(|e| format!("cannot write {}: {e}", folder.join(name).display()))
    };
    let text = read_text(&original.join(CONFIG))?
        .ok_or_else(|| format!("{} has no {CONFIG}", original.display()))?;
    let mut config: Map<String, Value> = serde_json::from_str(&text)?;
    for field in ["dtype", "torch_dtype"] {
        config.entry(field).and_modify(|dtype| *dtype = "float32".into());
    }
    write(CONFIG, &serde_json::to_vec_pretty(&config)?)?;
    for name in COMPANIONS.into_iter().filter(|name| original.join(name).exists()) {
        let path = original.join(name);
        write(name, &fs::read(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?)?;
    }
    Ok(())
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
