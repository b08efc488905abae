//! Running part of a test as a program of its own, as a user would start it.
//!
//! The program is this binary again, told to run just the calling test. There, the test's first call of
//! [`start`] is `main`. So a test has one program, though it may start it in several ways.

use std::{
    env,
    process::{self, Command},
    rc::Rc,
    thread,
    time::Duration,
};

use shardstep_launch::{Device, Options, Rank, Result};

const IS_PROGRAM: &str = "SHARDSTEP_TEST_IS_PROGRAM";
/// After this many seconds a program counts as hung. No rank's own deadline passes before.
const HUNG: u64 = 150;

/// The settings of a job that can only end well in time if no rank waits for its deadline.
pub fn options(ranks: usize, device: Device) -> Options {
    Options { threads: Some(ranks), device, timeout: Duration::from_secs(2 * HUNG), ..Options::default() }
}

/// The words that start a program as `ranks` processes on this host.
#[cfg(feature = "mpi")]
pub fn mpirun(ranks: usize) -> Vec<String> {
    words(&format!("mpirun --bind-to none -np {ranks}"))
}

/// The words that start a program in each way that this build has. For threads there are none.
pub fn launchers(#[cfg_attr(not(feature = "mpi"), expect(unused))] ranks: usize) -> Vec<Vec<String>> {
    vec![
        Vec::new(),
        #[cfg(feature = "mpi")]
        mpirun(ranks),
    ]
}

pub fn words(text: &str) -> Vec<String> {
    text.split(' ').map(String::from).collect()
}

/// How a program ended.
#[derive(Debug)]
pub struct Report {
    pub status: Option<i32>,
    pub stderr: String,
}

impl Report {
    #[track_caller]
    pub fn assert_success(&self) {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
    }

    /// The program failed with a single message, which contains `cause`.
    #[track_caller]
    pub fn assert_one_error(&self, cause: &str) {
        let errors: Vec<_> = self.stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        assert!(matches!(errors[..], [error] if error.contains(cause)), "no lone {cause:?} in {self:#?}");
        assert_eq!(self.stderr.matches(cause).count(), 1, "{}", self.stderr);
        assert_eq!(self.status, Some(1), "{}", self.stderr);
    }
}

/// Whether this process is a test's program.
pub fn is_program() -> bool {
    env::var_os(IS_PROGRAM).is_some()
}

/// Runs `main` as a program, behind the words of `launcher`.
pub fn start(launcher: &[String], main: impl FnOnce() -> Result) -> Report {
    if is_program() {
        // One write, so that a launcher cannot mix it with other lines.
        let result = main().inspect_err(|error| eprint!("{}", &format!("error: {error}\n")));
        process::exit(result.is_err().into());
    }
    let output = Command::new("timeout")
        .args(["-k", "5", &HUNG.to_string()])
        .args(launcher)
        .arg(env::current_exe().unwrap())
        .args(["--include-ignored", "--nocapture", "--exact", thread::current().name().unwrap()])
        .envs([
            (IS_PROGRAM, "1"),
            ("RUST_BACKTRACE", "0"),
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
            ("OMPI_MCA_btl", "self,vader"),
            ("OMPI_MCA_oob_tcp_if_include", "lo"),
            ("NCCL_SOCKET_IFNAME", "lo"),
        ])
        .output()
        .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8_lossy(&text).into_owned());
    assert!(stdout.contains("running 1 test"), "the program did not start: {stdout}{stderr}");
    Report { status: output.status.code(), stderr }
}

/// Runs a job as threads and under `mpirun`.
pub fn each_way(options: &Options, work: impl Fn(Rc<Rank>) -> Result + Sync) -> Vec<Report> {
    let run = |launcher: &Vec<String>| start(launcher, || shardstep_launch::run(options, &work));
    launchers(options.threads.unwrap()).iter().map(run).collect()
}

/// Checks that a job fails with one message about `cause`, as threads and under `mpirun`.
#[track_caller]
pub fn assert_fails(options: &Options, cause: &str, work: impl Fn(Rc<Rank>) -> Result + Sync) {
    for report in each_way(options, work) {
        report.assert_one_error(cause);
    }
}

/// Takes part in nothing until the job has failed.
pub fn stay_away(rank: &Rank) -> Result {
    rank.patiently(|| rank.wait("the job to fail", || Ok(false)))
}
