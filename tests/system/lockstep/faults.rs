//! Seeded faults. Each ends its job with a message that names the rank, and what the others waited in.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use shardstep::{Device, Job, Tensor, ndarray::ArrayViewMutD};

use crate::{
    calls::{by_rows, counting, total},
    support::{self, Outcome, assert_fails},
};

const CALLS: usize = 4;
const SHORT_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Error,
    Panic,
    Leave,
    Stall,
    /// For processes only.
    #[cfg(feature = "mpi")]
    Signal(libc::c_int),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    Tracing,
    BeforeCall(usize),
    /// Between two collectives of this call.
    MidReplay(usize),
    BeforeGather,
    AtTheEnd,
}

#[derive(Clone, Copy, Debug)]
struct Fault {
    ranks: usize,
    victim: usize,
    kind: Kind,
    moment: Moment,
}

/// What the ranks of one process know of the fault's progress.
#[derive(Default)]
struct Progress {
    has_struck: AtomicBool,
    ranks_ended: AtomicUsize,
}

impl Fault {
    fn draw(seed: u64, kinds: &[Kind], most_ranks: usize) -> Fault {
        let mut random = fastrand::Rng::with_seed(seed);
        let (ranks, kind) = (random.usize(2..=most_ranks), kinds[seed as usize % kinds.len()]);
        let (victim, call) = (random.usize(..ranks), random.usize(..CALLS));
        // A rank may leave at the end, and take its time there and while it compiles.
        let count = match kind {
            Kind::Leave => 2,
            Kind::Stall => 4,
            _ => 6,
        };
        let middle = Moment::MidReplay(call);
        let moments = [
            Moment::BeforeCall(call),
            Moment::BeforeGather,
            middle,
            middle,
            Moment::Tracing,
            Moment::AtTheEnd,
        ];
        Fault { ranks, victim, kind, moment: moments[random.usize(..count)] }
    }

    /// Only the deadline ends a job with a rank that is neither dead nor running.
    fn needs_deadline(self) -> bool {
        #[cfg(feature = "mpi")]
        if self.kind == Kind::Signal(libc::SIGSTOP) {
            return true;
        }
        self.kind == Kind::Stall
    }

    fn run(self, device: Device, progress: &Arc<Progress>, on_strike: fn()) -> shardstep::Result {
        let mut launch = support::job(device, "tp=*").ranks(self.ranks);
        if self.needs_deadline() {
            launch = launch.timeout(SHORT_TIMEOUT);
        }
        launch.run(|job| {
            let result = self.work(job, progress, on_strike);
            progress.ranks_ended.fetch_add(1, SeqCst);
            result
        })
    }

    fn work(self, job: &Job, progress: &Arc<Progress>, on_strike: fn()) -> Outcome {
        let (is_victim, progress) = (job.rank() == self.victim, progress.clone());
        // Gives true if the rank is to leave.
        let reach = Arc::new(move |moment: Moment| -> Outcome<bool> {
            if !is_victim || moment != self.moment {
                return Ok(false);
            }
            progress.has_struck.store(true, SeqCst);
            on_strike();
            match self.kind {
                Kind::Error => return Err("the planned fault".into()),
                Kind::Panic => panic!("the planned fault"),
                Kind::Leave => return Ok(true),
                Kind::Stall => {
                    while progress.ranks_ended.load(SeqCst) + 1 < self.ranks {
                        thread::sleep(Duration::from_millis(5));
                    }
                }
                #[cfg(feature = "mpi")]
                // SAFETY: any signal may be sent.
                Kind::Signal(signal) => _ = unsafe { libc::raise(signal) },
            }
            Ok(false)
        });
        let inside = reach.clone();
        let mut step = job.step(move |x: &mut Tensor| -> Outcome<Tensor> {
            inside(Moment::Tracing)?;
            let (inside, calls) = (inside.clone(), AtomicUsize::new(0));
            let midway =
                move |_: ArrayViewMutD<f32>| inside(Moment::MidReplay(calls.fetch_add(1, SeqCst))).map(drop);
            *x /= total(*x).on_host(midway);
            Ok(total(*x))
        });
        let mut x = by_rows(job, &counting(5, 3, 1.0))?;
        for call in 0..CALLS {
            if reach(Moment::BeforeCall(call))? {
                return Ok(());
            }
            step.run(&mut x)?.item::<f32>()?;
        }
        if !reach(Moment::BeforeGather)? {
            x.gather::<f32>()?;
            reach(Moment::AtTheEnd)?;
        }
        Ok(())
    }

