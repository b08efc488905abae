//! Choosing a mesh for a job's ranks, by planning on several.

use std::{
    num::NonZeroUsize,
    panic::resume_unwind,
    rc::Rc,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::Duration,
};

use shardstep_sharding::{Flow, Mesh};

use super::job::{Failure, Job};
use crate::{
    cost::machine::{Machine, seconds},
    error::{Error, Result},
    explain::memory::bytes_text,
    runtime::{
        pools::pool::Pool,
        steps::plan::{Candidate, Plan},
    },
};

/// Guesses are corrected after this many plans. It does not follow the cores, so that every host chooses alike.
const ROUND: usize = 2;
/// Once one fits, candidates with guesses are planned only until their plans have so many ops in all.
const MOST_OPS: usize = 500_000;
/// Once so many fit, those that are guessed to take this many times as long as the best are left out.
const LEAST_FOUND: usize = 5;
const HOPELESS: f64 = 1.15;
/// One that is guessed to need this many times the memory that there is may still fit.
const DOUBTFUL: f64 = 1.05;
/// If all are guessed to need more than this many times that, none is planned.
const FAR_TOO_LARGE: f64 = 1.5;

/// The time in seconds and the memory in bytes, or a factor for each.
type Figures = [f64; 2];

impl Job {
    /// Every mesh of this job's ranks with the `axes` in that order, without those of one rank.
    pub fn meshes(&self, axes: &[&str]) -> Vec<String> {
        let mut all = vec![(Vec::new(), self.ranks())];
        for axis in axes {
            let splits = |(named, left): (Vec<String>, usize)| {
                (1..=left).filter(move |&size| left.is_multiple_of(size)).map(move |size| {
                    let own = (size > 1).then(|| format!("{axis}={size}"));
                    (named.iter().cloned().chain(own).collect(), left / size)
                })
            };
            all = all.into_iter().flat_map(splits).collect();
        }
        let text = |named: Vec<String>| match &named[..] {
            [] => axes.first().map(|axis| format!("{axis}=1")),
            _ => Some(named.join(",")),
        };
        all.into_iter().filter(|(_, left)| *left == 1).filter_map(|(named, _)| text(named)).collect()
    }

    /// A job of the same ranks and settings on another mesh. It shares no arrays and no steps with this one.
    /// All ranks call this together.
    pub fn with_mesh(&self, mesh: &str) -> Result<Job> {
        let (mesh, cluster) =
            (Mesh::parse(mesh, Some(self.ranks())).map_err(Error::new)?, self.cluster.clone());
        let rank = self.pool.ranks.0.clone();
        if self.pool.is_dry {
            let target = cluster.target(&mesh)?;
            return Ok(Job { pool: Rc::new(Pool::new(rank, mesh, target, true)?), cluster, debug: None });
        }
        self.agree("the new mesh", &mesh.to_string())?;
        Job::running(rank, cluster, mesh, self.debug.clone())
    }

    /// As [`Launch::plan`](crate::Launch::plan), on a mesh of any size that has this job's GPUs, hosts and links.
    pub fn plan_on<T: Send>(
        &self,
        mesh: &str,
        work: impl Fn(&Job) -> Result<T, Failure> + Sync,
    ) -> Result<T> {
        Job::planning(&self.cluster, &Mesh::parse(mesh, None).map_err(Error::new)?, work)
    }

    /// The price of an all-gather or a reduce-scatter along `axis`, whose whole tensor has so many `bytes`. An all-reduce costs
    /// about two. It is zero for an axis that the mesh lacks.
    pub fn gather_time(&self, axis: &str, bytes: usize) -> Duration {
        let Pool { mesh, target, .. } = &*self.pool;
        let time =
            mesh.axis(axis).ok().map(|axis| (axis, mesh.sizes()[axis])).filter(|(_, ranks)| *ranks > 1).map(
                |(axis, ranks)| {
                    target.costs.collective(&[axis], Flow::Ring(ranks), (bytes - bytes / ranks) as u128)
                },
            );
        Duration::from_secs_f64(seconds(time.unwrap_or(0)))
    }

