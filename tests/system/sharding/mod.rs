//! Sharding changes no result, and the plans are the expected ones.

mod costs;
mod dtensor;
mod edges;
mod extending;
mod graphs;
mod intervals;
mod kernels;
mod limits;
mod local;
mod operations;
mod pending;
mod plans;
mod ragged;
mod reshards;
mod spread;
mod traffic;
mod traps;
mod validator;
pub mod values;
