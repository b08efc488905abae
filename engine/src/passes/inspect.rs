//! What happens between two passes.

use crate::{
    error::{Error, Result},
    ir::verify::Verify,
};

/// Gives back what the named `pass` has made. A `tracing` event at the level `TRACE` has its text, and a build with
/// debug assertions verifies it, so that a fault is blamed on the pass that made it.
pub(super) fn after<T: Verify>(pass: &str, made: T) -> Result<T> {
    tracing::trace!(pass, "\n{made:#}");
    if cfg!(debug_assertions) {
        made.verify().map_err(|problem| Error::internal(format!("after the pass `{pass}`, {problem}")))?;
    }
    Ok(made)
}
