//! The GPUs that plans are priced for, and the links between them.

use shardstep_sharding::{Cost, Costs, Fabric, Link, SECOND};

use crate::{
    dtype::DType,
    error::{Error, Result},
};

const MIB: usize = 1 << 20;

/// A kind of GPU, in its usual host. Speeds are for a second.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Machine {
    pub name: &'static str,
    pub capability: u32,
    pub multiprocessors: usize,
    /// The bytes that a rank can use.
    pub memory: usize,
    /// The bytes that its memory moves, by the data sheet.
    pub bandwidth: f64,
    /// The multiply-adds of half floats that large matmuls sustain, once the card has reached its limit of power.
    pub tensor_core_operations: f64,
    /// The same for `f32`, and for all other arithmetic.
    pub operations: f64,
    pub host: Host,
}

/// How a GPU is connected. Speeds are the bytes that it sends in a second, as NCCL and copies reach them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Host {
    /// To another GPU of the host.
    peer_bytes: f64,
    reduces_in_switch: bool,
    /// Through its own share of the host's network adapters.
    network_bytes: f64,
    /// To the host's memory.
    pub copied_bytes: f64,
}

const HGX_BLACKWELL: Host = Host { peer_bytes: 780e9, ..HGX_HOPPER };
const HGX_HOPPER: Host =
    Host { peer_bytes: 400e9, reduces_in_switch: true, network_bytes: 45e9, copied_bytes: 48e9 };
const HGX_AMPERE: Host = Host { peer_bytes: 260e9, network_bytes: 23e9, ..PCIE_4 };
const PCIE_5: Host =
    Host { peer_bytes: 40e9, reduces_in_switch: false, network_bytes: 6e9, copied_bytes: 48e9 };
const PCIE_4: Host =
    Host { peer_bytes: 20e9, reduces_in_switch: false, network_bytes: 3e9, copied_bytes: 24e9 };

/// The memory is in MiB, its bandwidth in GB/s, and the two kinds of arithmetic in TFLOP/s.
const fn card(
    name: &'static str,
    [capability, multiprocessors, memory]: [usize; 3],
    speeds: [f64; 3],
    host: Host,
) -> Machine {
    Machine {
        name,
        capability: capability as u32,
        multiprocessors,
        memory: memory * MIB,
        bandwidth: speeds[0] * 1e9,
        tensor_core_operations: speeds[1] * 0.5e12,
        operations: speeds[2] * 0.5e12,
        host,
    }
}

/// The arithmetic of the first is measured. That of the others is a like share of their data sheets' figures.
const CARDS: [Machine; 12] = [
    card("h100", [90, 132, 81_079], [3352.0, 700.0, 52.0], HGX_HOPPER),
    card("h100-pcie", [90, 114, 81_000], [2000.0, 460.0, 36.0], PCIE_5),
    card("h100-nvl", [90, 132, 95_300], [3938.0, 520.0, 42.0], PCIE_5),
    card("h200", [90, 132, 143_150], [4800.0, 700.0, 52.0], HGX_HOPPER),
    card("b200", [100, 148, 182_600], [7700.0, 1450.0, 60.0], HGX_BLACKWELL),
    card("a100", [80, 108, 81_150], [2039.0, 255.0, 18.0], HGX_AMPERE),
    card("a100-40gb", [80, 108, 40_400], [1555.0, 250.0, 18.0], HGX_AMPERE),
    card("l40s", [89, 142, 45_450], [864.0, 230.0, 45.0], PCIE_4),
    card("l4", [89, 58, 22_550], [300.0, 60.0, 12.0], PCIE_4),
    card("a10", [86, 72, 22_550], [600.0, 75.0, 15.0], PCIE_4),
    card("rtx-4090", [89, 128, 24_050], [1008.0, 160.0, 52.0], PCIE_4),
    card("rtx-5090", [120, 170, 32_100], [1792.0, 205.0, 65.0], PCIE_5),
];

/// The least time of one of NCCL's kernels, and of its step from one GPU of a host to the next.
const COLLECTIVE_LAUNCH: f64 = 3.5e-6;
const HOP: f64 = 0.4e-6;
/// A step between hosts. NCCL's trees need one each time that the number of hosts doubles.
const NETWORK_HOP: f64 = 8e-6;
/// See [`Fabric::ramp`].
const RAMP: f64 = 25e-6;

