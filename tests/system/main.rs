//! Whole-system tests: many ranks, `mpirun` and GPUs, through the public API and the command line.
//!
//! They run from the repository root. Those that need a GPU have `gpu` in their names and are ignored by default.

#[macro_use]
mod support;

mod api;
mod calls;
mod cli;
mod data_sizes;
mod examples;
mod inside;
mod kernels;
mod lockstep;
mod loops;
mod masks;
mod models;
mod nn;
mod ops;
mod program;
mod replay;
mod sharding;
mod training;
