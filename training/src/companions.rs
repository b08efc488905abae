//! The files that go with trained weights.

use std::{fs::File, io::Write, path::Path};

use shardstep::DType;
use shardstep_models::models::Pretrained;

use crate::Result;

/// The file that describes a model.
pub const CONFIG: &str = Pretrained::FILES[0];
/// The file of its weights.
pub const WEIGHTS: &str = Pretrained::FILES[1];
/// The file that describes an adapter.
pub const ADAPTER_CONFIG: &str = Pretrained::ADAPTER_FILES[0];
/// The file of an adapter's weights.
pub const ADAPTER_WEIGHTS: &str = Pretrained::ADAPTER_FILES[1];

/// The config of a model or of an adapter first, and then its tokenizer's files.
/// They are held in memory, so that later changes to the originals do not reach them.
pub struct Companions(Vec<(&'static str, Vec<u8>)>);

impl Companions {
    /// Those of `model` once it is trained, or of its adapter if it has one.
    pub fn of(model: &Pretrained) -> Result<Self> {
        Ok(Companions(if model.config.has_adapter() {
            model.adapter_companions()
        } else {
            model.companions(DType::F32)
        }?))
    }

    /// The name of the file of the weights that they go with.
    pub fn weights(&self) -> &'static str {
        if self.get(ADAPTER_CONFIG).is_some() { ADAPTER_WEIGHTS } else { WEIGHTS }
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
