//! Turns the traced graph into the graph that every rank runs on its shards.

use shardstep_sharding::{Layout, Mesh};

use super::local::LocalGraph;
use crate::{Error, Result, graph::Graph};

/// The rank graph, and the choices behind it.
pub(crate) struct Partitioned {
    pub graph: LocalGraph,
    /// The layout of each output.
    pub layouts: Vec<Layout>,
    /// The printed plan.
    pub plan: String,
}

/// Places every tensor of `graph`, given the layouts of its inputs and of some of its outputs.
pub(crate) fn partition(
    _graph: &Graph,
    _mesh: &Mesh,
    _inputs: &[Layout],
    _outputs: &[Option<Layout>],
) -> Result<Partitioned> {
    Err(Error::internal("partitioning is not written yet"))
}