/// Whether a matmul or an attention on this type runs on the tensor cores.
pub(crate) fn has_tensor_cores(dtype: DType) -> bool {
    dtype.is_half()
}

pub(crate) fn cost(seconds: f64) -> Cost {
    (seconds * SECOND as f64).round() as Cost
}

pub(crate) fn seconds(cost: Cost) -> f64 {
    cost as f64 / SECOND as f64
}

impl Machine {
    pub const H100: Machine = CARDS[0];

    /// Letter case, spaces and dashes do not matter.
    pub fn named(name: &str) -> Result<Machine> {
        let plain = |name: &str| name.to_lowercase().replace([' ', '-', '_'], "");
        CARDS.into_iter().find(|card| plain(card.name) == plain(name)).ok_or_else(|| {
            let names = CARDS.map(|card| card.name).join(", ");
            Error::new(format!("there is no profile of the GPU `{name}`; choose one of {names}"))
        })
    }

    /// The profile that is most like a real GPU, with that one's memory.
    pub fn like(capability: u32, multiprocessors: usize, memory: usize) -> Machine {
        let apart = |a: usize, b: usize| a.abs_diff(b) * 1000 / a.max(b);
        let distance = |card: &Machine| {
            let size = apart(card.multiprocessors, multiprocessors) + apart(card.memory, memory);
            (card.capability.abs_diff(capability), size)
        };
        Machine { memory, ..CARDS.into_iter().min_by_key(distance).unwrap_or(Machine::H100) }
    }

    /// The card with the least memory that holds `bytes`.
    pub fn least_holding(bytes: usize) -> Option<Machine> {
        CARDS.into_iter().filter(|card| card.memory >= bytes).min_by_key(|card| card.memory)
    }

    /// The link along an axis of so many `ranks`, of which `local` are on each host of `per_host`.
    pub fn link(&self, ranks: usize, local: usize, per_host: usize) -> Link {
        let (Host { peer_bytes, network_bytes, .. }, hosts) = (self.host, ranks.div_ceil(local));
        let network = if hosts > 1 { 1.0 / network_bytes } else { 0.0 };
        let network_hops = hosts.next_power_of_two().ilog2();
        let fabric = Fabric {
            // Along with other axes, a ring within a host may grow to all of that.
            hop: (cost(HOP), if hosts > 1 { local } else { per_host.max(local) }),
            network_lap: cost(NETWORK_HOP * f64::from(network_hops.saturating_sub(1))),
            ramp: cost(RAMP),
            local_byte: cost(1.0 / peer_bytes),
            ring_byte: cost(network / local as f64),
            direct_byte: cost(network * (ranks - local) as f64 / (ranks - 1).max(1) as f64),
            reduces_in_switch: self.host.reduces_in_switch && hosts == 1,
        };
        Link {
            latency: cost(COLLECTIVE_LAUNCH + NETWORK_HOP * f64::from(network_hops.min(1))),
            byte: fabric.local_byte.max(fabric.ring_byte),
            fabric: Some(fabric),
        }
    }

    /// The sharding planner's prices, for a mesh with these links.
    pub fn costs(&self, links: Vec<Link>) -> Costs {
        Costs {
            links,
            operation: cost(1.0 / self.operations),
            tensor_core_operation: cost(1.0 / self.tensor_core_operations).max(1),
            streamed_byte: cost(1.0 / self.streamed_bytes()),
            held_byte: 0,
        }
    }

    /// The bytes that a kernel which only reads gets in a second.
    pub fn streamed_bytes(&self) -> f64 {
        0.92 * self.bandwidth
    }

    /// The same for one that both reads and writes.
    pub fn moved_bytes(&self) -> f64 {
        0.84 * self.bandwidth
    }

    /// What a process holds on the GPU besides its arrays and scratch space, with so many of NCCL's `communicators`.
    ///
    /// That is CUDA's context, which has a stack for each thread that can be resident, and the code and the workspaces
    /// of the kernels and the libraries.
    pub fn runtime_bytes(&self, communicators: usize) -> usize {
        (326 + 2 * self.multiprocessors + 512 * communicators) * MIB
    }
}
