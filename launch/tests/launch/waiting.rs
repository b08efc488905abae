//! Waits have a deadline, except while a rank is known to be downloading or compiling.

use std::{thread, time::Duration};

use shardstep_launch::{Device, Error, Options};

use crate::support::{assert_fails, each_way, options, stay_away};

const TIMEOUT: Duration = Duration::from_millis(100);

fn hasty(ranks: usize) -> Options {
    Options { timeout: TIMEOUT, ..options(ranks, Device::Cpu) }
}

#[test]
fn a_timeout_names_the_rank_that_is_missing() {
    assert_fails(&hasty(2), "timed out after 100ms, waiting for rank 1 in a save", |rank| {
        match rank.index() {
            1 => stay_away(&rank),
            _ => rank.barrier("a save"),
        }
    });
}

#[test]
fn a_patient_wait_outlasts_the_timeout() {
    let reports = each_way(&hasty(3), |rank| {
        if rank.index() == 0 {
            thread::sleep(5 * TIMEOUT);
        }
        assert_eq!(rank.patiently(|| rank.broadcast("a download", b"folder"))?, b"folder");
        assert_eq!(rank.timeout(), Some(TIMEOUT));
        Ok(())
    });
    reports.iter().for_each(|report| report.assert_success());
}

#[test]
fn a_patient_wait_ends_when_the_busy_rank_fails() {
    assert_fails(&hasty(3), "no such model", |rank| {
        if rank.index() == 0 {
            thread::sleep(3 * TIMEOUT);
            return Err(Error::Other("no such model".into()));
        }
        rank.patiently(|| rank.barrier("a download"))
    });
}
