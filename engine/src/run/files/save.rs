//! Writing arrays to one safetensors file, from the first rank.

use std::{
    cmp::Reverse,
    io::{self, Write},
    path::Path,
};

use safetensors::tensor::{Metadata, TensorInfo};
use tempfile::NamedTempFile;

use super::{DTYPES, VERSION, VERSION_KEY};
use crate::{
    Error, Result,
    run::{
        Array,
        lockstep::{Stance, digest},
        pool::Pool,
    },
};

/// The file appears whole or not at all. The host holds one array at a time.
pub(in crate::run) fn save(pool: &Pool, path: &Path, mut arrays: Vec<(String, &Array)>) -> Result {
    let _span = tracing::info_span!("save", rank = pool.rank()).entered();
    // With the widest elements first, every tensor is aligned.
    arrays.sort_by_key(|(_, array)| Reverse(array.dtype().bytes()));
    let contents: Vec<_> = arrays.iter().map(|(name, array)| format!("`{name}`: {array:?}")).collect();
    let claims: Vec<_> = (0..arrays.len()).filter_map(|at| Some((at, arrays[at].1.claim.get()?))).collect();
    let (details, name) = (|| contents.clone(), |at: usize| format!("`{}`", arrays[at].0));
    pool.agree_on(
        "a save",
        &Stance { claims: &claims, name: &name, ..Stance::new(digest(&contents), &details) },
    )?;
    arrays.iter().try_for_each(|(_, array)| array.block().map(drop))?;

    let failed = |error: io::Error| format!("cannot save {}: {error}", path.display());
    let header = header(&arrays)?;
    let mut file = None;
    let done = |()| String::new();
    pool.on_first_rank(|| {
        file.insert(create_beside(path).map_err(failed)?).write_all(&header).map(done).map_err(failed)
    })?;
    for (_, array) in &arrays {
        let bytes = array.gather_bytes()?;
        pool.on_first_rank(|| {
            file.iter_mut().try_for_each(|file| file.write_all(&bytes)).map(done).map_err(failed)
        })?;
    }
    pool.on_first_rank(|| file.map_or(Ok(()), |file| publish(file, path)).map(done).map_err(failed)).map(drop)
}

fn header(arrays: &[(String, &Array)]) -> Result<Vec<u8>> {
    let mut tensors = Vec::new();
    let mut end = 0;
    for (name, array) in arrays {
        let stored = DTYPES.iter().find(|pair| pair.0 == array.dtype());
        let dtype = stored.ok_or_else(|| Error::internal("an element type has no stored form"))?.1;
        let start = end;
        end += array.form.global_bytes();
        tensors.push((
            name.clone(),
            TensorInfo { dtype, shape: array.shape().into(), data_offsets: (start, end) },
        ));
    }
    let metadata = Metadata::new(Some([(VERSION_KEY.into(), VERSION.into())].into()), tensors);
    let mut text = serde_json::to_vec(&metadata.map_err(Error::internal)?).map_err(Error::internal)?;
    text.resize(text.len().next_multiple_of(size_of::<u64>()), b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}

fn create_beside(path: &Path) -> io::Result<NamedTempFile> {
    if path.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    // Not `tempfile_in`, which would leave the saved file readable by its owner alone.
    tempfile::Builder::new().make_in(path.parent().unwrap_or(path), |path| std::fs::File::create_new(path))
}

fn publish(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
