//! Writing arrays to one safetensors file, from the first rank.

use std::{
    ffi::OsString,
    io::{self, Write},
    path::Path,
};

use tempfile::NamedTempFile;

use super::{
    format::POSITION,
    header::{HeaderEntry, header},
    named::{Named, agree_on_arrays},
};
use crate::{
    error::{Error, Result},
    runtime::pools::pool::Pool,
};

/// transformers refuses a file whose metadata lacks this.
const FRAMEWORK: (&str, &str) = ("format", "pt");

/// The file appears whole or not at all. The host holds one array at a time.
/// From an array's path and shape, `stored` gives those in the file.
pub(crate) fn save(
    pool: &Pool,
    path: &Path,
    arrays: Vec<Named>,
    stored: impl Fn(&str, &[usize]) -> (String, Vec<usize>),
) -> Result {
    let _span = tracing::info_span!("save", rank = pool.rank()).entered();
    agree_on_arrays(pool, "a save", &arrays)?;
    let mut entries = Vec::new();
    for (own_name, array) in arrays {
        let (name, shape) = stored(&own_name, array.shape());
        if shape.iter().try_fold(array.dtype().bytes(), |bytes, &n| bytes.checked_mul(n))
            != Some(array.form.global_bytes())
        {
            return Err(Error::new(format!(
                "`{own_name}`, an array of {array:?}, cannot be stored as {shape:?}"
            )));
        }
        match shape.split_first().filter(|_| name.contains(POSITION)) {
            Some((&count, rest)) => entries.extend((0..count).map(|at| HeaderEntry {
                name: name.replace(POSITION, &at.to_string()),
                shape: rest.into(),
                array,
            })),
            None => entries.push(HeaderEntry { name, shape, array }),
        }
    }
    let failed = |error: io::Error| format!("cannot save {}: {error}", path.display());
    let header = header(pool, &mut entries, FRAMEWORK)?;
    let mut file = None;
    pool.ranks.do_on_first_rank(|| {
        file.insert(create_beside(path).map_err(failed)?).write_all(&header).map_err(failed)
    })?;
    // Neighbours are the parts of one array, which may also have been given twice.
    for parts in entries.chunk_by(|a, b| std::ptr::eq(a.array, b.array)) {
        let bytes = parts[0].array.gather_bytes()?;
        let elements: usize = parts.iter().map(|part| part.shape.iter().product::<usize>()).sum();
        let times = elements * parts[0].array.dtype().bytes() / bytes.len().max(1);
        let write = |file: &mut NamedTempFile| (0..times).try_for_each(|_| file.write_all(&bytes));
        pool.ranks.do_on_first_rank(|| file.iter_mut().try_for_each(write).map_err(failed))?;
    }
    pool.ranks.do_on_first_rank(|| file.map_or(Ok(()), |file| publish(file, path)).map_err(failed))
}

fn create_beside(path: &Path) -> io::Result<NamedTempFile> {
    if path.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    let prefix = OsString::from_iter([".".as_ref(), path.file_name().unwrap_or_default(), ".".as_ref()]);
    // Not `tempfile_in`, which would leave the saved file readable by its owner alone.
    tempfile::Builder::new()
        .prefix(&prefix)
        .suffix(".partial")
        .make_in(path.parent().unwrap_or(path), |path| std::fs::File::create_new(path))
}

fn publish(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
