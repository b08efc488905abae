//! One suite of collectives, which every backend must pass in every group of mesh axes.

mod backends;
mod cases;
mod reference;

use shardstep_device::{Stream, gpu_count};
use shardstep_launch::{Device, Options, Rank, Result, run};
use shardstep_sharding::Mesh;

use crate::support::options;

fn check_mesh(mesh: &str, device: Device) -> Result {
    check_with(mesh, device, false)
}

fn check_with(mesh: &str, device: Device, peer_memory: bool) -> Result {
    let mesh = Mesh::parse(mesh, None).unwrap();
    run(&Options { peer_memory, ..options(mesh.ranks(), device) }, |rank| {
        if device == Device::Cuda {
            check_choice_of_gpu(&rank)?;
        }
        // As in the engine, a rank keeps one stream. Two ranks' streams must never share a queue of the GPU.
        let stream = rank.gpu().map(|gpu| Stream::new(&gpu)).transpose()?;
        let axes = mesh.sizes().len();
        for subset in 0..1 << axes {
            let chosen: Vec<_> = (0..axes).filter(|axis| subset >> axis & 1 == 1).collect();
            let mut ranks = mesh.group(rank.index(), &chosen);
            // Members need not be in the order of their ranks.
            if chosen.len() > 1 {
                ranks.rotate_left(1);
            }
            match &stream {
                Some(stream) => {
                    backends::check_device_group(&rank, stream, &ranks)?;
                    backends::check_live_counts(&rank, stream, &ranks)?;
                }
                None => backends::check_host_group(&rank, &ranks)?,
            }
        }
        Ok(())
    })
}

fn check_choice_of_gpu(rank: &Rank) -> Result {
    let (visible, are_threads) = (gpu_count()?, shardstep_launch::launched_ranks()?.is_none());
    assert_eq!(rank.shares_context(), are_threads && rank.size() > visible);
    let expected = if rank.shares_context() { 0 } else { rank.index() % visible };
    assert_eq!(rank.gpu().unwrap().properties().ordinal, expected);
    Ok(())
}

#[test]
fn threads() {
    for mesh in ["a=1", "a=2,b=3", "a=2,b=1,c=2"] {
        check_mesh(mesh, Device::Cpu).unwrap();
    }
}

/// These use the peer kernel where they outnumber the GPUs, and NCCL elsewhere.
#[test]
#[ignore = "needs a GPU"]
fn gpu_threads() {
    for mesh in ["a=1", "a=2,b=2", "a=2,b=3", "a=16"] {
        check_mesh(mesh, Device::Cuda).unwrap();
    }
}

#[cfg(feature = "mpi")]
mod under_mpirun {
    use super::*;
    use crate::support::{mpirun, start};

    #[test]
    fn mpi() {
        let main = || ["a=2,b=3", "a=6"].into_iter().try_for_each(|mesh| check_mesh(mesh, Device::Cpu));
        start(&mpirun(6), main).assert_success();
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gpu_nccl() {
        start(&mpirun(4), || check_mesh("a=2,b=2", Device::Cuda)).assert_success();
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gpu_peer_memory() {
        start(&mpirun(3), || check_with("a=3", Device::Cuda, true)).assert_success();
    }
}
