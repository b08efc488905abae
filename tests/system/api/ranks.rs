//! Starting ranks, and keeping them in step.

use std::{sync::Barrier, time::Duration};

use shardstep::{Device, Dim, Job, Launch, Tensor};

use super::{counting, sharded_mlp};
use crate::support::{self, Outcome, assert_fails, on};

pub fn the_first_rank_shares_its_result(job: &Job) -> Outcome {
    assert_eq!(job.on_first_rank(|| Ok::<_, String>(format!("from {}", job.rank())))?, "from 0");
    assert_fails(job.on_first_rank(|| Err("no network")), &["no network"]);
    Ok(())
}

#[test]
fn a_mesh_must_fit_the_ranks() {
    let shape =
        |job: &Job| Ok((job.rank(), job.ranks(), job.axis_size("dp"), job.axis_size("ep"), job.device()));
    let job = |mesh| support::job(Device::Cpu, mesh);
    assert_eq!(job("dp=*,tp=2").ranks(6).run(shape), Ok((0, 6, Some(3), None, Device::Cpu)));
    assert_fails(job("dp=*,tp=2").ranks(3).run(shape), &["multiple of 2", "has 3"]);
    assert_fails(job("tp=2").ranks(4).run(shape), &["tp=2", "has 4"]);
    assert_fails(job("tp").run(shape), &["tp"]);
}

/// Two ranks that go different ways get an error that says where.
fn check_disagreements() {
    let fails = |words: &[&str], work: fn(&Job) -> Outcome| {
        assert_fails(support::job(Device::Cpu, "tp=2").run(work), words);
    };
    fails(&["disagree", "f32[1, 2]", "f32[2, 2]"], |job| {
        Ok(job.step(|x: Tensor| x).run(&counting(job.rank() + 1, 2)).map(drop)?)
    });
    fails(&["disagree", "n = 0", "n = 1"], |job| {
        Ok(job.step(|x: Tensor, n: Dim| x + n).names(["x", "n"]).run(1, job.rank()).map(drop)?)
    });
    fails(&["disagree", "values", "`rate`"], |job| {
        Ok(job.step(|x: Tensor| x).names(["rate"]).run(job.rank() as f32).map(drop)?)
    });
    fails(&["disagree", "a function whose graph"], |job| {
        let rank = job.rank();
        Ok(job.step(move |x: Tensor| x + rank).run(1).map(drop)?)
    });
    fails(&["disagree", "the seed 1"], |job| Ok(sharded_mlp(job, job.rank() as u64).map(drop)?));
    fails(&["out of step", "step 1", "step 2"], |job| {
        let mut steps = [job.step(|x: Tensor| x + 1), job.step(|x: Tensor| x + 2)];
        steps.iter_mut().try_for_each(|step| step.run(1).map(drop))?;
        Ok(steps[job.rank()].run(1).map(drop)?)
    });
    fails(&["rank 1 left", "a gather"], |job| {
        let array = job.array(&counting(2, 2), &[(0, "tp")])?;
        if job.rank() == 0 {
            array.gather::<f32>()?;
        }
        Ok(())
    });
    fails(&["the disk is full"], |job| match job.rank() {
        1 => Err("the disk is full".into()),
        _ => Ok(sharded_mlp(job, 0).map(drop)?),
    });
    on(Device::Cpu, "tp=2", the_first_rank_shares_its_result);
}

#[test]
fn threads_that_disagree_get_an_error() {
    check_disagreements();
}

#[test]
#[cfg(feature = "mpi")]
fn processes_that_disagree_get_an_error() {
    support::under_mpirun(2, check_disagreements);
}

#[test]
fn one_rank_alone_may_read_a_replicated_array() {
    let sum = on(Device::Cpu, "tp=2", |job| {
        let sum = job.step(|x: Tensor| x.sum(..)).run(&job.array(&counting(2, 2), &[(0, "tp")])?)?;
        Ok((job.rank() == 0).then(|| sum.item::<f32>()).transpose()?)
    });
    assert_eq!(sum, Some(6.0));
}

#[test]
fn a_stalled_rank_times_the_others_out() {
    let gave_up = Barrier::new(2);
    let result = Launch::new("tp=2").device(Device::Cpu).timeout(Duration::from_secs(2)).run(|job| {
        let array = job.array(&counting(2, 2), &[(0, "tp")])?;
        let gathered = (job.rank() == 0).then(|| array.gather::<f32>());
        gave_up.wait();
        Ok(gathered.transpose()?)
    });
    assert_fails(result, &["rank 0 timed out", "rank 1 in a gather"]);
}
