//! Runs that are cut short, and go on.

use std::{os::unix::process::CommandExt, thread, time::Duration};

use super::{
    output::listing,
    stopping::{await_steps, send, start},
    *,
};

/// Everything that has a state of its own.
const RUN: &str = "--data data.jsonl --batch 3 --shuffle --dropout 0.2 --lr 0.003 --warmup-steps 3 --ranks 2";

/// The losses in a run's metrics, and the bytes of its model.
fn outcome(model: &Scratch, out: &str) -> (Vec<f64>, Vec<u8>) {
    let metrics = fs::read_to_string(model.file(out).join("metrics.jsonl")).unwrap();
    let metrics: Vec<Value> = metrics.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    (column(&metrics, "loss"), fs::read(model.file(out).join("model.safetensors")).unwrap())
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
    send(&child, libc::SIGTERM);
    let output = child.wait_with_output().unwrap();
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stderr).contains("stopped by SIGTERM"),
        "{output:?}"
    );
    let [saved, _tokens, _events, _curve, _metrics] = &listing(&model.file("stopped"))[..] else {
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
fn oracle_a_resumed_run_keeps_the_settings_that_it_is_not_given() {
    let model = Scratch::with_rows(10);
    let flags = "--data data.jsonl --no-shuffle --batch 3 --seq-len 4 --seed 5 --optimizer sgd --momentum 0.5 --lr 0.1 \
                 --weight-decay 0.01 --freeze norm.weight --freeze o_proj.weight --dropout 0.1 --dtype bf16";
    records(&mut model.train(&format!("{flags} --out whole --steps 5")));
    records(&mut model.train(&format!("{flags} --out run --steps 2")));
    assert!(!stderr_of(model.train("--data data.jsonl --out run --steps 5 --resume")).contains("before,"));
    assert!(outcome(&model, "run") == outcome(&model, "whole"));

    let resume = |flags: &str| model.train(&format!("--data data.jsonl --out run --resume {flags}"));
    assert_refused(&mut resume("--steps 6 --shuffle"), "another --shuffle: false before, true now");
    assert_refused(&mut resume("--steps 6 --optimizer adamw"), "another --optimizer: sgd before");
    let said = stderr_of(resume("--steps 6 --schedule cosine --min-lr 0.01"));
    assert!(said.contains("--steps: 5 before, 6 now"), "{said}");
    assert_eq!(column(&records(&mut resume("--steps 7 --schedule constant")), "lr"), [0.1]);
}

#[test]
fn oracle_a_run_does_not_resume_as_another_model() {
    let model = Scratch::with_rows(2);
    model.configure("tie_word_embeddings", false);
    records(&mut model.train("--data data.jsonl --out run --steps 1"));
    let original = fs::read(model.file("config.json")).unwrap();
    for (field, value, cause) in [
        ("hidden_act", json!("relu"), "`activation: Silu` before, `activation: Relu` now"),
        ("rope_theta", json!(123.0), "`theta: 123.0` now"),
        ("rms_norm_eps", json!(0.5), "`epsilon: 0.5` now"),
        ("tie_word_embeddings", json!(true), "another tie_word_embeddings: false before, true now"),
    ] {
        model.configure(field, value);
        assert_refused(&mut model.train("--data data.jsonl --out run --steps 2 --resume"), cause);
        model.write("config.json", &original);
    }
}

#[test]
fn oracle_another_batch_still_ends_with_the_pass() {
    let model = Scratch::with_rows(20);
    for (batch, steps) in [(4, 3), (1, 10)] {
        let train = |flags: &str| model.train(&format!("--data data.jsonl --out run-{batch} {flags}"));
        records(&mut train("--batch 2 --steps 5"));
        assert_eq!(records(&mut train(&format!("--batch {batch} --resume"))).len(), steps);
        assert!(records(&mut train("--resume")).is_empty());
        records(&mut train("--resume --steps 20"));
        assert_refused(&mut train("--resume"), "is past one pass over the data");
    }
}

#[test]
fn oracle_only_damage_gets_the_advice_to_remove_a_checkpoint() {
    let model = Scratch::with_rows(2);
    let train = |flags: &str| model.train(&format!("--data data.jsonl --out run --resume {flags}"));
    records(&mut train("--optimizer sgd --steps 2 --save-every 1"));
    let advice = |flags: &str| {
        let output = train(flags).output().unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap().contains("remove")
    };
    // The checkpoint has no velocities, and loading it fails.
    assert!(!advice("--steps 3 --momentum 0.5"));
    let manifest = fs::read_to_string(model.file("run/checkpoint-2/checkpoint.json")).unwrap();
    let newer = manifest.replacen("\"shardstep_checkpoint\": ", "\"shardstep_checkpoint\": 9", 1);
    for (text, is_damaged) in [(&*newer, false), (&manifest[..40], true)] {
        model.write("run/checkpoint-2/checkpoint.json", text);
        assert_eq!(advice("--steps 3"), is_damaged);
    }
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
