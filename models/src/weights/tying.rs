//! Whether a checkpoint's output head is its embedding. Its config may say so wrongly.

use std::path::Path;

use shardstep::Checkpoint;

use super::{
    matrix::{FLOATS, Wanted},
    names::{HEAD, is_embedding},
};

/// Whether `folder` stores both an embedding and a head, with different values.
pub(crate) fn has_own_head(folder: &Path) -> bool {
    // Weights that are absent or damaged are an error only where they are loaded.
    let Ok(checkpoint) = &Checkpoint::open(folder) else { return false };
    let head = checkpoint.names().find(|name| name.ends_with(HEAD));
    // A checkpoint of a training run stores no tensor twice.
    if checkpoint.note().is_some() {
        return head.is_some();
    }
    let Some((head, embedding)) = head.zip(checkpoint.names().find(|name| is_embedding(name))) else {
        return false;
    };
    let shape = checkpoint.shape(embedding).unwrap_or_default();
    let table = |name: &str| {
        Wanted { checkpoint, name: name.into(), types: FLOATS }.tables(None, shape, 1).ok()?.pop()
    };
    table(head).zip(table(embedding)).is_none_or(|(head, embedding)| {
        let is_copy = (head.dtype, head.bytes) == (embedding.dtype, embedding.bytes);
        !is_copy && (0..shape.iter().product()).any(|at| head.float(at, 0) != embedding.float(at, 0))
    })
}
