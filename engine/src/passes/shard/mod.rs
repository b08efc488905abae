//! From the global graph to the graph of one rank, which is SPMD partitioning.

pub(crate) mod bucket;
pub(crate) mod outline;
pub(crate) mod partition;
pub(crate) mod plan;
