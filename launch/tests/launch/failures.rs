//! However a job fails, all its ranks end, with status 1 and one message.

use shardstep_collectives::{Collective, Element, Piece, Reduce};
use shardstep_launch::{Device, Error, Rank, Result, run};

use crate::support::{assert_fails, each_way, launchers, options, start};

fn sum(rank: &Rank, count: usize) -> Result {
    let group = rank.host_group(&Vec::from_iter(0..rank.size()))?;
    group.run(&Collective::AllReduce { op: Reduce::Sum, count }, Element::U8, &[1; 8], &mut [0; 8])
}

fn full_disk() -> Result {
    Err(Error::Other("the disk is full".into()))
}

#[test]
fn an_error_on_one_rank_ends_those_that_wait() {
    assert_fails(&options(3, Device::Cpu), "the disk is full", |rank| match rank.index() {
        2 => full_disk(),
        _ => sum(&rank, 8),
    });
}

#[test]
fn an_error_on_all_ranks_is_reported_once() {
    assert_fails(&options(4, Device::Cpu), "the disk is full", |_| full_disk());
}

#[test]
fn an_error_fails_ranks_that_had_finished() {
    assert_fails(&options(3, Device::Cpu), "the disk is full", |rank| {
        sum(&rank, 8)?;
        if rank.index() == 1 { full_disk() } else { Ok(()) }
    });
}

#[test]
fn a_panic_names_its_rank_and_line() {
    let reports = each_way(&options(3, Device::Cpu), |rank| {
        assert!(rank.index() != 1, "a bug");
        sum(&rank, 8)
    });
    for report in reports {
        report.assert_one_error("a bug");
        report.assert_one_error(&format!("rank 1 panicked at {}:", file!()));
    }
}

#[test]
fn a_panic_on_all_ranks_is_reported_once() {
    assert_fails(&options(3, Device::Cpu), "a bug", |_| panic!("a bug"));
}

#[test]
fn a_rank_that_leaves_is_named() {
    assert_fails(&options(3, Device::Cpu), "rank 1 left the job", |rank| match rank.index() {
        1 => Ok(()),
        _ => sum(&rank, 8),
    });
}

#[test]
fn ranks_in_different_calls_are_out_of_step() {
    assert_fails(&options(2, Device::Cpu), "out of step", |rank| match rank.index() {
        0 => rank.barrier("a save"),
        _ => sum(&rank, 8),
    });
}

#[test]
fn ranks_must_agree_on_a_size() {
    assert_fails(&options(2, Device::Cpu), "bytes, but rank", |rank| sum(&rank, 8 * rank.index()));
}

#[test]
fn a_job_can_follow_one_that_failed() {
    let options = options(3, Device::Cpu);
    let main = || {
        let first = run(&options, |rank| if rank.index() == 1 { full_disk() } else { sum(&rank, 4) });
        let message = first.unwrap_err().to_string();
        assert!(message.starts_with("the disk is full\n  this is the error of rank 1\n"), "{message}");
        run(&options, |rank| sum(&rank, 8))
    };
    launchers(3).iter().for_each(|launcher| start(launcher, main).assert_success());
}

#[test]
fn a_collective_that_makes_no_sense_is_refused() {
    let pieces =
        |list: &[(usize, usize)]| list.iter().map(|&(offset, count)| Piece { offset, count }).collect();
    let check = |rank: &Rank| {
        for (collective, cause) in [
            (Collective::AllReduce { op: Reduce::Sum, count: 9 }, "do not fit the input"),
            (Collective::AllGather { pieces: pieces(&[(0, 1)]) }, "1 pieces were given for 2 members"),
            (Collective::AllGather { pieces: pieces(&[(0, 2), (1, 2)]) }, "overlap"),
            (Collective::AllGather { pieces: pieces(&[(0, 1), (usize::MAX, 1)]) }, "do not fit the output"),
            (Collective::Broadcast { root: 2, count: 1 }, "has no member 2"),
            (Collective::Send { to: rank.index(), count: 1 }, "from itself"),
        ] {
            let error = rank.host_group(&[0, 1])?.run(&collective, Element::U8, &[0; 8], &mut [0; 8]);
            assert!(error.unwrap_err().to_string().contains(cause), "{collective:?}");
        }
        for (ranks, cause) in
            [(&[0, 1, 2][..], "does not fit"), (&[0, 1, 0], "twice"), (&[], "lacks this rank")]
        {
            assert!(
                rank.host_group(ranks).is_err_and(|error| error.to_string().contains(cause)),
                "{ranks:?}"
            );
        }
        assert!(rank.device_group(&[0, 1]).is_err_and(|error| error.to_string().contains("not run on GPUs")));
        sum(rank, 8)
    };
    run(&options(2, Device::Cpu), |rank| check(&rank)).unwrap();
}

#[cfg(feature = "mpi")]
mod under_mpirun {
    use std::{process, thread};

    use super::*;
    use crate::support::mpirun;

    #[test]
    fn every_process_exits_with_status_1_by_itself() {
        // The shell hides the failure from mpirun, which would otherwise kill the rest.
        let shell = ["sh", "-c", r#""$@"; echo "exited with $?" >&2"#, "sh"].map(String::from);
        let work = |rank: &Rank| if rank.index() == 1 { full_disk() } else { sum(rank, 8) };
        let main = || run(&options(3, Device::Cpu), |rank| work(&rank));
        let report = start(&[mpirun(3), shell.into()].concat(), main);
        assert_eq!(report.stderr.matches("exited with 1\n").count(), 3, "{}", report.stderr);
    }

    #[test]
    fn a_rank_that_never_answers_is_killed() {
        let work = |rank: &Rank| match rank.index() {
            0 => loop {
                thread::park();
            },
            1 => full_disk(),
            _ => sum(rank, 8),
        };
        let main = || run(&options(3, Device::Cpu), |rank| work(&rank));
        start(&mpirun(3), main).assert_one_error("the disk is full");
    }

    #[test]
    fn a_process_that_exits_in_mid_job_ends_the_others() {
        let work = |rank: &Rank| if rank.index() == 1 { process::exit(3) } else { sum(rank, 8) };
        let report = start(&mpirun(3), || run(&options(3, Device::Cpu), |rank| work(&rank)));
        assert_eq!(report.status, Some(3), "{}", report.stderr);
    }
}
