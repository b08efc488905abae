//! Giving each rank a GPU, or agreeing that none gets one.

use std::{
    collections::HashSet,
    env,
    rc::Rc,
    sync::{Arc, OnceLock},
};

use shardstep_collectives::{DeviceEndpoint, Endpoint, PeerBoard};
use shardstep_device::{Compiler, Gpu, Properties, driver_version, gpu_count};

use crate::{Device, Error, Options, Result, job::Seat};

/// The board of threads that share a GPU, which the first of them makes.
pub(crate) type SharedBoard = Arc<OnceLock<Result<Arc<PeerBoard>>>>;

/// Sets what CUDA reads when it starts, before the ranks' threads exist.
pub(crate) fn prepare(options: &Options) {
    if options.device != Device::Cpu && driver_version().is_ok() {
        // Streams that share a hardware queue can hold up the very kernel that one of them waits for.
        set_default("CUDA_DEVICE_MAX_CONNECTIONS", "32");
    }
}

/// All ranks call this together, and either all get a GPU or none does.
pub(crate) fn choose(
    endpoint: &Rc<Endpoint>,
    seat: &Seat,
    options: &Options,
    local_index: usize,
    neighbours: &[usize],
) -> Result<Option<DeviceEndpoint>> {
    let local_size = neighbours.len();
    let candidate = || candidate(local_index, seat.board.is_some().then_some(local_size));
    let candidate = match options.device {
        Device::Cpu => None,
        Device::Auto => candidate().inspect_err(|error| tracing::info!(%error, "running on the CPU")).ok(),
        Device::Cuda => Some(candidate().map_err(|error| Error::Other(format!("cannot use CUDA: {error}")))?),
    };
    let with = if options.peer_memory { ", with peer memory" } else { "" };
    let call = format!("the choice of a device ({:?}{with})", options.device);
    let uuids = endpoint.all_gather(&call, candidate.as_ref().map_or(&[], |gpu| &gpu.uuid))?;
    let Some(candidate) = candidate.filter(|_| !uuids.iter().any(Vec::is_empty)) else { return Ok(None) };
    let gpu = Gpu::open(candidate.ordinal)?;
    let mut board = None;
    if uuids.iter().collect::<HashSet<_>>().len() < uuids.len() {
        match &seat.board {
            Some(shared) => {
                let make = || PeerBoard::new(&gpu, endpoint.size(), options.timeout).map(Arc::new);
                board = Some(shared.get_or_init(make).clone()?);
            }
            None => let_nccl_share(endpoint.rank(), local_size == endpoint.size()),
        }
    }
    // Opening a GPU can be slow, and deadlines only apply from here on.
    endpoint.all_gather(&call, &[])?;
    let neighbours = if options.peer_memory && seat.board.is_none() { neighbours } else { &[] };
    Ok(Some(DeviceEndpoint::new(endpoint, gpu, board).with_neighbours(neighbours.to_vec(), options.timeout)))
}

/// The GPU that a rank would use. `threads` is the number of ranks, if they are threads.
fn candidate(local_index: usize, threads: Option<usize>) -> Result<Properties> {
    let ordinal = ordinal(local_index, gpu_count()?, threads)?;
    Compiler::shared()?;
    Ok(Properties::of(ordinal)?)
}

fn ordinal(local_index: usize, visible: usize, threads: Option<usize>) -> Result<usize> {
    match threads {
        // NCCL refuses threads that share a GPU, and our own kernels stay within one. So they all share.
        Some(threads) if threads > visible && threads <= PeerBoard::MOST_RANKS => Ok(0),
        Some(threads) if threads > visible => Err(Error::Other(format!(
            "{threads} threads would have to share a GPU, but at most {} can",
            PeerBoard::MOST_RANKS
        ))),
        _ => Ok(local_index % visible),
    }
}

/// NCCL accepts processes on one GPU only if it takes them for different hosts, and then uses sockets.
fn let_nccl_share(rank: usize, on_one_host: bool) {
    set("NCCL_HOSTID", &format!("shardstep-rank-{rank}"));
    if on_one_host {
        set_default("NCCL_SOCKET_IFNAME", "lo");
        set_default("NCCL_IB_DISABLE", "1");
    }
}

fn set_default(name: &str, value: &str) {
    if env::var_os(name).is_none() {
        set(name, value);
    }
}

fn set(name: &str, value: &str) {
    if env::var_os(name).is_none_or(|old| old != value) {
        // SAFETY: Rust's own readers take the same lock. Only C code that reads the environment on another
        // thread at this moment could race, so each variable is set once, before the library that reads it
        // starts. CUDA and NCCL offer no other way to set these.
        unsafe { env::set_var(name, value) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ordinals(ranks: usize, visible: usize, threads: bool) -> Result<Vec<usize>> {
        (0..ranks).map(|rank| ordinal(rank, visible, threads.then_some(ranks))).collect()
    }

    #[test]
    fn processes_take_the_visible_devices_in_turn() {
        assert_eq!(ordinals(4, 8, false), Ok(vec![0, 1, 2, 3]));
        assert_eq!(ordinals(4, 2, false), Ok(vec![0, 1, 0, 1]));
        assert_eq!(ordinals(3, 1, false), Ok(vec![0, 0, 0]));
    }

    #[test]
    fn threads_get_a_device_each_or_all_share_one() {
        assert_eq!(ordinals(2, 2, true), Ok(vec![0, 1]));
        assert_eq!(ordinals(3, 2, true), Ok(vec![0, 0, 0]));
        assert!(ordinals(17, 2, true).unwrap_err().to_string().contains("at most 16"));
    }
}
