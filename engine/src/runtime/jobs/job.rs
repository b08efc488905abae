//! One rank's handle on a running job.

use std::{
    fmt::{Debug, Display},
    io::{self, Write},
    panic::Location,
    path::Path,
    rc::Rc,
};

use ndarray::{ArrayRef, Dimension};
use shardstep_launch::{Options, Rank};
use shardstep_sharding::Mesh;

use super::{cluster::Cluster, create::Create};
use crate::{
    backend::executor::ExecutorUsage,
    element::Element,
    error::{Error, Result},
    runtime::{
        arrays::array::Array,
        files::{load, save, sharded},
        pools::{
            debug::{Check, Debugger},
            device::Device,
            lockstep::digest,
            pool::Pool,
            random::RandomState,
        },
        steps::step::{Params, Step, Traceable},
        trees::tree::{Data, Output},
    },
    trace::placement::Placement,
};

/// One rank's handle on a running job, as [`launch`](crate::launch()) gives it.
///
/// Every rank runs the same code. Ranks that create, call, gather or save different things get an error.
pub struct Job {
    pub(super) pool: Rc<Pool>,
    pub(super) cluster: Cluster,
    pub(super) debug: Option<Check>,
}

/// Whatever a rank's work fails with.
pub(super) type Failure = Box<dyn std::error::Error + Send + Sync>;

/// What a job has cost so far on one rank.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Usage {
    /// How many programs were compiled: one per variant of a step, per [`Create::init`], and per gather or save of
    /// an array with a pending reduction.
    pub compiles: usize,
    /// How many CUDA graphs were captured.
    pub captures: usize,
    /// The device memory held now in arrays, scratch space and workspaces.
    pub held_bytes: usize,
    /// The most that it has been.
    pub peak_bytes: usize,
    /// The scratch space, which all steps share.
    pub scratch_bytes: usize,
    /// The bytes of arguments, results and arrays that were copied to the device or within it.
    pub copied_bytes: u64,
    /// The bytes that its steps have sent to other ranks. An all-reduce counts as a ring, and a loop
    /// within a CUDA graph as making the most trips that it can.
    pub sent_bytes: u64,
}

impl Job {
    /// All ranks call this together.
    pub(super) fn running(
        rank: Rc<Rank>,
        cluster: Cluster,
        mesh: Mesh,
        debug: Option<Check>,
    ) -> Result<Self> {
        let target = cluster.target(&mesh)?;
        let mut pool = Pool::new(rank, mesh, target, false)?;
        // A pool on a GPU compiles a kernel, which one rank may find in its cache and another not.
        pool.ranks.patiently(|| pool.ranks.barrier("the start of a job"))?;
        pool.debugger =
            debug.as_ref().map(|check| Debugger::new(&pool.ranks, &pool.mesh, check)).transpose()?;
        Ok(Job { pool: Rc::new(pool), cluster, debug })
    }

    /// Runs `work` in a job that only plans.
    pub(super) fn planning<T: Send>(
        cluster: &Cluster,
        mesh: &Mesh,
        work: impl Fn(&Job) -> Result<T, Failure> + Sync,
    ) -> Result<T> {
        let target = cluster.target(mesh)?;
        let options =
            Options { threads: Some(1), device: shardstep_launch::Device::Cpu, ..Options::default() };
        shardstep_launch::run_threads(&options, |rank| {
            let pool = Rc::new(Pool::new(rank, mesh.clone(), target.clone(), true)?);
            work(&Job { pool, cluster: cluster.clone(), debug: None }).map_err(Error::new)
        })
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.pool.rank()
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.pool.mesh.ranks()
    }

    /// The name and the size of each mesh axis.
    pub fn axes(&self) -> Vec<(String, usize)> {
        self.pool.mesh.names().iter().cloned().zip(self.pool.mesh.sizes().iter().copied()).collect()
    }

    /// The size of the named axis, if the mesh has it.
    pub fn axis_size(&self, name: &str) -> Option<usize> {
        self.pool.mesh.axis(name).ok().map(|axis| self.pool.mesh.sizes()[axis])
    }

    /// Where the ranks compute.
    pub fn device(&self) -> Device {
        self.pool.device
    }

    /// The position of this rank's GPU among those that the process sees, if it has one.
    pub fn gpu(&self) -> Option<usize> {
        self.pool.ranks.gpu().map(|gpu| gpu.properties().ordinal)
    }

    /// What this rank's steps share.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Prints a line to standard output, on rank 0 only.
    pub fn print(&self, line: impl Display) {
        if self.rank() == 0 {
            // A reader that has gone away is no reason to stop the job.
            let _ = writeln!(io::stdout(), "{line}");
        }
    }

    /// Does `work` on rank 0 alone, and gives every rank its text or its error. All ranks call this
    /// together, and the others wait without a deadline, so it suits a download or reading standard input.
    pub fn on_first_rank<E: Display>(&self, work: impl FnOnce() -> Result<String, E>) -> Result<String> {
        self.pool.ranks.on_first_rank(work)
    }

    /// Does `work`, such as reading data, on every rank. All ranks call this together, and wait for the slowest
    /// without a deadline. If it fails on any, it does so on all.
    pub fn slowly<T, E: Display>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<T> {
        const ACTION: &str = "slow work";
        self.pool.ranks.barrier(ACTION)?;
        self.pool.ranks.slowly(ACTION, || work().map_err(Error::new))
    }

