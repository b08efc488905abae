//! The time for which a whole job is suspended counts toward no deadline.

use std::{thread, time::Duration};

use shardstep::{Device, Job, Tensor};

use crate::{
    calls::{by_rows, counting, total},
    program,
    support::{self, Outcome},
};

on_each_device!(a_job_goes_on_after_a_pause_longer_than_its_timeout);

/// Rank 1 comes to its second call only after the pause, so rank 0 spends all of that waiting.
fn wait_through_a_pause(job: &Job) -> Outcome {
    let mut x = by_rows(job, &counting(4, 3, 1.0))?;
    let mut step = job.step(|x: &mut Tensor| *x /= total(*x));
    step.run(&mut x)?;
    job.wait()?;
    if job.rank() == 1 {
        thread::sleep(Duration::from_millis(100));
        program::leave_mark("waiting");
        program::await_mark("continued");
        thread::sleep(Duration::from_millis(100));
    }
    step.run(&mut x)?;
    Ok(job.wait()?)
}

fn a_job_goes_on_after_a_pause_longer_than_its_timeout(device: Device) {
    // NCCL may take seconds to connect.
    let timeout = Duration::from_secs(if device == Device::Cpu { 3 } else { 15 });
    program::main(|_| support::job(device, "tp=2").timeout(timeout).run(wait_through_a_pause));
    for processes in [None].into_iter().chain(cfg!(feature = "mpi").then_some(Some(2))) {
        let mut running = program::start(program::command(processes), "");
        running.await_mark("waiting");
        running.suspend(timeout + Duration::from_secs(1));
        running.finish().assert_success();
    }
}