    /// Those of the `candidates` whose plans fit, the fastest first, with the figures of their plans. All ranks call this together.
    ///
    /// `plan` gets a job that only plans, on a candidate's mesh, and its settings. A plan fits if its [`peak`](Plan::peak) is within
    /// `limit`, or else within the GPU's memory. A candidate for which `plan` fails is passed over. That none fits is an error.
    pub fn fastest<S: Clone + Sync>(
        &self,
        candidates: &[Candidate<S>],
        limit: Option<usize>,
        plan: impl Fn(&Job, &S) -> Result<Plan, Failure> + Sync,
    ) -> Result<Vec<Candidate<S>>> {
        let (cluster, limit) = (&self.cluster, limit.unwrap_or(self.cluster.machine.memory));
        let measure = |candidate: &Candidate<S>| {
            let mesh = Mesh::parse(&candidate.mesh, None).map_err(Error::new)?;
            Job::planning(cluster, &mesh, |job| {
                plan(job, &candidate.settings)
                    .map(|plan| ([plan.cost().as_secs_f64(), plan.peak() as f64], plan.ops()))
            })
        };
        let text = self.on_first_rank(|| {
            let search =
                Search { candidates, limit: limit as f64, planned: Vec::new(), failure: None, ops: 0 };
            serde_json::to_string(&search.run(&measure)?).map_err(Error::internal)
        })?;
        let found: Vec<(usize, Figures)> = serde_json::from_str(&text).map_err(Error::internal)?;
        let planned = |(at, [time, memory]): (usize, Figures)| {
            let candidate =
                candidates.get(at).ok_or_else(|| Error::new("the ranks have different candidates"))?;
            Ok(candidate.clone().guess(Duration::from_secs_f64(time), memory as usize))
        };
        found.into_iter().map(planned).collect()
    }

    /// The bytes of the GPU that plans are priced for. Ranks that share a card each have their part of it.
    pub fn gpu_memory(&self) -> usize {
        self.cluster.machine.memory
    }

    /// The part of that which CUDA and its libraries take on this mesh. A plan's [`peak`](Plan::peak) includes it.
    pub fn runtime_memory(&self) -> usize {
        self.pool.target.runtime_bytes
    }
}

struct Search<'a, S> {
    candidates: &'a [Candidate<S>],
    limit: f64,
    /// The position of each that has been planned, and its figures unless that failed.
    planned: Vec<(usize, Option<Figures>)>,
    failure: Option<Error>,
    ops: usize,
}