    /// Checks that all ranks have the same `value`, such as a config, going by its `Debug` form. All ranks call
    /// this together. The error names `what`, two ranks, and the first field in which they differ.
    pub fn agree(&self, what: &str, value: &impl Debug) -> Result {
        let lines =
            || format!("{value:#?}").lines().map(|line| line.trim().trim_end_matches(',').into()).collect();
        self.pool.ranks.agree(what, digest(&format!("{value:?}")), &lines)
    }

    /// Whether `vote` is true on any rank, such as that a signal has arrived. All ranks call this together.
    pub fn any(&self, vote: bool) -> Result<bool> {
        Ok(self
            .pool
            .ranks
            .share_words("a vote", [vote.into()].into_iter())?
            .iter()
            .any(|words| words[0] != 0))
    }

    /// Starts the random numbers that steps draw anew, from `seed`. A job begins with the seed 0. All ranks call
    /// this together, with the same seed.
    ///
    /// [`Job::save`] and [`Job::checkpoint`] store how far the numbers have come, and [`Job::restore`] goes on from there.
    pub fn set_seed(&self, seed: u64) -> Result {
        self.agree("the seed", &seed)?;
        self.pool.random.set(RandomState { seed, calls: 0 });
        Ok(())
    }

    /// Traces `constructor`, to learn the shapes of a tree that is then initialised or loaded.
    pub fn create<'a, R: Output>(&self, constructor: impl FnOnce() -> R) -> Create<'a, R::Data> {
        Create::new(self.pool.clone(), || constructor().into_tree())
    }

    /// Makes `function` a step. It is traced and compiled at the first call.
    #[track_caller]
    pub fn step<P: Params, R: Output>(&self, function: impl Traceable<P, R>) -> Step<P, R> {
        Step::new(self.pool.clone(), function, Location::caller())
    }

    /// An array with the values of `whole`, which is the same on all ranks. It lies as `placement` says,
    /// such as `&[(0, "dp")]` for rows that are cut over `dp`. Ranks that gave different values get an error
    /// from the first call, gather or save that they pass it to.
    pub fn array<T: Element, D: Dimension>(
        &self,
        whole: &ArrayRef<T, D>,
        placement: impl Into<Placement>,
    ) -> Result<Array> {
        Array::from_global(&self.pool, whole.view().into_dyn(), &placement.into())
    }

    /// An array of `shape`, of which each rank gives its own `shard`, or its part of a pending reduction.
    ///
    /// An axis of `n` ranks cuts a dimension into chunks of `size.div_ceil(n)`; the last may be short or empty.
    pub fn array_from_shard<T: Element, D: Dimension>(
        &self,
        shard: &ArrayRef<T, D>,
        shape: &[usize],
        placement: impl Into<Placement>,
    ) -> Result<Array> {
        Array::from_shard(&self.pool, shard.view().into_dyn(), shape, &placement.into())
    }

    /// Writes the arrays of `data` to one safetensors file, under their paths. All ranks call this together.
    ///
    /// The file appears whole or not at all, and replaces any that was there. Plain values are not saved.
    pub fn save(&self, path: impl AsRef<Path>, data: &impl Data) -> Result {
        self.save_as(path, data, |name, shape| (name.into(), shape.into()))
    }

    /// As [`Job::save`], but from each array's path and shape, `stored` gives its name and its shape in the file.
    /// A name with `{}` gives a tensor for each position of that shape's first dimension, with the position in its place.
    pub fn save_as(
        &self,
        path: impl AsRef<Path>,
        data: &impl Data,
        stored: impl Fn(&str, &[usize]) -> (String, Vec<usize>),
    ) -> Result {
        save::save(&self.pool, path.as_ref(), data.named_arrays(), stored)
    }

    /// Writes the arrays of `data` to a new `folder`, each rank its own shards, with rank 0's `note`. All ranks call
    /// this together, and must see the same folder.
    ///
    /// It appears whole or not at all. [`Job::restore`] and [`Create::load`] read it on any mesh, and verify its
    /// checksums. [`Checkpoint::note`](crate::Checkpoint::note) gives the note back.
    pub fn checkpoint(&self, folder: impl AsRef<Path>, data: &impl Data, note: &str) -> Result {
        sharded::checkpoint(&self.pool, folder.as_ref(), data.named_arrays(), note)
    }

    /// Gives the arrays of `data` the values that are stored under their paths, from anything that [`Create::load`]
    /// takes. All ranks call this together. If a tensor is missing, damaged or does not fit, no array changes.
    ///
    /// The job's [random numbers](Job::set_seed) go on as they did in the job that wrote the files.
    pub fn restore(&self, path: impl AsRef<Path>, data: &mut impl Data) -> Result {
        load::restore(&self.pool, path.as_ref(), data.named_arrays())
    }

    /// Waits for all the work that this rank has started, and reports any fault in it.
    pub fn wait(&self) -> Result {
        self.pool.executor.finish()
    }

    /// The bytes that each rank can still take on its device. It is the least of any rank, where those that share a GPU or a host's
    /// memory have equal parts. All ranks call this together.
    pub fn free_memory(&self) -> Result<usize> {
        super::free::least_share(&self.pool.ranks)
    }

    /// What the job has cost so far on this rank.
    pub fn usage(&self) -> Usage {
        let ExecutorUsage { captures, held_bytes, peak_bytes, scratch_bytes, sent_bytes } =
            self.pool.executor.usage();
        let (compiles, copied_bytes) = (self.pool.compiles.get(), self.pool.copied_bytes.get());
        Usage { compiles, captures, held_bytes, peak_bytes, scratch_bytes, copied_bytes, sent_bytes }
    }
}
