//! What a run must not remove or replace.

use std::{collections::BTreeMap, os::unix::fs::symlink, path::Path};

use super::{
    output::listing,
    stopping::{await_steps, start},
    *,
};

/// The bytes of every file in and below `folder`.
fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entry = |name: String| match folder.join(name) {
        path if path.is_dir() => files(&path),
        path => [(path.clone(), fs::read(path).unwrap())].into(),
    };
    listing(folder).into_iter().flat_map(entry).collect()
}

/// Checks that `command` fails with `cause` in its error, whatever it printed before.
#[track_caller]
fn assert_ends_with(mut command: Command, cause: &str) {
    assert_refused(command.stdout(Stdio::null()), cause);
}

#[test]
fn oracle_files_that_no_run_wrote_stay() {
    let model = Scratch::with_rows(2);
    let train = |flags: &str| model.train(&format!("--data data.jsonl --out run --steps 2 {flags}"));
    let weights = fs::read(model.file("model.safetensors")).unwrap();
    for (name, bytes) in [
        ("config.json", &b"{\"my\": \"app\"}"[..]),
        ("tokenizer.json", b"{}"),
        ("metrics.jsonl", b"{\"step\":1,\"accuracy\":0.9}"),
        ("metrics.jsonl", b"epoch 1\n"),
        ("loss.svg", b"<svg/>"),
        ("model.safetensors", &weights),
        ("checkpoint-2/model.safetensors", &weights),
    ] {
        let path = model.file("run").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        for flag in ["", "--resume", "--overwrite"] {
            assert_refused(&mut train(flag), "was not written by `shardstep train`");
            assert!(files(&model.file("run")) == [(path.clone(), bytes.into())].into(), "{name} {flag}");
        }
        fs::remove_dir_all(model.file("run")).unwrap();
    }

    records(&mut train(""));
    fs::create_dir(model.file("run/checkpoint-500")).unwrap();
    let others = ["run/vocab.json", "run/checkpoint-500/optimizer.pt"];
    others.iter().for_each(|name| model.write(name, "mine"));
    for flags in ["--overwrite --keep 1", "--overwrite", "--resume --keep 1"] {
        records(&mut train(flags));
        assert!(others.iter().all(|name| fs::read(model.file(name)).unwrap() == b"mine"), "{flags}");
    }
    model.write("run/checkpoint-2/scores.txt", "mine");
    assert_refused(&mut train("--overwrite"), "run/checkpoint-2/scores.txt was not written");
    records(&mut model.train("--data data.jsonl --out run --steps 3 --resume --keep 1"));
    assert!(model.file("run/checkpoint-2/scores.txt").exists());
}

#[test]
fn oracle_a_run_never_removes_its_inputs() {
    let model = Scratch::with_rows(2);
    records(&mut model.train("--data data.jsonl --out run --steps 2"));
    symlink("run/checkpoint-2", model.file("link")).unwrap();
    fs::create_dir(model.file("linked")).unwrap();
    for name in ["config.json", "model.safetensors"] {
        symlink(model.file("run").join(name), model.file("linked").join(name)).unwrap();
    }
    let before = files(&model.file("run"));
    for (inputs, cause) in [
        ("--model run/checkpoint-2 --data data.jsonl", "--model is read from run/checkpoint-2"),
        ("--model link --data data.jsonl", "--model is read from run/checkpoint-2"),
        ("--model linked --data data.jsonl", "--model is read from run/config.json"),
        ("--model . --data run/../run/metrics.jsonl", "--data is read from run/metrics.jsonl"),
        ("--model . --data data.jsonl --validation run/loss.svg", "--validation is read from run/loss.svg"),
    ] {
        for flag in ["--overwrite", "--resume"] {
            assert_refused(&mut model.command(&format!("train {inputs} --out run {flag}")), cause);
        }
    }
    assert!(files(&model.file("run")) == before);
}

