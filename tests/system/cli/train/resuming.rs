//! Runs that are cut short, and go on.

use std::{
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    process::{Child, Stdio},
    thread,
    time::Duration,
};

use super::{output::listing, *};

/// Everything that has a state of its own.
const RUN: &str = "--data data.jsonl --batch 3 --shuffle --dropout 0.2 --lr 0.003 --warmup-steps 3 --ranks 2";

fn start(mut command: Command) -> Child {
    command.arg("--json").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Waits until `count` steps are reported, or the run ends.
fn await_steps(child: &mut Child, count: usize) {
    BufReader::new(child.stdout.as_mut().unwrap()).lines().take(count).for_each(drop);
}

/// The losses in a run's metrics, and the bytes of its model.
fn outcome(model: &Scratch, out: &str) -> (Vec<f64>, Vec<u8>) {
    let metrics = fs::read_to_string(model.file(out).join("metrics.jsonl")).unwrap();
    let metrics: Vec<Value> = metrics.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    (column(&metrics, "loss"), fs::read(model.file(out).join("model.safetensors")).unwrap())
}

fn stderr_of(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn oracle_a_run_that_is_killed_again_and_again_ends_with_the_same_bits() {
    let model = Scratch::with_rows(10);
    let train = |flags: &str| model.train(&format!("{RUN} --steps 30 --schedule cosine {flags}"));
    assert!(
        stderr_of(train("--out whole --resume"))
            .contains("whole has no checkpoint, so the run starts afresh")
    );
    let (mut random, mut kills) = (fastrand::Rng::with_seed(3), 0);
    // Each step is saved just after it is reported, so many of these kills come in mid-save.
    let finished = std::iter::repeat_with(|| {
        let mut child = start(train("--out broken --resume --save-every 1 --keep 1"));
        await_steps(&mut child, random.usize(2..5));
        thread::sleep(Duration::from_micros(random.u64(..8_000)));
        child.kill().unwrap();
        kills += 1;
        let output = child.wait_with_output().unwrap();
        assert!(output.status.code().is_none_or(|code| code == 0), "{output:?}");
        output.status.success()
    });
    assert!(finished.take(60).any(|is_finished| is_finished) && kills > 1);
    assert!(outcome(&model, "broken") == outcome(&model, "whole"));
    assert_eq!(listing(&model.file("broken")), listing(&model.file("whole")));
}

fn check_sigterm(device: &str) {
    let model = Scratch::with_rows(10);
    let train =
        |flags: &str| model.train_with(Command::new(command_line()), device, &format!("{RUN} {flags}"));
    let mut child = start(train("--out stopped --steps 1000000000"));
    await_steps(&mut child, 2);
    // SAFETY: the child has not been waited for, so its number is still its own.
    unsafe { libc::kill(child.id() as libc::pid_t, libc::SIGTERM) };
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stderr).contains("stopped by SIGTERM"),
        "{output:?}"
    );
    let [saved, _curve, _metrics] = &listing(&model.file("stopped"))[..] else {
        panic!("other files were left")
    };
    let steps = saved.strip_prefix("checkpoint-").unwrap().parse::<u64>().unwrap() + 3;

    assert_eq!(records(&mut train(&format!("--out stopped --resume --steps {steps}"))).len(), 3);
    records(&mut train(&format!("--out whole --steps {steps}")));
    assert!(outcome(&model, "stopped") == outcome(&model, "whole"));
}

#[test]
fn oracle_sigterm_saves_and_exits() {
    check_sigterm("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn oracle_gpu_sigterm_saves_and_exits() {
    check_sigterm("cuda");
}

#[test]
fn oracle_a_run_resumes_on_any_mesh_but_only_with_its_own_data() {
    let model = Scratch::with_rows(10);
    let flags = RUN.replace("--ranks 2", "--resume");
    let train = |more: &str| model.train(&format!("{flags} {more}"));
    let whole = column(&records(&mut train("--out whole --steps 8")), "loss");
    let mut found = Vec::new();
    for (mesh, steps) in [("fsdp=2,tp=2", 2), ("dp=3", 4), ("tp=3", 6)] {
        found.extend(records(&mut train(&format!("--out moved --mesh {mesh} --steps {steps}"))));
    }
    #[cfg(feature = "mpi")]
    let launcher = crate::support::mpirun(2, command_line());
    #[cfg(not(feature = "mpi"))]
    let launcher = Command::new(command_line());
    found.extend(records(&mut model.train_with(launcher, "cpu", &format!("{flags} --out moved --steps 8"))));
    assert_near(&column(&found, "loss"), &whole, 1e-4);

    assert_refused(&mut train("--out moved --steps 7"), "is past the run's 7 steps");
    assert_refused(&mut train("--out moved --steps 9 --seed 1"), "another --seed: 0 before, 1 now");
    assert_refused(&mut train("--out moved --steps 9 --seq-len 3"), "another --data and --seq-len");
    assert!(stderr_of(train("--out moved --steps 9 --clip 2")).contains("--clip: 1 before, 2 now"));
}

#[test]
fn oracle_a_full_disk_or_damage_leaves_the_last_good_checkpoint_usable() {
    let model = Scratch::with_rows(10);
    let train = |flags: &str| model.train(&format!("{RUN} --resume {flags}"));
    records(&mut train("--out whole --steps 6"));
    records(&mut train("--out run --steps 4 --save-every 2"));
    let before = listing(&model.file("run"));

    let mut cramped = train("--out run --steps 6 --keep 1");
    // SAFETY: both calls may be made after a fork.
    unsafe {
        cramped.pre_exec(|| {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 20_000, rlim_max: 20_000 });
            Ok(())
        })
    };
    assert_refused(cramped.stdout(Stdio::null()), "cannot save run/checkpoint-6: File too large");
    assert_eq!(listing(&model.file("run")), before);

    let mut bytes = fs::read(model.file("run/checkpoint-4/rank-00001.safetensors")).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    model.write("run/checkpoint-4/rank-00001.safetensors", bytes);
    let cause = "its checksum does not match. To resume from step 2, remove run/checkpoint-4";
    assert_refused(&mut train("--out run --steps 6"), cause);
    fs::remove_dir_all(model.file("run/checkpoint-4")).unwrap();
    assert_eq!(records(&mut train("--out run --steps 6")).len(), 4);
    assert!(outcome(&model, "run") == outcome(&model, "whole"));
}
