//! Jobs that are stopped from outside, or by a rank that never comes back.

use std::{os::unix::process::ExitStatusExt, thread, time::Duration};

use shardstep::{Device, Job, Tensor};

use crate::{
    calls::{by_rows, counting, total},
    program,
    support::{self, Outcome},
};

on_each_device!(ctrl_c_ends_the_job_as_an_error_does, a_thread_that_never_returns_takes_the_process_with_it);

/// Calls a step until the job fails, and leaves the mark `running` after the first call.
pub fn run_forever(job: &Job) -> Outcome {
    let mut x = by_rows(job, &counting(4, 3, 1.0))?;
    let mut step = job.step(|x: &mut Tensor| *x /= total(*x));
    step.run(&mut x)?;
    job.wait()?;
    program::leave_mark("running");
    loop {
        step.run(&mut x)?;
    }
}

fn hang() -> ! {
    loop {
        thread::park();
    }
}

fn interrupted(processes: Option<usize>, signal: libc::c_int) -> program::Ended {
    let mut running = program::start(program::command(processes), "");
    running.await_mark("running");
    running.signal(signal);
    let ended = running.finish();
    assert!(ended.has_mark("running"), "{ended:?}");
    ended
}

fn ctrl_c_ends_the_job_as_an_error_does(device: Device) {
    program::main(|_| support::job(device, "tp=2").run(run_forever));
    let ended = interrupted(None, libc::SIGINT);
    assert_eq!(
        (ended.status.code(), &*ended.stderr),
        (Some(1), "error: the job was interrupted by SIGINT\n")
    );
    interrupted(None, libc::SIGTERM).assert_failure(&["interrupted by SIGTERM", "step 1"]);
    if cfg!(feature = "mpi") {
        interrupted(Some(2), libc::SIGINT).assert_failure(&[]);
    }
}

#[test]
fn ctrl_c_also_ends_a_rank_that_is_busy_elsewhere() {
    program::main(|_| {
        support::job(Device::Cpu, "tp=1").run(|_| {
            program::leave_mark("running");
            hang()
        })
    });
    assert_eq!(interrupted(None, libc::SIGINT).status.signal(), Some(libc::SIGINT));
}

fn a_thread_that_never_returns_takes_the_process_with_it(device: Device) {
    program::main(|_| {
        support::job(device, "tp=3")
            .timeout(Duration::from_secs(2))
            .run(|job| if job.rank() == 1 { hang() } else { run_forever(job) })
    });
    let ended = program::start(program::command(None), "").finish();
    ended.assert_failure(&["timed out after 2s, waiting for rank 1 in step 1", "rank 1 did not answer"]);
    assert_eq!(ended.status.code(), Some(1));
}