#[test]
fn oracle_no_output_flag_overwrites_an_input() {
    let model = Scratch::with_rows(2);
    records(&mut model.train("--data data.jsonl --out run --steps 2"));
    let snapshot = model.file("hub/models--a--b/snapshots/1");
    fs::create_dir_all(&snapshot).unwrap();
    fs::write(snapshot.join("config.json"), "{}").unwrap();
    ["text", "hashes", "links"].iter().for_each(|name| model.write(name, "w1 w2 w3"));
    symlink("text", model.file("soft")).unwrap();
    fs::hard_link(model.file("text"), model.file("hard")).unwrap();
    let before = files(model.path());
    let (train, generate) = ("train --model . --data data.jsonl", "generate --model . --prompt w1");
    for (arguments, owner) in [
        (format!("{train} --trace ./run/../data.jsonl"), "--data"),
        (format!("{train} --validation text --record-hashes soft"), "--validation"),
        (format!("{train} --trace model.safetensors"), "--model"),
        (format!("{train} --out run --resume --trace run/metrics.jsonl"), "--out"),
        (format!("{train} --out run --resume --trace run/checkpoint-2/rank-00000.safetensors"), "--out"),
        (format!("{generate} --prompt-file soft --trace hard"), "--prompt-file"),
        (format!("{generate} --record-hashes tokenizer.json"), "--model"),
        (format!("{generate} --trace generation_config.json"), "--model"),
        (format!("{generate} --compare-hashes hashes --trace hashes"), "--compare-hashes"),
        (format!("{generate} --trace new --record-hashes ./new"), "--"),
        ("generate --model . --trace text".into(), "standard input"),
        ("generate --model run/checkpoint-2 --trace run/checkpoint-2/checkpoint.json".into(), "--model"),
        ("explain --model . --html config.json".into(), "--model"),
        ("explain --model . --links links --html links".into(), "--links"),
        ("explain --model a/b --html hub/models--a--b/snapshots/1/config.json".into(), "--model"),
    ] {
        let mut command = model.command(&arguments);
        command.env("HF_HUB_CACHE", model.file("hub")).env("HF_HUB_OFFLINE", "1");
        command.stdin(fs::File::open(model.file("text")).unwrap());
        assert_refused(&mut command, &format!("the file of {owner}"));
    }
    assert!(files(model.path()) == before);
    for _ in 0..2 {
        records(&mut model.train("--data data.jsonl --out run --overwrite --trace run/trace.json"));
    }
}

fn check_divergence(device: &str) {
    let model = Scratch::with_rows(10);
    let train = |flags: &str| {
        let flags = format!("--data data.jsonl --batch 2 --ranks 2 --out run --keep 1 {flags}");
        model.train_with(Command::new(command_line()), device, &flags)
    };
    records(&mut train("--steps 4"));
    let kept = || {
        let mut kept = files(&model.file("run"));
        let logs = ["metrics.jsonl", "loss.svg", "events.out.tfevents.shardstep"];
        kept.retain(|path, _| !logs.iter().any(|log| path.ends_with(log)));
        kept
    };
    let before = kept();
    // The first rate leaves the loss finite, and the last steps are the only ones to show the harm.
    for flags in
        ["--lr 100 --steps 1000000", "--lr 3e4 --steps 1000000", "--lr 1e30 --steps 7", "--lr 3e4 --steps 5"]
    {
        let cause = "run/checkpoint-4 is the last good checkpoint";
        assert_ends_with(train(&format!("--resume --save-every 1 {flags}")), cause);
        assert!(kept() == before, "{flags}");
    }
    for flags in ["--steps 1", "--steps 40 --save-every 1"] {
        assert_ends_with(train(&format!("--overwrite --lr 3e4 {flags}")), "the run has diverged");
        assert!(kept() == before, "{flags}");
    }
    assert_eq!(records(&mut train("--resume --steps 6")).len(), 2);
}

#[test]
fn oracle_a_run_that_diverges_fails_and_keeps_what_was_good() {
    check_divergence("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn oracle_gpu_a_run_that_diverges_fails_and_keeps_what_was_good() {
    check_divergence("cuda");
}

#[test]
fn oracle_a_bad_batch_is_no_divergence_and_a_bad_start_removes_nothing() {
    let model = Scratch::new();
    model.write("data.jsonl", json_lines([[1, 2, 3], [7, 2, 3]].map(|row| json!({"input_ids": row}))));
    model.write("bad.jsonl", json!({"input_ids": [7, 2, 3]}).to_string());
    let mut bytes = fs::read(model.file("model.safetensors")).unwrap();
    let (header, metadata) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let table = 8 + header + metadata.info("model.embed_tokens.weight").unwrap().data_offsets.0;
    bytes[table + 7 * 4 * model.size("hidden_size")..][..4].fill(0xff);
    model.write("model.safetensors", bytes);
    model.configure("tie_word_embeddings", false);

    let steps = records(&mut model.train("--data data.jsonl --no-shuffle --batch 1 --steps 30 --out run"));
    assert!(steps.iter().enumerate().all(|(at, step)| step["skipped"] == (at % 2 == 1)), "{steps:?}");
    let before = files(&model.file("run"));
    assert!(before.contains_key(&model.file("run/model.safetensors")));
    assert_ends_with(model.train("--data bad.jsonl --out run --overwrite"), "No step went well");
    assert!(files(&model.file("run")) == before);
}

#[test]
fn oracle_a_run_whose_folder_is_replaced_leaves_the_new_one_alone() {
    let model = Scratch::with_rows(2);
    let mut child = start(model.train("--data data.jsonl --steps 1000000000 --out run"));
    await_steps(&mut child, 1);
    fs::rename(model.file("run"), model.file("old")).unwrap();
    fs::create_dir(model.file("run")).unwrap();
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && said.contains("run was removed or replaced during the run"),
        "{said}"
    );
    assert!(listing(&model.file("run")).is_empty());
}
