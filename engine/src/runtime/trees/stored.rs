//! The names and shapes in a file, from which a tree takes its structure.

use std::{collections::BTreeMap, fmt::Display};

use super::walker::{ROOT, descend};
use crate::{
    dtype::DType,
    error::{Error, Result},
    pattern,
    trace::handle::Tensor,
};

/// A walk along the paths that a tree would have.
pub struct Stored {
    /// The shape of each tensor, and its type if it is one of ours.
    tensors: BTreeMap<String, (Vec<usize>, Option<DType>)>,
    path: String,
    found: usize,
}

impl Stored {
    pub(crate) fn new(tensors: BTreeMap<String, (Vec<usize>, Option<DType>)>) -> Self {
        Stored { tensors, path: String::new(), found: 0 }
    }

    /// Makes the part of the tree that has a name or a position.
    pub fn field<T>(&mut self, name: impl Display, make: impl FnOnce(&mut Self) -> T) -> T {
        let outer = descend(&mut self.path, name);
        let made = make(self);
        self.path.truncate(outer);
        made
    }

    /// Zeros that stand for the tensor at the path.
    pub(super) fn tensor(&mut self) -> Result<Tensor> {
        let name = if self.path.is_empty() { ROOT } else { &self.path };
        let missing = || {
            Error::new(format!("it has no tensor `{name}`; it has {}", pattern::sample(self.tensors.keys())))
        };
        let (shape, dtype) = self.tensors.get(name).ok_or_else(missing)?;
        self.found += 1;
        Ok(Tensor::zeros(
            shape,
            dtype.ok_or_else(|| Error::new(format!("`{name}` has a type that is not supported")))?,
        ))
    }

    /// What `make` gives, or nothing if it fails before it has found any tensor.
    pub(super) fn optional<T>(&mut self, make: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        let earlier = self.found;
        let made = make(self);
        if made.is_err() && self.found == earlier { Ok(None) } else { made.map(Some) }
    }

    /// How long the list at the path is. A mistyped name must not pass for an empty one.
    pub(super) fn list_len(&self) -> Result<usize> {
        let prefix = if self.path.is_empty() { String::new() } else { format!("{}.", self.path) };
        let position = |name: &String| name.strip_prefix(&prefix)?.split('.').next()?.parse::<u32>().ok();
        let missing = || {
            Error::new(format!("it has no list `{prefix}0`; it has {}", pattern::sample(self.tensors.keys())))
        };
        Ok(self.tensors.keys().filter_map(position).max().ok_or_else(missing)? as usize + 1)
    }

    pub(super) fn lacks_value(&self) -> Error {
        Error::new(format!("no file says what `{}` is: give that field a `#[tree(default = ..)]`", self.path))
    }
}
