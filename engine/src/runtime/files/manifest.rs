//! What makes a folder of safetensors files, one from each rank, a checkpoint.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

pub(super) const MANIFEST_FILE: &str = "checkpoint.json";
/// The entry of a rank's safetensors metadata that holds its [`Boxes`] as JSON.
pub(super) const BOXES_KEY: &str = "shardstep_boxes";
const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    shardstep_checkpoint: u64,
    pub note: String,
    /// By rank.
    pub files: Vec<Seal>,
    /// The checksum of the note and the seals.
    xxh3: String,
}

/// The length and the checksum of a file.
#[derive(Serialize, Deserialize)]
pub(super) struct Seal {
    pub bytes: u64,
    pub xxh3: String,
}

/// Where each shard in a rank's file lies in its tensor.
pub(super) type Boxes = BTreeMap<String, Whole>;

#[derive(Serialize, Deserialize)]
pub(super) struct Whole {
    pub shape: Vec<usize>,
    pub starts: Vec<usize>,
}

pub(super) fn file_name(rank: usize) -> String {
    format!("rank-{rank:05}.safetensors")
}

pub(super) fn hex(hash: u64) -> String {
    format!("{hash:016x}")
}

impl Manifest {
    pub fn new(note: &str, files: Vec<Seal>) -> Self {
        Manifest { shardstep_checkpoint: VERSION, xxh3: checksum(note, &files), note: note.into(), files }
    }

    pub fn parse(text: &[u8]) -> Result<Self, String> {
        let damaged = |error: serde_json::Error| format!("it is damaged: {error}");
        let value: serde_json::Value = serde_json::from_slice(text).map_err(damaged)?;
        if let Some(version) = value["shardstep_checkpoint"].as_u64().filter(|&version| version != VERSION) {
            return Err(format!("it has format {version}, and this shardstep reads {VERSION}"));
        }
        let manifest = Manifest::deserialize(value).map_err(damaged)?;
        let is_whole = manifest.xxh3 == checksum(&manifest.note, &manifest.files);
        if is_whole { Ok(manifest) } else { Err("it is damaged: its checksum does not match".into()) }
    }
}

fn checksum(note: &str, files: &[Seal]) -> String {
    let seals: String = files.iter().map(|Seal { bytes, xxh3 }| format!("{bytes} {xxh3}\n")).collect();
    hex(xxh3_64((seals + note).as_bytes()))
}
