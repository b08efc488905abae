//! Jobs that are slow or long, and must be left alone.

use std::{sync::Barrier, thread, time::Duration};

use shardstep::{Device, Job, Tensor};
use shardstep_device::Gpu;

use crate::{
    calls::{by_rows, counting, total},
    program,
    support::{self, Outcome, on},
};

on_each_device!(a_rank_may_be_slow_to_load_or_compile, a_hundred_thousand_replays_leak_nothing);

/// Each pause outlasts the timeout, and the time for which a process may give no sign of life.
fn dawdle(device: Device) {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let folder = tempfile::tempdir().unwrap();
    let work = |job: &Job| {
        let is_slow = job.rank() == 1;
        let pause = move || thread::sleep(if is_slow { TIMEOUT * 3 / 2 } else { Duration::ZERO });
        let path = job.on_first_rank(|| Ok::<_, String>(folder.path().join("x").display().to_string()))?;
        let values = job.slowly(|| {
            pause();
            Ok::<_, String>(counting(2, 2, 0.0))
        })?;
        job.save(&path, &by_rows(job, &values)?)?;
        let create = job.create(|| Tensor::randn([2, 2])).shard("*", 0, "tp");
        let x = create
            .progress(|done, _| {
                thread::sleep(if is_slow && done == 0 { TIMEOUT * 3 / 2 } else { Duration::ZERO })
            })
            .load(&path)?;
        let mut step = job.step(move |x: &Tensor| {
            pause();
            total(*x)
        });
        Ok(step.run(&x)?.item::<f32>()?)
    };
    assert_eq!(support::job(device, "tp=2").timeout(TIMEOUT).run(work), Ok(6.0));
}

fn a_rank_may_be_slow_to_load_or_compile(device: Device) {
    dawdle(device);
}

#[test]
#[cfg(feature = "mpi")]
fn so_may_a_process() {
    support::under_mpirun(2, || dawdle(Device::Cpu));
}

/// The bytes in use on the C heap, which Rust and the libraries share, and on the rank's whole GPU.
fn in_use(job: &Job) -> Outcome<[usize; 2]> {
    // SAFETY: this only reads the allocator's counts.
    let heap = unsafe { libc::mallinfo2() };
    let used = |gpu: Gpu| gpu.free_bytes().map(|free| gpu.properties().total_bytes - free);
    let gpu = job.gpu().map(|gpu| Gpu::open(gpu).and_then(used)).transpose()?;
    Ok([heap.uordblks + heap.hblkhd, gpu.unwrap_or(0)])
}

fn a_hundred_thousand_replays_leak_nothing(device: Device) {
    const REPLAYS: usize = 100_000;
    // In a process of its own, so that other tests do not move the counts.
    program::main(|_| {
        let idle = Barrier::new(2);
        on(device, "tp=2", |job| {
            let mut x = by_rows(job, &counting(2, 1, 0.0))?;
            let mut step = job.step(|x: &mut Tensor, term: Tensor| {
                *x += term;
                total(*x)
            });
            let mut replay = |calls: usize| -> Outcome<_> {
                let last = (0..calls).try_fold(None, |_, _| step.run(&mut x, 1.0f32).map(Some))?;
                let sum = last.unwrap().item::<f32>()?;
                idle.wait();
                let counts = (in_use(job)?, job.usage().held_bytes);
                idle.wait();
                Ok((sum, counts))
            };
            let (first, (before, held)) = replay(2_000)?;
            let (last, (after, still_held)) = replay(REPLAYS)?;
            assert_eq!((last - first, still_held), (2.0 * REPLAYS as f32, held));
            // The least that can leak is tens of bytes a replay.
            assert!((0..2).all(|i| after[i] < before[i] + REPLAYS), "from {before:?} to {after:?} bytes");
            Ok(())
        });
        Ok(())
    });
    let mut command = program::command(None);
    // glibc counts the freed blocks that it keeps for each thread as in use, and they can pass the limit.
    command.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");
    program::start(command, "").finish().assert_success();
}