    /// What the job's error must say.
    fn words(self) -> Vec<String> {
        let is_own = matches!(self.kind, Kind::Error | Kind::Panic);
        // A rank's own error may reach the others while they still read an earlier result.
        let place: &[&str] = match self.moment {
            Moment::MidReplay(_) => &["all-reduce", "step 1"],
            Moment::BeforeCall(_) if !is_own => &["step 1"],
            Moment::BeforeGather if !is_own => &["a gather"],
            _ => &[],
        };
        let words = place.iter().copied().chain(is_own.then_some("the planned fault"));
        words.map(String::from).chain([format!("rank {}", self.victim)]).collect()
    }
}

#[test]
fn two_hundred_faults_on_threads() {
    check_threads(Device::Cpu, 0..200);
}

/// Starting a job on a GPU is slow, so the seeds are spread over tests that each end within their time limit.
macro_rules! on_gpu_threads {
    ($($name:ident: $seeds:expr;)*) => {$(
        #[test]
        #[ignore = "needs a GPU"]
        fn $name() {
            check_threads(Device::Cuda, $seeds);
        }
    )*};
}

on_gpu_threads! {
    gpu_faults_0_to_49: 0..50;
    gpu_faults_50_to_99: 50..100;
    gpu_faults_100_to_149: 100..150;
    gpu_faults_150_to_199: 150..200;
}

fn check_threads(device: Device, seeds: std::ops::Range<u64>) {
    // Each stall takes a timeout, so there are fewer of them.
    let kinds = [[Kind::Error, Kind::Panic, Kind::Leave].repeat(3), vec![Kind::Stall]].concat();
    for fault in seeds.map(|seed| Fault::draw(seed, &kinds, 4)) {
        let progress = Arc::new(Progress::default());
        // On a busy host the short timeout may pass before the fault.
        let mut results = (0..5).map(|_| {
            progress.ranks_ended.store(0, SeqCst);
            fault.run(device, &progress, || ())
        });
        let result = results.find(|_| progress.has_struck.load(SeqCst));
        eprintln!("{fault:?}");
        assert_fails(result.unwrap(), &fault.words().iter().map(String::as_str).collect::<Vec<_>>());
    }
}

#[cfg(feature = "mpi")]
mod under_mpirun {
    use super::*;
    use crate::program;

    /// The first four leave no rank frozen, which NCCL's kernels would wait for without a limit.
    const KINDS: [Kind; 6] = [
        Kind::Error,
        Kind::Panic,
        Kind::Leave,
        Kind::Signal(libc::SIGKILL),
        Kind::Signal(libc::SIGSTOP),
        Kind::Stall,
    ];

    fn check(device: Device, seeds: &[u64], draw: impl Fn(u64) -> Fault) {
        program::main(|seed| {
            draw(seed.parse().unwrap()).run(device, &Arc::default(), || program::leave_mark("struck"))
        });
        let start = |seed: u64| {
            let mut command = program::command(Some(draw(seed).ranks));
            if draw(seed).kind == Kind::Signal(libc::SIGKILL) {
                // On a busy host, the others may need more than the usual second to have their say.
                command.env("OMPI_MCA_odls_base_sigkill_timeout", "3");
            }
            program::start(command, &seed.to_string())
        };
        // Most of the time goes to waiting, so several run at once.
        for seeds in seeds.chunks(KINDS.len()) {
            for (&seed, first) in seeds.iter().zip(seeds.iter().map(|&seed| start(seed)).collect::<Vec<_>>())
            {
                let fault = draw(seed);
                let mut runs =
                    std::iter::once(first).chain((0..4).map(|_| start(seed))).map(program::Running::finish);
                let ended = runs.find(|ended| ended.has_mark("struck")).unwrap();
                eprintln!("{fault:?}:\n{}", ended.stderr);
                ended.assert_failure(&fault.words().iter().map(String::as_str).collect::<Vec<_>>());
            }
        }
    }

    #[test]
    fn thirty_six_faults() {
        check(Device::Cpu, &Vec::from_iter(0..36), |seed| Fault::draw(seed, &KINDS, 3));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gpu_faults_with_nccl_in_the_graph() {
        check(Device::Cuda, &[0, 1, 2, 3], |seed| {
            let fault = Fault::draw(seed, &KINDS, 2);
            Fault {
                moment: if fault.kind == Kind::Leave { Moment::BeforeCall(2) } else { Moment::MidReplay(2) },
                ..fault
            }
        });
    }
}
