//! From kernels to a program: their order, their buffers and their streams.

pub(crate) mod buffers;
mod copies;
mod lifetimes;
pub(crate) mod link;
pub(crate) mod offload;
mod packing;
pub(crate) mod schedule;
pub(crate) mod streams;
pub(crate) mod timeline;
