//! Runs that are told to stop, and the checkpoints that a run writes unasked.

use std::{
    io::{BufRead, BufReader},
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::Child,
    thread,
    time::{Duration, Instant},
};

use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, c_int};

use super::{output::listing, *};

const ENDLESS: &str = "--data data.jsonl --steps 1000000000 --out run";

pub fn start(mut command: Command) -> Child {
    with_action(&mut command, SIGINT, libc::SIG_DFL);
    command.arg("--json").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn with_action(command: &mut Command, signal: c_int, action: libc::sighandler_t) {
    // SAFETY: this call may be made after a fork.
    unsafe {
        command.pre_exec(move || {
            libc::signal(signal, action);
            Ok(())
        })
    };
}

/// Waits until `count` steps are reported, or the run ends.
pub fn await_steps(child: &mut Child, count: usize) {
    BufReader::new(child.stdout.as_mut().unwrap()).lines().take(count).for_each(drop);
}

pub fn send(child: &Child, signal: c_int) {
    // SAFETY: the child has not been waited for, so its number is still its own.
    unsafe { libc::kill(child.id() as libc::pid_t, signal) };
}

/// Polls until `is_done`, and ends the `child` if that takes too long.
#[track_caller]
fn until(child: &mut Child, mut is_done: impl FnMut(&mut Child) -> bool) {
    let start = Instant::now();
    while !is_done(child) {
        if start.elapsed() > Duration::from_secs(120) {
            child.kill().unwrap();
            panic!("the run did not get there");
        }
        thread::sleep(Duration::from_millis(10));
    }
}

fn has_ended(child: &mut Child) -> bool {
    child.try_wait().unwrap().is_some()
}

pub fn checkpoints(model: &Scratch) -> Vec<usize> {
    let step = |name: &String| name.strip_prefix("checkpoint-")?.parse().ok();
    let mut steps = Vec::from_iter(listing(&model.file("run")).iter().filter_map(step));
    steps.sort_unstable();
    steps
}

fn steps_done(model: &Scratch) -> usize {
    fs::read_to_string(model.file("run/metrics.jsonl")).unwrap_or_default().lines().count()
}

#[test]
fn oracle_each_signal_and_a_closed_output_save_the_last_step() {
    for signal in [Some(SIGINT), Some(SIGHUP), Some(SIGUSR1), None] {
        let model = Scratch::with_rows(4);
        let mut command = model.train(&format!("{ENDLESS} --ranks 2"));
        with_action(&mut command, SIGHUP, libc::SIG_DFL);
        let mut child = start(command);
        await_steps(&mut child, 2);
        // A terminal that hangs up takes both streams with it.
        child.stderr = None;
        match signal {
            Some(signal) => send(&child, signal),
            None => child.stdout = None,
        }
        until(&mut child, has_ended);
        assert_eq!(child.wait().unwrap().code(), Some(signal.is_none().into()), "{signal:?}");
        assert_eq!(checkpoints(&model), [steps_done(&model)], "{signal:?}");
    }
}

#[test]
fn oracle_a_run_outlasts_a_hangup_under_nohup_and_a_reader_that_pauses() {
    let model = Scratch::with_rows(4);
    let mut command = model.train(&format!("{ENDLESS} --ranks 2 --timeout 3"));
    with_action(&mut command, SIGHUP, libc::SIG_IGN);
    let mut child = start(command);
    // SAFETY: the pipe is open, and this only makes it smaller.
    unsafe { libc::fcntl(child.stdout.as_ref().unwrap().as_raw_fd(), libc::F_SETPIPE_SZ, 4096) };
    await_steps(&mut child, 1);
    send(&child, SIGHUP);
    // The pipe holds fewer lines than this.
    until(&mut child, |child| has_ended(child) || steps_done(&model) > 200);
    assert!(!has_ended(&mut child));
    send(&child, SIGTERM);
    until(&mut child, has_ended);
    assert!(child.wait().unwrap().success());
    assert_eq!(checkpoints(&model), [steps_done(&model)]);
}

#[test]
fn oracle_a_second_ctrl_c_ends_a_slow_step_and_a_silent_pipe_holds_no_signal_up() {
    use std::os::unix::process::ExitStatusExt;

    let model = Scratch::with_rows(7);
    let mut child = start(model.train(&format!("{ENDLESS} --batch 20000")));
    await_steps(&mut child, 1);
    // A signal between two steps would end the run before the second one counts.
    thread::sleep(Duration::from_millis(300));
    until(&mut child, |child| {
        send(child, SIGINT);
        has_ended(child)
    });
    assert_eq!(child.wait().unwrap().signal(), Some(SIGINT));

    let mut command = model.train("--data /dev/stdin --out piped");
    command.stdin(Stdio::piped());
    let mut child = start(command);
    until(&mut child, |_| model.file("piped").exists());
    send(&child, SIGTERM);
    until(&mut child, has_ended);
    assert_eq!(child.wait().unwrap().signal(), Some(SIGTERM));
}

#[test]
fn oracle_the_latest_two_checkpoints_by_the_clock_are_kept() {
    let model = Scratch::with_rows(4);
    let flags = "--data data.jsonl --out run --save-minutes 1e-9 --save-every 4";
    records(&mut model.train(&format!("{flags} --steps 7")));
    assert_eq!(checkpoints(&model), [4, 5, 6, 7]);
    records(&mut model.train(&format!("{flags} --steps 10 --resume")));
    assert_eq!(checkpoints(&model), [4, 6, 7, 8, 9, 10]);
}

#[test]
#[cfg(feature = "mpi")]
fn oracle_a_checkpoint_is_at_hand_when_mpirun_leaves_no_time_for_one() {
    let model = Scratch::with_rows(4);
    let mut command = model.train_with(crate::support::mpirun(2, command_line()), "cpu", ENDLESS);
    // With no time at all, every step is a slow one.
    command.env("OMPI_MCA_odls_base_sigkill_timeout", "0");
    let mut child = start(command);
    await_steps(&mut child, 1);
    until(&mut child, |_| !checkpoints(&model).is_empty());
    send(&child, SIGTERM);
    child.wait_with_output().unwrap();
    let last = checkpoints(&model).last().unwrap() + 1;
    assert_eq!(
        records(&mut model.train(&format!("--data data.jsonl --out run --resume --steps {last}"))).len(),
        1
    );
    assert!(matches!(checkpoints(&model)[..], [step] | [_, step] if step == last));
}
