//! Files of training data as rows of token ids, which lie on disk and not in memory.

mod fields;
mod files;
mod json;
mod messages;
mod order;
mod packing;
mod parquet;
mod records;
mod row;
mod source;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod version1;
mod writer;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

pub use files::DataFormat;
pub use messages::messages;
pub use order::Order;
pub use row::{Row, count_targets};
pub(crate) use row::{id_of, is_target, sequences};
use shardstep_models::models::{Pretrained, Tokenizer};
use source::DataSource;
pub use store::{Dataset, Summary};
use writer::Writer;
use xxhash_rust::xxh3::Xxh3;

use crate::Result;

/// Which rules turn a file into tokens. A run keeps those that it began with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rules {
    /// Those of a run whose note has `shardstep_train` = 1.
    Version1,
    /// Those of a new run.
    Current,
}

/// What the user has said about the data.
#[derive(Clone, Debug, Default)]
pub struct DataOptions {
    /// That of all files, whatever their names.
    pub format: Option<DataFormat>,
    /// The field that has a row's text or its conversation.
    pub text_field: Option<String>,
    /// Whether prompts are targets too.
    pub learns_prompts: bool,
    /// Whether a row is filled with several documents.
    pub packs: bool,
}

/// How files become rows.
pub struct Reading<'a> {
    /// For text.
    pub tokenizer: Option<&'a Tokenizer>,
    /// Every id must be below this.
    pub vocab: usize,
    /// A row has at most this many tokens, and one more, which is only a target.
    pub length: usize,
    /// The folder for the temporary files.
    pub spool: &'a Path,
    /// Is asked now and then whether to give up.
    pub is_cancelled: &'a (dyn Fn() -> bool + Sync),
    /// The rules to read by.
    pub rules: Rules,
    /// What the user has said.
    pub options: DataOptions,
}

impl Reading<'_> {
    /// Reads files and folders of them in order, or gives `None` if that is cancelled.
    pub fn read(&self, paths: &[PathBuf]) -> Result<Option<Dataset>> {
        let mut rows = Writer::new(self.spool, self.length)?;
        for path in &files::listed(paths, self.spool)? {
            let format = DataSource { reading: self, path, unit: "line" }.read(&mut rows)?;
            rows.summary.files.push((path.display().to_string(), format.name().into()));
        }
        if (self.is_cancelled)() {
            return Ok(None);
        }
        let data = rows.finish()?;
        if data.summary.rows == 0 {
            let names = Vec::from_iter(paths.iter().map(|path| path.display().to_string())).join(", ");
            let mut causes = data.summary.losses(self.length);
            causes.extend(causes.is_empty().then(|| "that takes two tokens in a row".into()));
            return Err(format!("{names} has nothing to train on: {}", causes.join("; ")).into());
        }
        Ok(Some(if self.options.packs { packing::packed(&data, self.spool, self.length)? } else { data }))
    }

    /// A hash of all that decides the rows of `paths`, which takes no tokenising. A pipe has none, as it can be read only once.
    pub fn key(&self, paths: &[PathBuf]) -> Option<u64> {
        let Reading { vocab, length, rules, options, .. } = self;
        let mut hasher = Xxh3::new();
        hasher.update(format!("{vocab} {length} {rules:?} {options:?}").as_bytes());
        if let Some(folder) = self.tokenizer.map(Tokenizer::folder) {
            for name in Pretrained::TOKENIZER_FILES {
                hasher.update(&fs::read(folder.join(name)).unwrap_or_default());
            }
        }
        for path in files::listed(paths, self.spool).ok()? {
            let file = path.is_file().then(|| File::open(&path).ok())??;
            let bytes = store::add_to_hash(&mut hasher, file).ok()?;
            hasher.update(format!("{bytes} {:?}", DataFormat::of(&path)).as_bytes());
        }
        Some(hasher.digest())
    }
}
