//! Starting a job.

use std::{path::PathBuf, rc::Rc, time::Duration};

use shardstep_launch::{Options, Rank};
use shardstep_sharding::Mesh;

use super::{
    cluster::Cluster,
    job::{Failure, Job},
    links::Links,
    timeline,
};
use crate::{
    cost::machine::Machine,
    error::{Error, Result},
    runtime::pools::{debug::Check, device::Device, lockstep::Lockstep},
};

/// Runs `work` on every rank of `mesh`, and returns the value of this process's lowest rank.
///
/// The ranks are threads, or, under `mpirun` or `srun`, one in each process. A mesh is text such as
/// `fsdp=*,tp=8`, where `*` takes the remaining ranks. An error or a panic on any rank ends all of them,
/// and so does Ctrl-C. A rank that then does not end is killed, with its process if it is a thread.
/// [`Launch`] has more settings.
pub fn launch<T: Send>(mesh: &str, work: impl Fn(&Job) -> Result<T, Failure> + Sync) -> Result<T> {
    Launch::new(mesh).run(work)
}

/// The settings of a job. See [`launch`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Launch {
    mesh: String,
    options: Options,
    links: Links,
    gpu: Option<String>,
    ranks_per_host: usize,
    debug: Option<Check>,
    trace: Option<PathBuf>,
}

impl Launch {
    /// A job on `mesh`, with the default settings.
    pub fn new(mesh: &str) -> Self {
        Launch {
            mesh: mesh.into(),
            options: Options::default(),
            links: Links::new(),
            gpu: None,
            ranks_per_host: 8,
            debug: None,
            trace: None,
        }
    }

    /// How many ranks there must be. By default, as many as the launcher started or the mesh needs.
    pub fn ranks(mut self, ranks: usize) -> Self {
        self.options.threads = Some(ranks);
        self
    }

    /// Where the ranks compute. By default on the CPU if no rank sees a GPU, and otherwise on GPUs: one that cannot
    /// be used is then an error.
    pub fn device(mut self, device: Device) -> Self {
        self.options.device = match device {
            Device::Cpu => shardstep_launch::Device::Cpu,
            Device::Cuda => shardstep_launch::Device::Cuda,
        };
        self
    }

    /// How long a rank waits for another, unless that one is compiling or loading. By default five minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = timeout;
        self
    }

    /// Whether GPU work is replayed from CUDA graphs, as by default, or launched kernel by kernel.
    /// The results have the same bits.
    pub fn capture(mut self, capture: bool) -> Self {
        self.options.capture = capture;
        self
    }

    /// Whether groups of processes on one host read each other's GPU memory through CUDA IPC, instead of using NCCL.
    /// Only the live part of a size from the data then travels. It is off by default, and tested when a group forms.
    pub fn peer_memory(mut self, peer_memory: bool) -> Self {
        self.options.peer_memory = peer_memory;
        self
    }

    /// Runs every step op by op, and checks each result. This is slow.
    pub fn debug(mut self, check: Check) -> Self {
        self.debug = Some(check);
        self
    }

    /// Has rank 0 write all ranks' `tracing` spans to `file` when the job ends, for Perfetto. Meanwhile the
    /// program's own subscriber hears nothing from the ranks' threads.
    pub fn trace(mut self, file: impl Into<PathBuf>) -> Self {
        self.trace = Some(file.into());
        self
    }

    /// The kind of GPU that plans are priced for, with its memory and its links, such as `h100`, `h200`, `a100` or `b200`.
    /// By default the job's own, or else an H100. The error for an unknown name lists all.
    pub fn gpu(mut self, name: &str) -> Self {
        self.gpu = Some(name.into());
        self
    }

    /// The speeds by which plans are priced.
    pub fn links(mut self, links: Links) -> Self {
        self.links = links;
        self
    }

    /// For [`Launch::plan`], how many neighbouring ranks share a host. By default 8.
    pub fn ranks_per_host(mut self, ranks: usize) -> Self {
        self.ranks_per_host = ranks;
        self
    }

    /// Runs `work` once, as the first rank of a mesh of any size, with no other ranks and no GPU.
    /// It can make [`shapes`](crate::Create::shapes) and plans, but no data.
    pub fn plan<T: Send>(&self, work: impl Fn(&Job) -> Result<T, Failure> + Sync) -> Result<T> {
        let (mesh, per_host) =
            (Mesh::parse(&self.mesh, self.options.threads).map_err(Error::new)?, self.ranks_per_host);
        if per_host == 0 {
            return Err(Error::new("a host needs at least one rank"));
        }
        let machine = self.machine()?.unwrap_or(Machine::H100);
        Job::planning(
            &Cluster::imagined(machine, self.links.clone(), per_host, self.options.peer_memory),
            &mesh,
            work,
        )
    }

    /// Runs `work` on every rank, and returns the value of this process's lowest rank.
    pub fn run<T: Send>(&self, work: impl Fn(&Job) -> Result<T, Failure> + Sync) -> Result<T> {
        let mut options = self.options.clone();
        if options.threads.is_none() && shardstep_launch::launched_ranks()?.is_none() {
            options.threads = Some(Mesh::parse(&self.mesh, None).map_err(Error::new)?.ranks());
        }
        shardstep_launch::run(&options, |rank| {
            let job = self.join(rank)?;
            let run = || {
                let _span = tracing::info_span!("job", rank = job.rank()).entered();
                let value = work(&job).map_err(Error::new)?;
                job.wait()?;
                Ok(value)
            };
            match &self.trace {
                Some(file) => timeline::record(job.pool(), file, run),
                None => run(),
            }
        })
    }

    fn machine(&self) -> Result<Option<Machine>> {
        self.gpu.as_deref().map(Machine::named).transpose()
    }

    fn join(&self, rank: Rc<Rank>) -> Result<Job> {
        let (mesh, machine) =
            (Mesh::parse(&self.mesh, Some(rank.size())).map_err(Error::new)?, self.machine()?);
        let settings = [
            format!("the mesh `{mesh}`"),
            format!("capture set to {}", self.options.capture),
            format!("the links {}", self.links.to_json()),
            format!("the GPU set to {:?}", machine.map(|machine| machine.name)),
            format!("debug set to {}", self.debug.is_some()),
            format!("trace set to {}", self.trace.is_some()),
        ];
        let ranks = Lockstep(rank);
        ranks.patiently(|| ranks.agree_on_lines("the start of a job", &settings))?;
        let cluster = Cluster::found(&ranks, machine, self.links.clone())?;
        Job::running(ranks.0, cluster, mesh, self.debug.clone())
    }
}
