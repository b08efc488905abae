//! Results on disk, which many processes may read and write at once. An entry is a checksum and its contents.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

/// The entries of one format.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    /// `SHARDSTEP_CACHE`, or else a folder within the user's cache folder, if there is one.
    pub fn default_root() -> Option<PathBuf> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let base = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
        variable("SHARDSTEP_CACHE").or_else(|| Some(base()?.join("shardstep")))
    }

    /// The name `format` must change whenever the meaning of a key or the layout of an entry does.
    pub fn new(root: &Path, format: &str) -> Cache {
        Cache { folder: root.join(format) }
    }

    /// An entry's contents, unless it is absent or damaged.
    pub fn read(&self, key: &str) -> Option<Vec<u8>> {
        let entry = fs::read(self.folder.join(key)).ok()?;
        let (sum, contents) = entry.split_first_chunk()?;
        (*sum == checksum(key, contents)).then(|| contents.to_vec())
    }

    /// Makes an entry appear whole or not at all. A failure only costs a later run time, so it is just logged.
    pub fn write(&self, key: &str, contents: &[u8]) {
        if let Err(error) = self.try_write(key, contents) {
            tracing::debug!(%error, folder = %self.folder.display(), "a result was not cached");
        }
    }

    fn try_write(&self, key: &str, contents: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&checksum(key, contents))?;
        file.write_all(contents)?;
        file.persist(self.folder.join(key))?;
        Ok(())
    }
}

/// The name of the entry for the result that `parts` determine.
pub(crate) fn key(parts: &[&str]) -> String {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    format!("{:x}", hash.finalize())
}

fn checksum(key: &str, contents: &[u8]) -> [u8; 32] {
    Sha256::new().chain_update(key).chain_update(contents).finalize().into()
}