impl<S: Sync> Search<'_, S> {
    fn run(
        mut self,
        measure: &(impl Fn(&Candidate<S>) -> Result<(Figures, usize)> + Sync),
    ) -> Result<Vec<(usize, Figures)>> {
        loop {
            let round = self.next_round();
            if round.is_empty() {
                break;
            }
            for (at, outcome) in in_parallel(&round, |at| measure(&self.candidates[at])) {
                self.ops += outcome.as_ref().map_or(0, |(_, ops)| *ops);
                self.planned.push((at, outcome.as_ref().ok().map(|(figures, _)| *figures)));
                self.failure = self.failure.or(outcome.err());
            }
        }
        let mut found = Vec::from_iter(self.figures().filter(|(_, [_, memory])| *memory <= self.limit));
        found.sort_by(|a, b| a.1[0].total_cmp(&b.1[0]));
        if found.is_empty() { Err(self.refusal()) } else { Ok(found) }
    }

    fn figures(&self) -> impl Iterator<Item = (usize, Figures)> {
        self.planned.iter().filter_map(|&(at, figures)| Some((at, figures?)))
    }

    fn guess(&self, at: usize) -> Figures {
        [self.candidates[at].time.as_secs_f64(), self.candidates[at].memory as f64]
    }

    fn axes(&self, at: usize) -> impl Iterator<Item = &str> {
        self.candidates[at].mesh.split(',').filter_map(|axis| axis.split('=').next())
    }

    /// The guess of a candidate, as wrong as the latest on its mesh has been, or else as the luckiest with its axes.
    /// One with new axes has the benefit of the doubt.
    fn expected(&self, at: usize) -> Figures {
        let error = |(at, real): (usize, Figures)| [0, 1].map(|part| real[part] / self.guess(at)[part]);
        let luckier = |a: Figures, b: Figures| [a[0].min(b[0]), a[1].min(b[1])];
        let guessed = || self.figures().filter(|&(at, _)| self.guess(at)[0] > 0.0);
        let same = guessed().filter(|&(other, _)| self.candidates[other].mesh == self.candidates[at].mesh);
        let alike = guessed().filter(|&(other, _)| self.axes(other).eq(self.axes(at)));
        let error = (same.last().map(error))
            .or_else(|| alike.map(error).reduce(luckier))
            .unwrap_or_else(|| guessed().map(error).fold([1.0; 2], luckier));
        [0, 1].map(|part| self.guess(at)[part] * error[part])
    }

    /// The most promising of those that are left, each on another mesh.
    fn next_round(&self) -> Vec<usize> {
        let has_failed = |at: usize| {
            let mesh = &self.candidates[at].mesh;
            self.planned
                .iter()
                .any(|&(other, figures)| figures.is_none() && self.candidates[other].mesh == *mesh)
        };
        let left = (0..self.candidates.len()).filter(|&at| self.planned.iter().all(|done| done.0 != at));
        let (unguessed, guessed): (Vec<_>, Vec<_>) = left.partition(|&at| self.guess(at)[0] == 0.0);
        let times =
            Vec::from_iter(self.figures().filter(|found| found.1[1] <= self.limit).map(|found| found.1[0]));
        if !unguessed.is_empty() || (self.ops >= MOST_OPS && !times.is_empty()) {
            return unguessed;
        }
        let best = times.iter().copied().fold(f64::INFINITY, f64::min);
        let is_hopeful = |[time, memory]: Figures| {
            memory <= DOUBTFUL * self.limit && (times.len() < LEAST_FOUND || time <= HOPELESS * best)
        };
        let left = Vec::from_iter(
            guessed.into_iter().filter(|&at| !has_failed(at)).map(|at| (at, self.expected(at))),
        );
        let mut hopeful = Vec::from_iter(left.iter().filter(|own| is_hopeful(own.1)));
        hopeful.sort_by(|a, b| a.1[0].total_cmp(&b.1[0]));
        // If none is expected to fit, the leanest tells whether the guesses are too gloomy.
        let leanest = left
            .iter()
            .min_by(|a, b| a.1[1].total_cmp(&b.1[1]))
            .filter(|own| own.1[1] <= FAR_TOO_LARGE * self.limit);
        hopeful.extend(leanest.filter(|_| hopeful.is_empty() && self.figures().next().is_none()));
        let mut round: Vec<usize> = Vec::new();
        for &(at, _) in hopeful {
            if round.len() < ROUND
                && round.iter().all(|&other| self.candidates[other].mesh != self.candidates[at].mesh)
            {
                round.push(at);
            }
        }
        round
    }

    fn refusal(self) -> Error {
        let (guessed, about) =
            if self.planned.is_empty() { (0..self.candidates.len(), "about ") } else { (0..0, "") };
        let Some((at, [_, memory])) = self
            .figures()
            .chain(guessed.map(|at| (at, self.guess(at))))
            .min_by(|a, b| a.1[1].total_cmp(&b.1[1]))
        else {
            return self.failure.unwrap_or_else(|| Error::new("there is no mesh to choose from"));
        };
        let ([limit, least], mesh) =
            ([self.limit, memory].map(|bytes| bytes_text(bytes as u128)), &self.candidates[at].mesh);
        let card = Machine::least_holding(memory as usize).filter(|card| card.memory as f64 > self.limit);
        let card = card.map(|card| format!(", which the GPU `{}` has", card.name)).unwrap_or_default();
        Error::new(format!(
            "no mesh fits in {limit} a rank; the leanest, `{mesh}`, needs {about}{least}{card}"
        ))
    }
}

/// Each of `items` with what `work` makes of it, in their order.
fn in_parallel<T: Send>(items: &[usize], work: impl Fn(usize) -> T + Sync) -> Vec<(usize, T)> {
    let next = AtomicUsize::new(0);
    let take = || items.get(next.fetch_add(1, Ordering::Relaxed)).map(|&item| (item, work(item)));
    let mut done = thread::scope(|scope| {
        let workers = 0..thread::available_parallelism().map_or(1, NonZeroUsize::get).min(ROUND);
        let workers =
            Vec::from_iter(workers.map(|_| scope.spawn(|| Vec::from_iter(std::iter::from_fn(take)))));
        Vec::from_iter(
            workers.into_iter().flat_map(|worker| worker.join().unwrap_or_else(|panic| resume_unwind(panic))),
        )
    });
    done.sort_by_key(|(item, _)| items.iter().position(|other| other == item));
    done
}
