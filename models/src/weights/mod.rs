//! Between a model's tensors and those of a Hugging Face checkpoint, which may join, transpose or quantise them.

mod coded;
pub(crate) mod layout;
mod matrix;
pub(crate) mod names;
pub(crate) mod read;
pub(crate) mod tying;
pub(crate) mod write;
