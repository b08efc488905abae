//! The start of a safetensors file.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
};

use safetensors::tensor::{Metadata, TensorInfo};

use super::format::{RANDOM_KEY, VERSION, VERSION_KEY};
use crate::{
    error::{Error, Result},
    runtime::{
        arrays::array::Array,
        pools::{pool::Pool, random::RandomState},
    },
};

/// A tensor to store, which has the elements of an array or of its shard.
pub(super) struct HeaderEntry<'a> {
    pub name: String,
    pub shape: Vec<usize>,
    pub array: &'a Array,
}

/// Puts `entries` in the order in which their data must follow. `metadata` joins the format's version and the job's random state.
pub(super) fn header(pool: &Pool, entries: &mut [HeaderEntry], metadata: (&str, &str)) -> Result<Vec<u8>> {
    // With the widest elements first, every tensor is aligned.
    entries.sort_by_key(|entry| Reverse(entry.array.dtype().bytes()));
    let (mut tensors, mut names, mut end) = (Vec::new(), HashSet::new(), 0);
    for HeaderEntry { name, shape, array } in &*entries {
        if !names.insert(name) {
            return Err(Error::new(format!("two arrays would be stored as `{name}`")));
        }
        let dtype = array.dtype().stored();
        let start = end;
        end += shape.iter().product::<usize>() * array.dtype().bytes();
        tensors.push((name.clone(), TensorInfo { dtype, shape: shape.clone(), data_offsets: (start, end) }));
    }
    let mut metadata =
        HashMap::from([(VERSION_KEY, VERSION), metadata].map(|(key, value)| (key.into(), value.into())));
    if pool.random.get() != RandomState::default() {
        metadata
            .insert(RANDOM_KEY.into(), serde_json::to_string(&pool.random.get()).map_err(Error::internal)?);
    }
    let metadata = Metadata::new(Some(metadata), tensors).map_err(Error::internal)?;
    let mut value = serde_json::to_value(metadata).map_err(Error::internal)?;
    // Equal arrays must give equal files.
    value.sort_all_objects();
    let mut text = value.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(size_of::<u64>()), b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}
