//! From a traced graph to a checked program, one pass at a time.

pub(crate) mod gemm;
pub(crate) mod local;
pub(crate) mod nest;
pub(crate) mod partition;
mod plan;
pub(crate) mod program;
