//! What the caller chooses about a job.

use std::time::Duration;

/// Where ranks compute.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// On the CPU if no rank sees a GPU, else on GPUs.
    #[default]
    Auto,
    /// On the CPU.
    Cpu,
    /// On GPUs.
    Cuda,
}

/// The settings of a job.
#[derive(Clone, Debug)]
pub struct Options {
    /// The number of ranks to run as threads; one if `None`. Under a launcher it must be the launcher's.
    pub threads: Option<usize>,
    /// Where ranks compute.
    pub device: Device,
    /// How long a rank waits for another, or for its GPU.
    pub timeout: Duration,
    /// Whether GPU work is captured in graphs.
    pub capture: bool,
    /// Whether processes on one host read each other's GPU memory, instead of using NCCL.
    pub peer_memory: bool,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            threads: None,
            device: Device::Auto,
            timeout: Duration::from_secs(300),
            capture: true,
            peer_memory: false,
        }
    }
}
