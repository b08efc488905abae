//! Tests of whole jobs: their collectives on every backend, and how they start, wait and fail.

mod failures;
mod gpu_failures;
mod hosts;
#[path = "../../../tests/stand_in/mod.rs"]
mod stand_in;
mod starting;
mod suite;
mod support;
mod waiting;
