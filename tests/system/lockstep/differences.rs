//! Ranks that go different ways all learn where, before any collective starts.

use std::sync::Mutex;

use shardstep::{Array, Device, Dim, Job, Result, Tensor};

use crate::{
    calls::{by_rows, counting, total},
    support::{self, assert_fails},
};

on_each_device!(every_rank_learns_the_difference, so_does_a_gather_save_or_load_that_only_some_call);

/// Checks that on each of three ranks `work` fails with all of `words`, and sends nothing.
#[track_caller]
fn check(device: Device, words: &[&str], work: impl Fn(&Job, bool) -> Result + Sync) {
    let errors = Mutex::new(Vec::new());
    let result = support::job(device, "tp=3").run(|job| {
        let result = work(job, job.rank() == 2);
        errors.lock().unwrap().push((result.clone(), job.usage().sent_bytes));
        Ok(result?)
    });
    assert_fails(result, words);
    let errors = errors.into_inner().unwrap();
    assert_eq!(errors.len(), 3);
    for (result, sent_bytes) in errors {
        assert_fails(result, words);
        assert_eq!(sent_bytes, 0);
    }
}

fn rows(job: &Job) -> Result<Array> {
    by_rows(job, &counting(3, 2, 0.0))
}

#[derive(Debug)]
#[expect(dead_code, reason = "it is only compared")]
struct Config {
    layers: usize,
    theta: f64,
}

fn every_rank_learns_the_difference(device: Device) {
    check(device, &["out of step", "rank 2 is in step 2", "is in step 1"], |job, is_odd| {
        [job.step(total), job.step(total)][usize::from(is_odd)].run(&rows(job)?).map(drop)
    });
    check(
        device,
        &["ranks 0 and 2 disagree in step 1", "`x`: f32[3, 2]", "`x`: f32[4, 2]"],
        |job, is_odd| job.step(total).names(["x"]).run(&counting(3 + usize::from(is_odd), 2, 0.0)).map(drop),
    );
    check(device, &["rank 0 has `rate` = 0.1, but rank 2 has `rate` = 0.2"], |job, is_odd| {
        let step = job.step(|x: &Tensor, rate: f64| total(*x) * rate);
        step.names(["x", "rate"]).run(&rows(job)?, if is_odd { 0.2 } else { 0.1 }).map(drop)
    });
    check(device, &["rank 0 has n = 0, but rank 2 has n = 1"], |job, is_odd| {
        let step = job.step(|x: &Tensor, n: Dim| total(*x) + n);
        step.names(["x", "n"]).run(&rows(job)?, usize::from(is_odd)).map(drop)
    });
    check(device, &["ranks 0 and 2", "graph and settings"], |job, is_odd| {
        job.step(total).capture_if(move |_| is_odd).run(&rows(job)?).map(drop)
    });
    check(device, &["the config: rank 0 has theta: 10000.0, but rank 2 has theta: 500.0"], |job, is_odd| {
        job.agree("the config", &Config { layers: 2, theta: if is_odd { 500.0 } else { 1e4 } })
    });
}

fn so_does_a_gather_save_or_load_that_only_some_call(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("never written");
    for action in ["a gather", "a save", "a load"] {
        check(device, &["out of step", &format!("rank 2 is in {action}"), "is in step 1"], |job, is_odd| {
            let x = rows(job)?;
            match action {
                _ if !is_odd => job.step(total).run(&x).map(drop),
                "a gather" => x.gather::<f32>().map(drop),
                "a save" => job.save(&path, &x),
                _ => job.create(|| Tensor::randn([3])).load(&path).map(drop),
            }
        });
    }
    assert!(!path.exists());
}
