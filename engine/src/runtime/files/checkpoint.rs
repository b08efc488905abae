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
use xxhash_rust::xxh3::xxh3_64;

use super::{
    format::{RANDOM_KEY, VERSION, VERSION_KEY},
    manifest::{BOXES_KEY, Boxes, MANIFEST_FILE, Manifest, file_name, hex},
};
use crate::{
    dtype::DType,
    error::{Error, Result},
    runtime::pools::random::RandomState,
};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
const INDEX_LIMIT: usize = 64 << 20;

/// The table of contents of stored tensors. Opening one reads no tensor data and involves no other rank.
pub struct Checkpoint {
    pub(crate) path: PathBuf,
    files: Vec<Mmap>,
    manifest: Option<Manifest>,
    pub(crate) random: Option<RandomState>,
    pub(super) tensors: BTreeMap<String, Stored>,
}

/// One stored tensor.
pub(super) struct Stored {
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    /// One, unless several ranks wrote it.
    pub pieces: Vec<Piece>,
}

/// A box of a tensor, in one file.
#[derive(Clone)]
pub(super) struct Piece {
    pub starts: Vec<usize>,
    pub extents: Vec<usize>,
    file: usize,
    bytes: Range<usize>,
}

impl Stored {
    /// Whether the pieces lie inside the tensor, and together are as large as it.
    pub fn is_complete(&self) -> bool {
        let volume = |extents: &[usize]| extents.iter().fold(1, |all: usize, &one| all.saturating_mul(one));
        let fits = |Piece { starts, extents, .. }: &Piece| {
            [starts.len(), extents.len()] == [self.shape.len(); 2]
                && (0..starts.len()).all(|dim| starts[dim].saturating_add(extents[dim]) <= self.shape[dim])
        };
        self.pieces.iter().all(fits)
            && self.pieces.iter().map(|piece| volume(&piece.extents)).sum::<usize>() == volume(&self.shape)
    }
}

impl Checkpoint {
    /// Opens a safetensors file, a folder with `model.safetensors` or `model.safetensors.index.json`, or one that
    /// [`Job::checkpoint`](crate::Job::checkpoint) wrote.
    pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
        let path = path.as_ref();
        let mut checkpoint = Checkpoint {
            path: path.into(),
            files: Vec::new(),
            manifest: None,
            random: None,
            tensors: BTreeMap::new(),
        };
        if !path.is_dir() {
            checkpoint.tensors = checkpoint.add_file(path)?;
        } else if path.join(MANIFEST_FILE).exists() {
            checkpoint.add_sharded(path)?;
        } else if path.join(SINGLE_FILE).exists() {
            checkpoint.tensors = checkpoint.add_file(&path.join(SINGLE_FILE))?;
        } else if path.join(INDEX_FILE).exists() {
            checkpoint.add_indexed(path)?;
        } else {
            return Err(unreadable(
                path,
                format!("it has neither {SINGLE_FILE} nor {INDEX_FILE} nor {MANIFEST_FILE}"),
            ));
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
        DType::ALL.iter().copied().find(|dtype| dtype.stored() == stored)
    }

    /// The type of the tensor `name` as safetensors spells it, such as `F8_E4M3`, and its bytes, if one file holds it whole.
    pub fn bytes(&self, name: &str) -> Option<(String, &[u8])> {
        let stored =
            self.tensors.get(name).filter(|stored| stored.pieces.len() == 1 && stored.is_complete())?;
        Some((stored.dtype.to_string(), self.data(&stored.pieces[0])))
    }

    /// The note that [`Job::checkpoint`](crate::Job::checkpoint) was given, if that wrote the files.
    pub fn note(&self) -> Option<&str> {
        Some(&self.manifest.as_ref()?.note)
    }

    pub(super) fn data(&self, piece: &Piece) -> &[u8] {
        &self.files[piece.file][piece.bytes.clone()]
    }

    /// Checks the share of the checksums that falls to `rank`.
    pub(super) fn verify(&self, rank: usize, ranks: usize) -> Result {
        let seals = self.manifest.iter().flat_map(|manifest| &manifest.files);
        let mut own = seals.zip(&self.files).enumerate().skip(rank).step_by(ranks);
        match own.find(|(_, (seal, file))| hex(xxh3_64(file)) != seal.xxh3) {
            Some((at, _)) => {
                Err(unreadable(&self.path.join(file_name(at)), "it is damaged: its checksum does not match"))
            }
            None => Ok(()),
        }
    }

    fn add_file(&mut self, path: &Path) -> Result<BTreeMap<String, Stored>> {
        let data = map(path)?;
        let (header, contents) =
            SafeTensors::read_metadata(&data).map_err(|e| unreadable(path, explain(e)))?;
        let entry = |key: &str| contents.metadata().as_ref().and_then(|metadata| metadata.get(key));
        if let Some(version) = entry(VERSION_KEY).filter(|version| *version != VERSION) {
            return Err(unreadable(
                path,
                format!("it has format {version}, and this shardstep reads {VERSION}"),
            ));
        }
        let start = size_of::<u64>() + header;
        if contents.data_len() > data.len() {
            return Err(unreadable(path, explain(SafeTensorError::MetadataIncompleteBuffer)));
        }
        let damaged = |error| unreadable(path, format!("it is damaged: {error}"));
        let mut boxes =
            entry(BOXES_KEY).map_or(Ok(Boxes::new()), |text| serde_json::from_str(text)).map_err(damaged)?;
        self.random =
            entry(RANDOM_KEY).map(|text| serde_json::from_str(text)).transpose().map_err(damaged)?;
        let file = self.files.len();
        self.files.push(data);
        let tensors = contents.tensors().into_iter().map(|(name, info)| {
            let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
            let whole = boxes.remove(&name).map(|whole| (whole.shape, whole.starts));
            let (shape, starts) = whole.unwrap_or_else(|| (info.shape.clone(), vec![0; info.shape.len()]));
            let pieces = vec![Piece { starts, extents: info.shape.clone(), file, bytes }];
            (name, Stored { shape, dtype: info.dtype, pieces })
        });
        Ok(tensors.collect())
    }

    fn add_sharded(&mut self, folder: &Path) -> Result {
        let path = folder.join(MANIFEST_FILE);
        let manifest = Manifest::parse(&map(&path)?).map_err(|why| unreadable(&path, why))?;
        for (rank, seal) in manifest.files.iter().enumerate() {
            let path = folder.join(file_name(rank));
            let found = self.add_file(&path)?;
            let damaged = || unreadable(&path, "it is damaged: it does not fit the other files");
            if self.files[rank].len() as u64 != seal.bytes {
                return Err(damaged());
            }
            for (name, Stored { shape, dtype, pieces }) in found {
                let known = self.tensors.entry(name).or_insert(Stored {
                    shape: shape.clone(),
                    dtype,
                    pieces: Vec::new(),
                });
                if (&known.shape, known.dtype) != (&shape, dtype) {
                    return Err(damaged());
                }
                known.pieces.extend(pieces);
            }
        }
        self.manifest = Some(manifest);
        Ok(())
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
