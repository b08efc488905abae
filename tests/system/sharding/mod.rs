//! Sharding changes no result, and the plans are the expected ones.

mod graphs;
mod plans;
mod reshards;
mod traps;
pub mod values;
