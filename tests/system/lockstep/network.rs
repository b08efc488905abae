//! A job on two hosts, which are network namespaces of the test's own.

use std::{process::Command, time::Duration};

use shardstep::Device;

use super::stopping::run_forever;
use crate::{program, support};

#[test]
fn a_cut_link_ends_the_job_on_both_hosts() {
    program::main(|_| support::job(Device::Cpu, "tp=2").timeout(Duration::from_secs(3)).run(run_forever));
    let mut command = Command::new("unshare");
    command.args([
        "--map-root-user",
        "--net",
        "--uts",
        "bash",
        "-c",
        include_str!("two_hosts.sh"),
        "two_hosts",
    ]);
    let rank = program::command(None);
    command.arg(rank.get_program()).args(rank.get_args());
    let ended = program::start(command, "").finish();
    assert!(ended.has_mark("cut"), "the job did not start in its namespaces: {ended:?}");
    eprintln!("{}", ended.stderr);
    ended.assert_failure(&["error: rank 0", "rank 1 did not answer", "step 1"]);
}
