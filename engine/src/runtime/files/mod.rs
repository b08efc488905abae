//! Arrays to and from safetensors files.

pub(crate) mod checkpoint;
mod format;
mod header;
pub(crate) mod load;
mod manifest;
pub(super) mod named;
pub(crate) mod save;
pub(crate) mod sharded;
