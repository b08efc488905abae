//! What a running rank knows about itself, and how it reaches the others.

use std::{any::Any, cell::RefCell, collections::HashMap, fmt::Display, rc::Rc, time::Duration};

use shardstep_collectives::{DeviceEndpoint, DeviceGroup, Endpoint, HostGroup, Patience, Watch};
use shardstep_device::Gpu;

use crate::{Error, Options, Result, cores, gpus, job::Seat};

/// One rank of a running job.
///
/// Calls that involve all ranks take a `call`: words for what the ranks are doing, such as `"a save"`.
/// Ranks whose words differ get an error. After any such error the job is over, and all later calls fail.
pub struct Rank {
    endpoint: Rc<Endpoint>,
    options: Options,
    local_index: usize,
    local_size: usize,
    /// The lowest rank on each rank's host.
    hosts: Vec<usize>,
    cores: usize,
    device: Option<DeviceEndpoint>,
    kept: RefCell<Vec<Box<dyn Any>>>,
}

impl Rank {
    /// Meets the other ranks, and shares out the hosts' cores and GPUs.
    pub(crate) fn join(endpoint: &Rc<Endpoint>, seat: &Seat, options: &Options) -> Result<Self> {
        const CALL: &str = "the start of a job";
        let index = endpoint.rank();
        // This comes first in every version, so that any two can tell each other apart.
        let versions = endpoint.all_gather(CALL, seat.version.as_bytes())?;
        if let Some(other) = versions.iter().position(|version| *version != versions[0]) {
            let [ours, theirs] = [0, other].map(|rank| String::from_utf8_lossy(&versions[rank]));
            return Err(Error::Other(format!(
                "rank 0 runs shardstep {ours}, but rank {other} runs {theirs}"
            )));
        }
        let hosts = endpoint.all_gather(CALL, seat.host.as_bytes())?;
        let allowed = endpoint.all_gather(CALL, cores::allowed().as_bytes())?;
        let neighbours: Vec<_> = (0..hosts.len()).filter(|&rank| hosts[rank] == hosts[index]).collect();
        let cores = cores::share(neighbours.iter().filter(|&&rank| allowed[rank] == allowed[index]).count());
        let local_index = neighbours.partition_point(|&rank| rank < index);
        let device = gpus::choose(endpoint, seat, options, &neighbours)?;
        endpoint.patience().update(|usual| Patience {
            timeout: Some(options.timeout),
            may_spin: cores > 0,
            ..usual
        });
        let mut firsts = HashMap::new();
        Ok(Rank {
            endpoint: Rc::clone(endpoint),
            options: options.clone(),
            local_index,
            local_size: neighbours.len(),
            hosts: hosts.iter().enumerate().map(|(rank, host)| *firsts.entry(host).or_insert(rank)).collect(),
            cores: cores.max(1),
            device,
            kept: RefCell::default(),
        })
    }

    /// This rank's position in the job.
    pub fn index(&self) -> usize {
        self.endpoint.rank()
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.endpoint.size()
    }

    /// This rank's position among those on its host.
    pub fn local_index(&self) -> usize {
        self.local_index
    }

    /// The number of ranks on this rank's host.
    pub fn local_size(&self) -> usize {
        self.local_size
    }

    /// Whether two ranks run on one host.
    pub fn share_a_host(&self, a: usize, b: usize) -> bool {
        self.hosts[a] == self.hosts[b]
    }

    /// How many threads this rank should compute with: its share of the cores, and at least one.
    pub fn cores(&self) -> usize {
        self.cores
    }

    /// This rank's GPU. Either all ranks have one, or none has.
    pub fn gpu(&self) -> Option<Gpu> {
        self.device.as_ref().map(DeviceEndpoint::gpu)
    }

    /// Whether the other ranks are threads on the same GPU. Then freeing memory, loading a module or
    /// synchronising the context blocks while any rank's collective is waiting for this one.
    pub fn shares_context(&self) -> bool {
        self.device.as_ref().is_some_and(DeviceEndpoint::shares_context)
    }

    /// The job's settings.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// How long a wait may last. `None` inside [`Rank::patiently`].
    pub fn timeout(&self) -> Option<Duration> {
        self.endpoint.patience().get().timeout
    }

    /// The group of `ranks`, which include this one, for host memory. Making it costs no communication.
    pub fn host_group(&self, ranks: &[usize]) -> Result<HostGroup> {
        HostGroup::new(&self.endpoint, ranks)
    }

    /// The group of `ranks`, which include this one, for GPU memory. Its members call this together, outside
    /// any capture. The first call for a list may take seconds to connect them; later ones cost nothing.
    pub fn device_group(&self, ranks: &[usize]) -> Result<DeviceGroup> {
        self.device.as_ref().ok_or_else(|| Error::Other("this job does not run on GPUs".into()))?.group(ranks)
    }

    /// Every rank's `bytes`, in rank order. Their lengths may differ.
    pub fn all_gather(&self, call: &str, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.endpoint.all_gather(call, bytes)
    }

    /// As [`Rank::all_gather`], but only rank 0 gets them.
    pub fn gather(&self, call: &str, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.endpoint.gather(call, bytes)
    }

    /// Waits until all ranks are here.
    pub fn barrier(&self, call: &str) -> Result {
        self.all_gather(call, &[]).map(drop)
    }

    /// Rank 0's `bytes`. Those of the other ranks are ignored.
    pub fn broadcast(&self, call: &str, bytes: &[u8]) -> Result<Vec<u8>> {
        Ok(self.all_gather(call, if self.index() == 0 { bytes } else { &[] })?.swap_remove(0))
    }

    /// Runs `wait` without a deadline, for when another rank may be downloading, loading or compiling.
    /// Its waits still end when any rank fails or leaves.
    pub fn patiently<T>(&self, wait: impl FnOnce() -> T) -> T {
        let patience = self.endpoint.patience();
        let usual = patience.replace(Patience { timeout: None, ..patience.get() });
        let value = wait();
        patience.set(usual);
        value
    }

    /// Fails if any rank, or a collective on the GPU, has failed.
    /// Long loops call this, so that the job ends promptly.
    pub fn check(&self) -> Result {
        self.endpoint.check()
    }

    /// Ends the job for all ranks, as when this one cannot do its part in what they have begun.
    pub fn fail(&self, cause: impl Display) -> Error {
        self.endpoint.fail(Error::Other(cause.to_string()))
    }

    /// Runs `work`. Where a wait in it ends the job, the message says that it was part of `context`.
    pub fn within<T>(&self, context: &Rc<str>, work: impl FnOnce() -> T) -> T {
        self.endpoint.within(context, work)
    }

    /// Polls until `is_ready`, a failure on any rank, or the deadline. `awaited` words the failure.
    pub fn wait(&self, awaited: impl Display, mut is_ready: impl FnMut() -> Result<bool>) -> Result {
        self.endpoint.wait(|| awaited.to_string(), || Ok(is_ready()?.then_some(())))
    }

    /// Has every wait check `watched`, and a failure of the job abort it.
    pub fn watch(&self, watched: Rc<dyn Watch>) {
        self.endpoint.watch(watched);
    }

    /// Holds `value` until all ranks have ended or been told of a failure. Before that, freeing GPU memory
    /// can block behind a kernel that waits for this rank.
    pub fn keep_until_end(&self, value: impl Any) {
        self.kept.borrow_mut().push(Box::new(value));
    }

    /// Drops what was kept, which may itself hold this rank.
    pub(crate) fn release(&self) {
        drop(self.kept.take());
    }
}
