//! The one model of a GPU's speed, by which every pass weighs its choices.

use shardstep_sharding::{Cost, Costs, Link, SECOND};

use crate::{
    dtype::DType,
    ir::program::{Action, Program},
};

/// What a GPU sustains, in seconds and in counts a second.
pub(crate) struct Machine {
    /// The least time of a kernel.
    pub launch: f64,
    /// Multiply-adds of half floats.
    tensor_core_operations: f64,
    /// All other arithmetic.
    operations: f64,
    pub memory_bytes: f64,
    /// To the host's memory, or from it.
    pub host_bytes: f64,
}

/// An H100 on PCIe 5. Plans are made for it on any device, so that all ranks and all hosts find the same.
pub(crate) const MACHINE: Machine = Machine {
    launch: 3e-6,
    tensor_core_operations: 350e12,
    operations: 30e12,
    memory_bytes: 2.8e12,
    host_bytes: 48e9,
};

/// Whether a matmul or an attention on this type runs on the tensor cores.
pub(crate) fn has_tensor_cores(dtype: DType) -> bool {
    dtype.is_half()
}

impl Machine {
    /// The sharding planner's prices, for a mesh with these links.
    pub fn costs(&self, links: Vec<Link>) -> Costs {
        let price = |per_second: f64| (SECOND as f64 / per_second).round() as Cost;
        Costs {
            links,
            operation: price(self.operations),
            tensor_core_operation: price(self.tensor_core_operations),
            streamed_byte: price(self.memory_bytes),
            held_byte: 0,
        }
    }

    /// How long an instruction takes at the bounds of its sizes. It is bound by its arithmetic or by memory.
    pub fn seconds(&self, program: &Program, action: &Action) -> f64 {
        let mut buffers = [action.reads(), action.writes()].concat();
        buffers.sort_unstable();
        buffers.dedup();
        let bytes: f64 = buffers.iter().map(|&id| program.buffers[id].bytes() as f64).sum();
        let factor = match action {
            Action::Attend(attend) => Some(attend.q.buffer),
            _ => action.large_factor(),
        };
        let is_fast = factor.is_some_and(|factor| has_tensor_cores(program.buffers[factor].dtype));
        let speed = if is_fast { self.tensor_core_operations } else { self.operations };
        let arithmetic = action.multiply_adds(&|size| size.bound() as f64) / speed;
        self.launch + arithmetic.max(bytes / self.memory_bytes)
    }
}
