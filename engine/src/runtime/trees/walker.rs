//! Takes a tree apart into its leaves, its structure and, on request, its paths.

use std::{
    fmt::{Debug, Display, Write},
    hash::{Hash, Hasher},
};

/// The path of a tree that is just one leaf.
pub(super) const ROOT: &str = "value";

/// What a walk has seen so far.
pub struct Walker<L> {
    pub(crate) leaves: Vec<L>,
    /// Lengths, variants and plain values. Trees of one type differ only in their leaves if these are equal.
    pub(crate) structure: Structure,
    /// The path of each leaf; empty unless made by [`Walker::with_paths`].
    pub(crate) paths: Vec<String>,
    /// Each plain value, length and variant in words; empty unless paths are wanted.
    pub(crate) plain: Vec<String>,
    /// Where the walk is, if paths are wanted. They cost too much to build on every call.
    path: Option<String>,
}

impl<L> Walker<L> {
    pub(crate) fn new() -> Self {
        Walker {
            leaves: Vec::new(),
            structure: Structure::default(),
            paths: Vec::new(),
            plain: Vec::new(),
            path: None,
        }
    }

    pub(crate) fn with_paths() -> Self {
        Walker { path: Some(String::new()), ..Walker::new() }
    }

    /// Walks a part of the tree that has a name or a position.
    pub fn field(&mut self, name: impl Display, walk: impl FnOnce(&mut Self)) {
        let Some(path) = &mut self.path else { return walk(self) };
        let outer = descend(path, name);
        walk(self);
        if let Some(path) = &mut self.path {
            path.truncate(outer);
        }
    }

    /// Where a walk with paths is.
    pub fn path(&self) -> &str {
        self.path.as_deref().unwrap_or_default()
    }

    /// Records which variant of an enum this is.
    pub fn variant(&mut self, position: usize) {
        self.plain(position, format_args!("variant {position}"));
    }

    /// Records a value that tracing may branch on.
    pub(crate) fn plain(&mut self, identity: impl Hash, shown: impl Debug) {
        identity.hash(&mut self.structure);
        if let Some(path) = &self.path {
            self.plain.push(format!("`{path}` = {shown:?}"));
        }
    }

    pub(crate) fn leaf(&mut self, leaf: L) {
        self.leaves.push(leaf);
        if let Some(path) = &self.path {
            self.paths.push(if path.is_empty() { ROOT.into() } else { path.clone() });
        }
    }
}

/// Adds `name` to `path` unless it is empty, and gives the length that the path had.
pub(super) fn descend(path: &mut String, name: impl Display) -> usize {
    let outer = path.len();
    let _ = write!(path, "{}{name}", if outer == 0 { "" } else { "." });
    if path.len() == outer + 1 && outer > 0 {
        path.pop();
    }
    outer
}

/// The very bytes that values feed to a hasher, so that comparing them cannot collide.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Structure(Vec<u8>);

impl Hasher for Structure {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        crate::runtime::pools::lockstep::digest(&self.0)
    }
}
