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

/// The bytes of the widest vectorised load, which takes neighbouring elements with one instruction.
pub(crate) const VECTOR_LOAD_BYTES: usize = 16;

/// What the choice of kernels and their generator need to know of a GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GpuSpec {
    pub multiprocessors: usize,
    /// Whether it has programmatic dependent launch, by which a kernel starts before the one ahead of it has ended
    /// (compute capability 9.0).
    pub dependent_launch: bool,
    /// Whether it has the tensor cores of compute capability 8.0.
    pub tensor_cores: bool,
    /// Whether a warpgroup, which is four warps, can run them beside other work (only compute capability 9.0).
    pub warpgroups: bool,
}

impl GpuSpec {
    pub fn new(capability: u32, multiprocessors: usize) -> Self {
        GpuSpec {
            multiprocessors,
            dependent_launch: capability >= 90,
            tensor_cores: capability >= 80,
            warpgroups: capability == 90,
        }
    }

    /// How many blocks fill the device.
    pub fn blocks(self) -> usize {
        self.multiprocessors * 8
    }
}
