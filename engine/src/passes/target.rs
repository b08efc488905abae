//! The machine that a program is compiled for.

use shardstep_sharding::Costs;

use crate::{cost::machine::Machine, dtype::DType, ir::graph::op::Share};

#[derive(Clone)]
pub(crate) struct Target {
    /// The GPU that all ranks price their work for, and the prices by which plans are chosen.
    pub machine: Machine,
    pub costs: Costs,
    /// What a rank holds on its device besides arrays and scratch space.
    pub runtime_bytes: usize,
    /// Whether the collectives lose a NaN in a maximum or minimum, as those of NCCL do.
    pub loses_nan: bool,
    /// Whether they read counts from the device, and so send only live rows. Those of NCCL do not.
    pub reads_counts: bool,
    /// What kernels are selected for. It never changes the sharding plan.
    pub processor: Processor,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Processor {
    Cpu,
    Gpu(GpuSpec),
}

impl Processor {
    /// Whether it has a kernel for a nest with matmuls of many vectors.
    pub fn fuses_gemms(self) -> bool {
        matches!(self, Processor::Gpu(gpu) if gpu.tensor_cores)
    }
}

impl Target {
    /// The part of its pieces that an all-to-all with counts carries, if the `usual` share of them is live.
    pub fn carried(&self, usual: Share) -> f64 {
        if self.reads_counts { usual.fraction() } else { 1.0 }
    }

    /// H100s with these prices.
    #[cfg(test)]
    pub fn new(costs: &Costs) -> Self {
        let processor = Processor::Gpu(GpuSpec::H100);
        Target {
            machine: Machine::H100,
            costs: costs.clone(),
            runtime_bytes: 0,
            loses_nan: true,
            reads_counts: false,
            processor,
        }
    }
}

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
    /// Such a GPU also has the tensor memory accelerator (TMA).
    pub warpgroups: bool,
    /// The shared memory of a multiprocessor.
    shared_bytes: usize,
}

impl GpuSpec {
    #[cfg(test)]
    pub const H100: GpuSpec = GpuSpec::new(90, 132);

    pub const fn new(capability: u32, multiprocessors: usize) -> Self {
        GpuSpec {
            multiprocessors,
            dependent_launch: capability >= 90,
            tensor_cores: capability >= 80,
            warpgroups: capability == 90,
            shared_bytes: match capability {
                90 | 100 | 103 => 228 << 10,
                80 | 87 => 164 << 10,
                _ => 100 << 10,
            },
        }
    }

    /// Fails with the reason unless its tensor cores multiply this type.
    pub fn check_tensor_cores(self, dtype: DType) -> Result<(), String> {
        if !dtype.is_half() && dtype != DType::F32 {
            return Err(format!("`{dtype}` does not run on the tensor cores"));
        }
        if self.tensor_cores { Ok(()) } else { Err("the GPU's compute capability is below 8.0".into()) }
    }

    /// The shared memory that each block may use if this many are `resident` on a multiprocessor.
    pub fn shared_bytes_of_each(self, resident: usize) -> usize {
        self.shared_bytes / resident - 1024
    }

    /// How many blocks fill the device.
    pub fn blocks(self) -> usize {
        self.multiprocessors * 8
    }
}
