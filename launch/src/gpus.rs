//! Giving each rank a GPU, or agreeing that none gets one.

use std::{
    collections::HashSet,
    fmt::Display,
    rc::Rc,
    sync::{Arc, OnceLock},
};

use shardstep_collectives::{DeviceEndpoint, Endpoint, PeerBoard};
use shardstep_device::{Compiler, Gpu, Properties, default_variable, find_cublas, gpu_count, set_variable};

use crate::{Device, Error, Options, Result, assignment::assign, job::Seat};

/// The board of threads that share a GPU, which the first of them makes.
pub(crate) type SharedBoard = Arc<OnceLock<Result<Arc<PeerBoard>>>>;

/// Starts CUDA before MPI can, which would do so without our settings. [`choose`] reports a failure.
pub(crate) fn prepare(options: &Options) {
    if options.device != Device::Cpu {
        drop(gpu_count());
    }
}

/// All ranks call this together, and either all get a GPU or none does.
pub(crate) fn choose(
    endpoint: &Rc<Endpoint>,
    seat: &Seat,
    options: &Options,
    neighbours: &[usize],
) -> Result<Option<DeviceEndpoint>> {
    let own = visible(options.device).map_err(refusal)?;
    let with = if options.peer_memory { ", with peer memory" } else { "" };
    let call = format!("the choice of a device ({:?}{with})", options.device);
    let all = endpoint.all_gather(&call, &Vec::from_iter(own.iter().flat_map(|gpu| gpu.uuid)))?;
    let Some(first) = all.iter().position(|uuids| !uuids.is_empty()) else { return Ok(None) };
    let uuids: Vec<Vec<[u8; 16]>> = all.iter().map(|uuids| uuids.as_chunks().0.to_vec()).collect();
    if let Some(other) = uuids.iter().position(Vec::is_empty) {
        return Err(refusal(format!(
            "rank {first} sees a GPU, but rank {other} sees none; let every rank see one"
        )));
    }
    let ordinals = if seat.board.is_some() { of_threads(uuids.len(), own.len())? } else { assign(&uuids) };
    let gpu = open(&own[ordinals[endpoint.rank()]]).map_err(refusal)?;
    let taken: HashSet<_> = uuids.iter().zip(ordinals).map(|(uuids, ordinal)| uuids[ordinal]).collect();
    let mut board = None;
    if taken.len() < endpoint.size() {
        match &seat.board {
            Some(shared) => {
                let make = || PeerBoard::new(&gpu, endpoint.size(), options.timeout).map(Arc::new);
                board = Some(shared.get_or_init(make).clone()?);
            }
            None => let_nccl_share(endpoint.rank(), neighbours.len() == endpoint.size()),
        }
    }
    // Opening a GPU can be slow, and deadlines only apply from here on.
    endpoint.all_gather(&call, &[])?;
    let neighbours = if options.peer_memory && seat.board.is_none() { neighbours } else { &[] };
    Ok(Some(DeviceEndpoint::new(endpoint, gpu, board).with_neighbours(neighbours.to_vec(), options.timeout)))
}

/// The GPUs that this rank may take. Only the lack of any leads to the CPU, and never a fault.
fn visible(device: Device) -> shardstep_device::Result<Vec<Properties>> {
    if device == Device::Cpu {
        return Ok(Vec::new());
    }
    match gpu_count() {
        Err(shardstep_device::Error::NoGpu(reason)) if device == Device::Auto => {
            tracing::info!(reason, "running on the CPU");
            Ok(Vec::new())
        }
        count => (0..count?).map(Properties::of).collect(),
    }
}

/// Opens a GPU for which the libraries are there.
fn open(gpu: &Properties) -> shardstep_device::Result<Gpu> {
    Compiler::shared(gpu.capability)?;
    find_cublas(Some(gpu.capability))?;
    Gpu::open(gpu.ordinal)
}

fn refusal(cause: impl Display) -> Error {
    Error::Other(format!(
        "cannot use CUDA: {cause}. To run on the CPU, pass `--device cpu` (in Rust, `Device::Cpu`)"
    ))
}

/// The GPU of each thread. NCCL refuses threads that share one, and our own kernels stay within one. So either each
/// has its own, or they all share.
fn of_threads(threads: usize, visible: usize) -> Result<Vec<usize>> {
    const MOST: usize = PeerBoard::MOST_RANKS;
    match threads {
        _ if threads <= visible => Ok((0..threads).collect()),
        ..=MOST => Ok(vec![0; threads]),
        _ => Err(refusal(format!("{threads} threads would have to share a GPU, but at most {MOST} can"))),
    }
}

/// NCCL accepts processes on one GPU only if it takes them for different hosts, and then uses sockets.
fn let_nccl_share(rank: usize, on_one_host: bool) {
    set_variable("NCCL_HOSTID", &format!("shardstep-rank-{rank}"));
    if on_one_host {
        default_variable("NCCL_SOCKET_IFNAME", "lo");
        default_variable("NCCL_IB_DISABLE", "1");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_get_a_device_each_or_all_share_one() {
        assert_eq!(of_threads(2, 2), Ok(vec![0, 1]));
        assert_eq!(of_threads(3, 2), Ok(vec![0, 0, 0]));
        assert!(of_threads(17, 2).unwrap_err().to_string().contains("at most 16"));
    }
}
