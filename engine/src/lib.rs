//! The tracer, compiler and executors of shardstep.
#![allow(dead_code)]

mod compile;
mod cpu;
mod cuda;
mod dtype;
mod error;
mod executor;
mod graph;
mod run;

pub use dtype::DType;
pub use error::{Error, Result};
pub use graph::{AttentionOptions, Dim, Keep, Operand, ReduceDims, Shape, Size, Tensor, scope};
