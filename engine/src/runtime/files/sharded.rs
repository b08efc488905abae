//! Writing a checkpoint, in which each rank has a file of its own.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use xxhash_rust::xxh3::Xxh3;

use super::{
    header::{HeaderEntry, header},
    manifest::{BOXES_KEY, Boxes, MANIFEST_FILE, Manifest, Seal, Whole, file_name, hex},
    named::{Named, agree_on_arrays, require_values},
};
use crate::{
    error::{Error, Result},
    runtime::pools::pool::Pool,
};

const ACTION: &str = "a checkpoint";

/// The ranks fill a hidden folder, which the first then renames. A host holds one shard at a time.
pub(crate) fn checkpoint(pool: &Pool, path: &Path, arrays: Vec<Named>, note: &str) -> Result {
    let _span = tracing::info_span!("checkpoint", rank = pool.rank()).entered();
    agree_on_arrays(pool, ACTION, &arrays)?;
    require_values(&arrays)?;
    let failed = |error: io::Error| Error::new(format!("cannot save {}: {error}", path.display()));
    let draft = draft_of(path).map_err(failed)?;
    pool.ranks.do_on_first_rank(|| begin(path, &draft).map_err(failed))?;
    let finish = || {
        let (bytes, hash) = pool.ranks.slowly(ACTION, || write_own(pool, &draft, arrays, &failed))?;
        let all = pool.ranks.share_words(ACTION, [bytes, hash].into_iter())?;
        let seals = all.iter().map(|words| Seal { bytes: words[0], xxh3: hex(words[1]) }).collect();
        pool.ranks.do_on_first_rank(|| publish(&draft, path, &Manifest::new(note, seals)).map_err(failed))
    };
    finish().inspect_err(|_| {
        // A disk that is full needs the room, and the next attempt removes whatever stays.
        let _stays = (pool.rank() == 0).then(|| fs::remove_dir_all(&draft));
    })
}

fn draft_of(path: &Path) -> io::Result<PathBuf> {
    let name = path.file_name().ok_or(ErrorKind::InvalidFilename)?;
    Ok(path.with_file_name(OsString::from_iter([".".as_ref(), name, ".partial".as_ref()])))
}

fn begin(path: &Path, draft: &Path) -> io::Result<()> {
    if path.symlink_metadata().is_ok() {
        return Err(io::Error::other("it exists already"));
    }
    if draft.exists() {
        fs::remove_dir_all(draft)?;
    }
    fs::create_dir_all(draft)
}

/// Writes the shards of which this rank is the first holder, and gives the file's length and checksum.
fn write_own(
    pool: &Pool,
    draft: &Path,
    mut arrays: Vec<Named>,
    failed: &dyn Fn(io::Error) -> Error,
) -> Result<(u64, u64)> {
    let (mesh, rank) = (&pool.mesh, pool.rank());
    arrays.retain(|(_, array)| {
        array.form.layout.is_held_at(&mesh.coords(rank))
            && array.form.layout.first_replica(mesh, rank) == rank
    });
    let whole = |(name, array): &Named| {
        (name.clone(), Whole { shape: array.shape().into(), starts: array.form.region.starts.clone() })
    };
    let boxes =
        serde_json::to_string(&Boxes::from_iter(arrays.iter().map(whole))).map_err(Error::internal)?;
    let entries = arrays.into_iter().map(|(name, array)| HeaderEntry {
        name,
        shape: array.local_shape().into(),
        array,
    });
    let mut entries: Vec<_> = entries.collect();
    let header = header(pool, &mut entries, (BOXES_KEY, &boxes))?;

    let unshared = || io::Error::other("this rank does not see the folder of rank 0; all must share it");
    let file = File::create_new(draft.join(file_name(rank)));
    let mut file = file.map_err(|e| failed(if e.kind() == ErrorKind::NotFound { unshared() } else { e }))?;
    let (mut length, mut hasher) = (0, Xxh3::new());
    for bytes in [Ok(header)].into_iter().chain(entries.iter().map(|entry| entry.array.shard_bytes())) {
        let bytes = bytes?;
        file.write_all(&bytes).map_err(failed)?;
        hasher.update(&bytes);
        length += bytes.len() as u64;
    }
    file.sync_all().map_err(failed)?;
    Ok((length, hasher.digest()))
}

fn publish(draft: &Path, path: &Path, manifest: &Manifest) -> io::Result<()> {
    if let Some(rank) = (0..manifest.files.len()).find(|&rank| !draft.join(file_name(rank)).exists()) {
        return Err(io::Error::other(format!(
            "rank 0 does not see the file of rank {rank}; all must share a folder"
        )));
    }
    let mut file = File::create_new(draft.join(MANIFEST_FILE))?;
    file.write_all(&serde_json::to_vec_pretty(manifest)?)?;
    file.sync_all()?;
    File::open(draft)?.sync_all()?;
    fs::rename(draft, path)?;
    File::open(path.join(".."))?.sync_all()
}
