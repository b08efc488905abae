//! The machines of a job, as its plans see them. All ranks see the same.

use std::{collections::HashSet, sync::Arc};

use shardstep_sharding::Mesh;

use super::links::Links;
use crate::{
    backend::cuda::kernels::spec_of,
    cost::machine::Machine,
    error::Result,
    passes::target::{GpuSpec, Processor, Target},
    runtime::pools::lockstep::{Lockstep, digest},
};

/// An axis has the link of the worst of its first groups.
const MOST_GROUPS: usize = 64;

#[derive(Clone)]
pub(super) struct Cluster {
    pub machine: Machine,
    links: Links,
    /// For each real rank, the first on its host. Ranks past those fill hosts of `per_host` each.
    hosts: Arc<[usize]>,
    per_host: usize,
    /// This rank's own.
    processor: Processor,
    uses_nccl: bool,
    peer_memory: bool,
}

impl Cluster {
    /// Hosts that do not exist.
    pub fn imagined(machine: Machine, links: Links, per_host: usize, peer_memory: bool) -> Self {
        let processor = Processor::Gpu(GpuSpec::new(machine.capability, machine.multiprocessors));
        Cluster { machine, links, hosts: [].into(), per_host, processor, uses_nccl: true, peer_memory }
    }

    /// Those of a running job, which are priced as the `named` GPU if there is one. All ranks call this together.
    pub fn found(ranks: &Lockstep, named: Option<Machine>, links: Links) -> Result<Self> {
        let first_on_host = |rank| (0..rank).find(|&other| ranks.share_a_host(rank, other)).unwrap_or(rank);
        let hosts: Arc<[usize]> = (0..ranks.size()).map(first_on_host).collect();
        let processor = ranks.gpu().map_or(Ok(Processor::Cpu), |gpu| spec_of(&gpu).map(Processor::Gpu))?;
        Ok(Cluster {
            machine: named.or(shared_profile(ranks)?).unwrap_or(Machine::H100),
            links,
            per_host: hosts.iter().filter(|&&first| first == 0).count(),
            hosts,
            processor,
            uses_nccl: ranks.gpu().is_some() && !ranks.shares_context(),
            peer_memory: ranks.options().peer_memory,
        })
    }

    pub fn target(&self, mesh: &Mesh) -> Result<Target> {
        let link = |axis: usize| {
            self.machine.link(mesh.sizes()[axis], self.ranks_on_a_host(mesh, axis), self.per_host)
        };
        let communicators = mesh.sizes().iter().filter(|&&size| size > 1 && self.uses_nccl).count();
        Ok(Target {
            machine: self.machine,
            costs: self.links.costs(mesh, &self.machine, link)?,
            runtime_bytes: match self.processor {
                Processor::Cpu => 0,
                Processor::Gpu(_) => self.machine.runtime_bytes(communicators),
            },
            loses_nan: self.uses_nccl,
            reads_counts: !self.uses_nccl || (self.peer_memory && mesh.ranks() <= self.per_host),
            processor: self.processor,
        })
    }

    /// How many members of a group along `axis` share a host.
    fn ranks_on_a_host(&self, mesh: &Mesh, axis: usize) -> usize {
        let host = |rank: usize| self.hosts.get(rank).copied().unwrap_or(rank - rank % self.per_host);
        let (size, stride) = (mesh.sizes()[axis], mesh.stride(axis));
        let hosts_of = |group: usize| {
            let first = group / stride * stride * size + group % stride;
            HashSet::<usize>::from_iter((0..size).map(|at| host(first + at * stride))).len()
        };
        size.div_ceil((0..MOST_GROUPS.min(mesh.ranks() / size)).map(hosts_of).max().unwrap_or(1))
    }
}

/// The profile of the first rank's GPU, with the least memory that any rank has for itself.
fn shared_profile(ranks: &Lockstep) -> Result<Option<Machine>> {
    let Some(gpu) = ranks.gpu() else { return Ok(None) };
    let own = gpu.properties();
    let words =
        [own.capability.into(), own.multiprocessors as u64, own.total_bytes as u64, digest(&own.uuid)];
    let all = ranks.patiently(|| ranks.share_words("the start of a job", words.into_iter()))?;
    let share = |own: &Vec<u64>| own[2] as usize / all.iter().filter(|other| other[3] == own[3]).count();
    let machine = Machine::like(all[0][0] as u32, all[0][1] as usize, all[0][2] as usize);
    Ok(Some(Machine { memory: all.iter().map(share).min().unwrap_or(machine.memory), ..machine }))
}
