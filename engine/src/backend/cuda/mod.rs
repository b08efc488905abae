//! The CUDA executor.
//!
//! A [`pool`] is one stream and the memory that its programs share. For each [`bucket`] of sizes, a program
//! becomes a [`sequence`] of launches, which an [`executable`] captures and replays.

mod bucket;
mod codegen;
mod exchange;
mod executable;
mod executor;
mod faults;
mod fork;
mod gemm;
pub(crate) mod kernels;
mod legs;
mod memory;
mod moves;
mod pool;
mod queue;
mod sequence;
mod staging;
mod stream_op;
mod tensor_map;
#[cfg(test)]
mod tests;
mod trips;

use std::rc::Rc;

use shardstep_launch::Rank;
use shardstep_sharding::Mesh;

use super::executor::Executor;
use crate::error::{Error, Result};

/// A pool on the rank's GPU.
pub(crate) fn executor(rank: &Rc<Rank>, mesh: &Mesh) -> Result<Rc<dyn Executor>> {
    Ok(Rc::new(pool::SharedPool::new(rank, mesh)?))
}

impl From<shardstep_device::Error> for Error {
    fn from(error: shardstep_device::Error) -> Self {
        Error::new(error)
    }
}
