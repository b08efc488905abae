//! Whole-system tests: many ranks, `mpirun` and GPUs, through the public API and the command line.
//!
//! They run from the repository root. Those that need a GPU have `gpu` in their names and are ignored by default.

mod api;
mod cli;
mod kernels;
mod models;
mod ops;
mod replay;
mod sharding;
mod support;
