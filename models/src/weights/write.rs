//! Writing safetensors files from the first rank, a tensor at a time.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    fs,
    io::{self, Write},
    path::Path,
};

use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};
use serde_json::json;
use shardstep::{Array, DType, Element, Job, bf16, f16};
use tempfile::NamedTempFile;

use super::layout::Stored;
use crate::{
    Result,
    hub::{WEIGHT_INDEX, WEIGHTS},
};

/// Tensors that are written one after the other, and all have one shape and type.
pub(crate) struct Entry<'a> {
    pub names: Vec<String>,
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    /// Gives the bytes of all. Every rank calls it, and only the first one's count.
    pub bytes: Box<dyn Fn() -> Result<Vec<u8>> + 'a>,
}

impl Entry<'_> {
    fn each(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }

    fn len(&self) -> usize {
        self.names.len() * self.each()
    }
}

/// What safetensors calls a float type.
pub(crate) fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::BF16 => Dtype::BF16,
        DType::F16 => Dtype::F16,
        DType::F64 => Dtype::F64,
        _ => Dtype::F32,
    }
}

/// The bytes of a whole array of floats, as `dtype`. All ranks call this together.
pub(crate) fn gathered(array: &Array, dtype: DType) -> Result<Vec<u8>> {
    fn bytes<T: Element, const N: usize>(array: &Array, each: impl Fn(T) -> [u8; N]) -> Result<Vec<u8>> {
        Ok(array.gather::<T>()?.into_iter().flat_map(each).collect())
    }
    match dtype {
        DType::BF16 => bytes(array, |x| bf16::from_f32(x).to_le_bytes()),
        DType::F16 => bytes(array, |x| f16::from_f32(x).to_le_bytes()),
        DType::F64 => bytes(array, f64::to_le_bytes),
        _ => bytes(array, f32::to_le_bytes),
    }
}

impl Stored {
    /// The entry that joins its parts among `arrays`, as `dtype`.
    pub(crate) fn entry<'a>(self, arrays: &'a BTreeMap<String, &Array>, dtype: DType) -> Entry<'a> {
        let (names, shape) = (self.names(), self.shape());
        let bytes = move || {
            let (width, columns) = (dtype.bytes(), self.columns.unwrap_or(1));
            let mut all = vec![0; self.experts.unwrap_or(1) * self.rows * columns * width];
            for part in &self.parts {
                let array =
                    arrays.get(&part.path).ok_or_else(|| format!("the model has no `{}`", part.path))?;
                for (line, at) in gathered(array, dtype)?.chunks_exact(columns * width).zip(0..) {
                    let (matrix, row) = (
                        &mut all[at / part.rows * self.rows * columns * width..],
                        part.start + at % part.rows * part.step,
                    );
                    if !self.is_transposed {
                        matrix[row * line.len()..][..line.len()].copy_from_slice(line);
                        continue;
                    }
                    for (element, column) in line.chunks_exact(width).zip(0..) {
                        matrix[(column * self.rows + row) * width..][..width].copy_from_slice(element);
                    }
                }
            }
            Ok(all)
        };
        Entry { names, shape, dtype: stored_type(dtype), bytes: Box::new(bytes) }
    }
}

/// Writes a model's weights to `folder`. Past `most_bytes` they go to several files, and an index that comes last.
pub(crate) fn write_model(job: &Job, folder: &Path, entries: Vec<Entry>, most_bytes: usize) -> Result {
    let mut files: Vec<Vec<Entry>> = vec![Vec::new()];
    for entry in entries {
        let last = &files[files.len() - 1];
        if !last.is_empty() && last.iter().map(Entry::len).sum::<usize>() + entry.len() > most_bytes {
            files.push(Vec::new());
        }
        files.last_mut().into_iter().zip([entry]).for_each(|(file, entry)| file.push(entry));
    }
    if let [only] = &mut files[..] {
        return write_file(job, &folder.join(WEIGHTS), only);
    }
    let (count, mut places, mut total) = (files.len(), BTreeMap::new(), 0);
    for (entries, number) in files.iter_mut().zip(1..) {
        let file = format!("model-{number:05}-of-{count:05}.safetensors");
        write_file(job, &folder.join(&file), entries)?;
        places.extend(entries.iter().flat_map(|entry| &entry.names).map(|name| (name.clone(), file.clone())));
        total += entries.iter().map(Entry::len).sum::<usize>();
    }
    let (index, path) =
        (json!({"metadata": {"total_size": total}, "weight_map": places}), folder.join(WEIGHT_INDEX));
    on_first_rank(job, &path, || fs::write(&path, format!("{index:#}")))
}

/// The file appears whole or not at all. All ranks call this together.
pub(crate) fn write_file(job: &Job, path: &Path, entries: &mut [Entry]) -> Result {
    // With the widest elements first, every tensor is aligned.
    entries.sort_by_key(|entry| Reverse(entry.dtype.bitsize()));
    let (mut tensors, mut end) = (Vec::new(), 0);
    for (entry, name) in entries.iter().flat_map(|entry| entry.names.iter().map(move |name| (entry, name))) {
        tensors.push((
            name.clone(),
            TensorInfo {
                dtype: entry.dtype,
                shape: entry.shape.clone(),
                data_offsets: (end, end + entry.each()),
            },
        ));
        end += entry.each();
    }
    let notes = HashMap::from(
        [("format", "pt"), ("shardstep_format", "1")].map(|(key, value)| (key.into(), value.into())),
    );
    // Equal tensors must give equal files.
    let mut header = serde_json::to_value(Metadata::new(Some(notes), tensors)?)?;
    header.sort_all_objects();
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
    let mut file: Option<NamedTempFile> = None;
    on_first_rank(job, path, || {
        let prefix = format!(".{}.", path.file_name().unwrap_or_default().display());
        // Not `tempfile_in`, which would leave the file readable by its owner alone.
        let new = tempfile::Builder::new()
            .prefix(&prefix)
            .suffix(".partial")
            .make_in(path.parent().unwrap_or(path), |path| fs::File::create_new(path))?;
        file.insert(new).write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())
    })?;
    for entry in entries {
        let bytes = (entry.bytes)()?;
        on_first_rank(job, path, || file.iter_mut().try_for_each(|file| file.write_all(&bytes)))?;
    }
    on_first_rank(job, path, || {
        file.map_or(Ok(()), |file| {
            file.as_file().sync_all().and_then(|()| Ok(file.persist(path).map(drop)?))
        })
    })
}

fn on_first_rank(job: &Job, path: &Path, write: impl FnOnce() -> io::Result<()>) -> Result {
    job.on_first_rank(|| {
        write().map(|()| String::new()).map_err(|error| format!("cannot save {}: {error}", path.display()))
    })?;
    Ok(())
}
