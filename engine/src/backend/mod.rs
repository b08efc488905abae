//! From a program to something that runs.

mod callback;
pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod executor;
mod wire;
