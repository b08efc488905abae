//! Compiled kernels on disk. An entry is a checksum followed by its contents.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

/// Changes whenever the meaning of a key or the layout of an entry does.
const FORMAT: &str = "kernels-v1";

/// The user's cache folder, if there is one.
pub(crate) fn default_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let base = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("SHARDSTEP_CACHE").or_else(|| Some(base()?.join("shardstep")))
}

/// The name of the entry for the result that `parts` determine.
pub(crate) fn key(parts: &[&str]) -> String {
    let mut hash = Sha256::new();
    for part in [FORMAT].iter().chain(parts) {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    format!("{:x}", hash.finalize())
}

/// An entry's contents, unless it is absent or damaged.
pub(crate) fn read(folder: &Path, key: &str) -> Option<Vec<u8>> {
    let entry = fs::read(folder.join(FORMAT).join(key)).ok()?;
    let (sum, contents) = entry.split_first_chunk()?;
    (*sum == checksum(key, contents)).then(|| contents.to_vec())
}

/// Makes an entry appear whole or not at all, however many processes write it at once.
pub(crate) fn write(folder: &Path, key: &str, contents: &[u8]) -> io::Result<()> {
    let folder = folder.join(FORMAT);
    fs::create_dir_all(&folder)?;
    let mut file = tempfile::NamedTempFile::new_in(&folder)?;
    file.write_all(&checksum(key, contents))?;
    file.write_all(contents)?;
    file.persist(folder.join(key))?;
    Ok(())
}

fn checksum(key: &str, contents: &[u8]) -> [u8; 32] {
    Sha256::new().chain_update(key).chain_update(contents).finalize().into()
}
