//! The machine that a program is compiled for.

use shardstep_sharding::Costs;

#[derive(Clone)]
pub(crate) struct Target {
    /// The prices by which plans are chosen.
    pub costs: Costs,
    /// Whether the collectives lose a NaN in a maximum or minimum, as those of NCCL do.
    pub loses_nan: bool,
}

impl Target {
    pub fn new(costs: &Costs) -> Self {
        Target { costs: costs.clone(), loses_nan: true }
    }
}
