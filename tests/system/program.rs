//! Running part of a test as a program of its own, to see how that ends and what it prints.
//!
//! The program is this binary again, told to run just the calling test, which begins with [`main`].

use std::{
    env,
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{self, Child, Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use tempfile::TempDir;

const ARGUMENT: &str = "SHARDSTEP_TEST_ARGUMENT";
const FOLDER: &str = "SHARDSTEP_TEST_FOLDER";
/// A program that runs for longer has hung. A job's usual deadline is later.
const HUNG: Duration = Duration::from_secs(100);

/// In a program, runs `body` on its argument, and exits as the command line would.
pub fn main(body: impl FnOnce(&str) -> shardstep::Result) {
    let Ok(argument) = env::var(ARGUMENT) else { return };
    leave_mark(&format!("pid-{}", process::id()));
    // One write, so that a launcher cannot mix it with other lines.
    let result = body(&argument).inspect_err(|error| eprint!("{}", &format!("error: {error}\n")));
    process::exit(result.is_err().into());
}

/// In a program, tells the test that something has happened.
pub fn leave_mark(name: &str) {
    File::create(PathBuf::from(env::var_os(FOLDER).unwrap()).join(name)).unwrap();
}

/// In a program, waits for a mark of the test's.
pub fn await_mark(name: &str) {
    while !PathBuf::from(env::var_os(FOLDER).unwrap()).join(name).exists() {
        thread::sleep(Duration::from_millis(10));
    }
}

/// The command that starts the calling test's program, as threads or as `processes` under `mpirun`.
pub fn command(processes: Option<usize>) -> Command {
    let binary = env::current_exe().unwrap();
    let mut command = match processes {
        #[cfg(feature = "mpi")]
        Some(ranks) => crate::support::mpirun(ranks, binary),
        _ => Command::new(binary),
    };
    command.args(["--include-ignored", "--nocapture", "--exact", thread::current().name().unwrap()]);
    command
}

/// A program that has been started.
pub struct Running {
    child: Child,
    start: Instant,
    folder: TempDir,
}

/// How a program ended.
#[derive(Debug)]
pub struct Ended {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    folder: TempDir,
}

pub fn start(mut command: Command, argument: &str) -> Running {
    let folder = tempfile::tempdir().unwrap();
    let [stdout, stderr] = ["stdout", "stderr"].map(|name| File::create(folder.path().join(name)).unwrap());
    command.env(ARGUMENT, argument).env(FOLDER, folder.path()).env("RUST_BACKTRACE", "0");
    // SAFETY: `signal` may be called after a fork. A shell's background jobs would inherit an ignored SIGINT.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    };
    Running { child: command.stdout(stdout).stderr(stderr).spawn().unwrap(), start: Instant::now(), folder }
}

impl Running {
    pub fn await_mark(&mut self, name: &str) {
        let mark = self.folder.path().join(name);
        self.poll(|child| mark.exists() || child.try_wait().unwrap().is_some());
    }

    pub fn signal(&self, signal: libc::c_int) {
        // SAFETY: the child has not been waited for, so its number is still its own.
        unsafe { libc::kill(self.child.id() as libc::pid_t, signal) };
    }

    /// Stops all its processes for `pause`, and leaves the mark `continued`.
    pub fn suspend(&self, pause: Duration) {
        let ranks = live_processes(self.folder.path());
        let signal_all = |signal| {
            self.signal(signal);
            // SAFETY: the program started these processes, which still run.
            ranks.iter().for_each(|&pid| _ = unsafe { libc::kill(pid, signal) });
        };
        signal_all(libc::SIGSTOP);
        thread::sleep(pause);
        signal_all(libc::SIGCONT);
        File::create(self.folder.path().join("continued")).unwrap();
    }

    /// Waits for the program, and checks that it leaves no process behind.
    pub fn finish(mut self) -> Ended {
        self.poll(|child| child.try_wait().unwrap().is_some());
        let folder = self.folder.path().to_owned();
        self.poll(|_| live_processes(&folder).is_empty());
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|name| fs::read_to_string(folder.join(name)).unwrap());
        Ended { status: self.child.wait().unwrap(), stdout, stderr, folder: self.folder }
    }

    fn poll(&mut self, mut is_over: impl FnMut(&mut Child) -> bool) {
        while !is_over(&mut self.child) {
            if self.start.elapsed() > HUNG {
                let left = live_processes(self.folder.path());
                for &pid in &left {
                    // SAFETY: the program started this process, which still runs.
                    unsafe { libc::kill(pid, libc::SIGKILL) };
                }
                self.child.kill().unwrap();
                let stderr = fs::read_to_string(self.folder.path().join("stderr")).unwrap();
                panic!("a program has hung, with the ranks' processes {left:?}:\n{stderr}");
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}

fn live_processes(folder: &Path) -> Vec<libc::pid_t> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let is_live = |pid: &libc::pid_t| {
        fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
    };
    names.filter_map(|name| name.strip_prefix("pid-")?.parse().ok()).filter(is_live).collect()
}

impl Ended {
    pub fn has_mark(&self, name: &str) -> bool {
        self.folder.path().join(name).exists()
    }

    #[track_caller]
    pub fn assert_success(&self) {
        assert!(self.status.success(), "{}: {}", self.status, self.stderr);
    }

    #[track_caller]
    pub fn assert_failure(&self, words: &[&str]) {
        let has_words = words.iter().all(|word| self.stderr.contains(word));
        assert!(
            !self.status.success() && has_words,
            "no failure about {words:?}, but {}: {}",
            self.status,
            self.stderr
        );
    }
}
