//! Opening and checking safetensors files.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    fs::{self, File},
    ops::Range,
    path::{Component, Path, PathBuf},
};

use memmap2::Mmap;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::{DTYPES, VERSION, VERSION_KEY};
use crate::{DType, Error, Result};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
const INDEX_LIMIT: usize = 64 << 20;

/// The table of contents of stored tensors. Opening one reads no tensor data and involves no other rank.
pub struct Checkpoint {
    pub(super) path: PathBuf,
    files: Vec<Mmap>,
    pub(super) tensors: BTreeMap<String, Stored>,
}

/// One tensor in a file.
pub(super) struct Stored {
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    file: usize,
    bytes: Range<usize>,
}

impl Checkpoint {
    /// Opens a safetensors file, or a folder with `model.safetensors` or `model.safetensors.index.json`.
    pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
        let path = path.as_ref();
        let mut checkpoint = Checkpoint { path: path.into(), files: Vec::new(), tensors: BTreeMap::new() };
        if !path.is_dir() {
            checkpoint.tensors = checkpoint.add_file(path)?;
        } else if path.join(SINGLE_FILE).exists() {
            checkpoint.tensors = checkpoint.add_file(&path.join(SINGLE_FILE))?;
        } else if path.join(INDEX_FILE).exists() {
            checkpoint.add_indexed(path)?;
        } else {
            return Err(unreadable(path, format!("it has neither {SINGLE_FILE} nor {INDEX_FILE}")));
        }
        Ok(checkpoint)
    }

    /// The names of the stored tensors, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The shape of the tensor `name`, if it is stored.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.tensors.get(name)?.shape)
    }

    /// The element type of the tensor `name`, if it is stored in one that shardstep has.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        let stored = self.tensors.get(name)?.dtype;
        DTYPES.iter().find(|pair| pair.1 == stored).map(|pair| pair.0)
    }

    pub(super) fn data(&self, stored: &Stored) -> &[u8] {
        &self.files[stored.file][stored.bytes.clone()]
    }

    fn add_file(&mut self, path: &Path) -> Result<BTreeMap<String, Stored>> {
        let data = map(path)?;
        let (header, contents) =
            SafeTensors::read_metadata(&data).map_err(|e| unreadable(path, explain(e)))?;
        let version = contents.metadata().as_ref().and_then(|metadata| metadata.get(VERSION_KEY));
        if let Some(version) = version.filter(|version| *version != VERSION) {
            return Err(unreadable(
                path,
                format!("it has format {version}, and this shardstep reads {VERSION}"),
            ));
        }
        let start = size_of::<u64>() + header;
        if contents.data_len() > data.len() {
            return Err(unreadable(path, explain(SafeTensorError::MetadataIncompleteBuffer)));
        }
        let file = self.files.len();
        self.files.push(data);
        let tensors = contents.tensors().into_iter().map(|(name, info)| {
            let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
            (name, Stored { shape: info.shape.clone(), dtype: info.dtype, file, bytes })
        });
        Ok(tensors.collect())
    }

    fn add_indexed(&mut self, folder: &Path) -> Result {
        for (file, names) in read_index(&folder.join(INDEX_FILE))? {
            let path = folder.join(file);
            let mut found = self.add_file(&path)?;
            for name in names {
                let missing =
                    || unreadable(&path, format!("it lacks `{name}`, which {INDEX_FILE} puts there"));
                let stored = found.remove(&name).ok_or_else(missing)?;
                self.tensors.insert(name, stored);
            }
        }
        Ok(())
    }
}

/// The names of the tensors in each file of an index.
fn read_index(path: &Path) -> Result<BTreeMap<String, BTreeSet<String>>> {
    let text = map(path)?;
    if text.len() > INDEX_LIMIT {
        return Err(unreadable(path, format!("an index may have at most {INDEX_LIMIT} bytes")));
    }
    let index: serde_json::Value = serde_json::from_slice(&text).map_err(|error| unreadable(path, error))?;
    let entries =
        index["weight_map"].as_object().ok_or_else(|| unreadable(path, "it has no `weight_map`"))?;
    let inside = |file: &&str| Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
    let mut files = BTreeMap::<_, BTreeSet<_>>::new();
    for (name, file) in entries {
        let outside =
            || unreadable(path, format!("it puts `{name}` in {file}, which is not inside its folder"));
        files
            .entry(file.as_str().filter(inside).ok_or_else(outside)?.into())
            .or_default()
            .insert(name.clone());
    }
    Ok(files)
}

fn map(path: &Path) -> Result<Mmap> {
    // Opening a named pipe would wait for ever.
    if !fs::metadata(path).map_err(|error| unreadable(path, error))?.is_file() {
        return Err(unreadable(path, "it is not a regular file"));
    }
    // SAFETY: the mapping is only ever copied from, as plain bytes. `save` replaces a file without changing
    // it, and the manual asks that no other program changes one while it is open.
    File::open(path).and_then(|file| unsafe { Mmap::map(&file) }).map_err(|error| unreadable(path, error))
}

fn explain(error: SafeTensorError) -> String {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    match error {
        HeaderTooSmall | InvalidHeaderLength => "it is truncated: it ends within its header".into(),
        MetadataIncompleteBuffer => {
            "it is truncated or damaged: its length is not what its header says".into()
        }
        other => format!("it is not a valid safetensors file: {other}"),
    }
}

fn unreadable(path: &Path, why: impl Display) -> Error {
    Error::new(format!("cannot read {}: {why}", path.display()))
}
