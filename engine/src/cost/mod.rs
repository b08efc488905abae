//! How long work takes.

mod kernels;
pub(crate) mod machine;
pub(crate) mod timeline;
mod traffic;
pub(crate) mod work;
