//! What a run leaves in its folder.

use std::path::Path;

use safetensors::SafeTensors;

use super::{
    stopping::{await_steps, checkpoints, send, start},
    *,
};
use crate::models::{json, reference::dense_models};

pub fn listing(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.collect();
    names.sort();
    names
}

/// The name, shape and bytes of each tensor of a model, without the prefix that a stored name may lack.
fn weights(folder: &Path) -> Vec<(String, Vec<usize>, Vec<u8>)> {
    let bytes = fs::read(folder.join("model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let mut all: Vec<_> = tensors
        .filter(|(name, _)| !name.ends_with(".attn.bias"))
        .map(|(name, view)| {
            (name.trim_start_matches("transformer.").to_owned(), view.shape().into(), view.data().into())
        })
        .collect();
    all.sort();
    all
}

#[test]
fn oracle_a_model_is_exported_with_the_names_and_shapes_that_it_came_with() {
    let scratch = Scratch::with_rows(2);
    for original in dense_models().into_iter().filter(|folder| folder.join("model.safetensors").exists()) {
        for file in ["config.json", "model.safetensors"] {
            scratch.write(file, fs::read(original.join(file)).unwrap());
        }
        records(&mut scratch.train("--data data.jsonl --lr 0 --mesh fsdp=2,tp=2 --out run --overwrite"));
        assert!(weights(&scratch.file("run")) == weights(&original), "{}", original.display());
        assert_eq!(json(scratch.file("run/config.json")), json(original.join("config.json")));
    }
}

#[test]
fn oracle_the_folder_has_the_trained_model_its_metrics_and_the_last_checkpoints() {
    let model = Scratch::with_rows(6);
    let flags = "--data data.jsonl --validation data.jsonl --lr 0.01 --freeze embed_tokens.weight --no-decay norm.weight";
    let steps = records(&mut model.train(&format!("{flags} --steps 7 --save-every 2 --keep 2 --out run")));
    let expected = "checkpoint-6 checkpoint-7 config.json data.tokens events.out.tfevents.shardstep loss.svg \
                    metrics.jsonl model.safetensors tokenizer.json validation.tokens";
    assert_eq!(listing(&model.file("run")).join(" "), expected);
    for (old, new) in weights(model.path()).iter().zip(weights(&model.file("run"))) {
        assert_eq!(*old == new, old.0.contains("embed_tokens"), "{}", old.0);
    }
    let metrics = fs::read_to_string(model.file("run/metrics.jsonl")).unwrap();
    let metrics: Vec<Value> = metrics.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(column(&metrics, "loss"), column(&steps, "loss"));
    assert!(column(&metrics, "tokens_per_second").iter().all(|&speed| speed > 0.0));
    assert_eq!(fs::read_to_string(model.file("run/loss.svg")).unwrap().matches("<polyline").count(), 2);

    let mut again = with(
        Command::new(command_line()),
        ["train", "--data", "data.jsonl", "--batch", "6", "--model", "run"],
    );
    let loss = column(&records(again.current_dir(model.path())), "loss");
    assert_near(&loss, &column(&steps[6..], "validation_loss"), 1e-5);
}

#[test]
fn oracle_a_run_says_what_it_read_and_where_it_saves() {
    let model = Scratch::with_rows(3);
    assert_refused(&mut model.train("--data missing"), "cannot read missing");
    for name in ["runs/run-1", "runs/run-2"] {
        let said = stderr_of(model.train("--data data.jsonl --seq-len 3 --ranks 2"));
        assert!(said.contains("read data.jsonl as JSON Lines: 3 documents, 12 tokens, 4 rows"), "{said}");
        assert!(said.contains(&format!("the run is saved in {name}")), "{said}");
        assert!(model.file(name).join("model.safetensors").exists());
    }
}

/// The weights that `--model source` stands for, read on another mesh than the one that wrote them.
fn weights_of(model: &Scratch, source: &str) -> Vec<(String, Vec<usize>, Vec<u8>)> {
    let flags = format!("--model {source} --data data.jsonl --lr 0 --mesh tp=2 --out copy --overwrite");
    records(&mut model.command(&format!("train {flags}")));
    weights(&model.file("copy"))
}

#[test]
fn oracle_every_checkpoint_is_a_model() {
    for family in ["gpt2", "llama", "mixtral"] {
        let model = Scratch::with_rows(4);
        for file in ["config.json", "model.safetensors"] {
            model.write(file, fs::read(tiny(family).join(file)).unwrap());
        }
        let train = |flags: &str| {
            records(&mut model.train(&format!("--data data.jsonl --lr 0.01 --ranks 2 {flags}")))
        };
        train("--steps 2 --out short");
        train("--steps 3 --save-every 2 --out long");
        assert!(weights_of(&model, "long/checkpoint-2") == weights(&model.file("short")), "{family}");
        for work in ["generate --prompt w1 --max-new-tokens 8 --ranks 2", "explain --ranks 2 --json"] {
            let [saved, exported] = ["long/checkpoint-2", "short"]
                .map(|source| output_of(&mut model.command(&format!("{work} --model {source}"))));
            assert_eq!(saved, exported, "{family}");
        }
    }
}

#[test]
fn oracle_a_run_stands_for_its_latest_weights_with_the_files_that_it_started_with() {
    let model = Scratch::with_rows(4);
    let train = |steps: usize| {
        model.train(&format!("--data data.jsonl --lr 1e-3 --out run --resume --steps {steps}"))
    };
    let [config, tokenizer] =
        ["config.json", "tokenizer.json"].map(|name| fs::read(model.file(name)).unwrap());
    for is_exported in [false, true] {
        let mut child = start(train(1_000_000_000));
        await_steps(&mut child, 2);
        model.configure("hidden_act", "relu");
        model.write("tokenizer.json", "{}");
        send(&child, libc::SIGTERM);
        assert!(child.wait_with_output().unwrap().status.success());
        model.write("config.json", &config);

        let step = *checkpoints(&model).last().unwrap();
        assert_eq!(model.file("run/model.safetensors").exists(), is_exported);
        assert!(weights_of(&model, "run") == weights_of(&model, &format!("run/checkpoint-{step}")));
        records(&mut train(step + 1));
        assert_eq!(json(model.file("run/config.json"))["hidden_act"], "silu");
        assert_eq!(fs::read(model.file("run/tokenizer.json")).unwrap(), tokenizer);
        fs::remove_dir_all(model.file(&format!("run/checkpoint-{}", step + 1))).unwrap();
        assert!(weights_of(&model, "run") == weights(&model.file("run")));
    }
}

#[test]
fn oracle_nothing_is_overwritten_unasked() {
    let model = Scratch::with_rows(2);
    let train = |flags: &str| model.train(&format!("--data data.jsonl --out run {flags}"));
    fs::create_dir(model.file("run")).unwrap();
    model.write("run/notes.txt", "mine");
    records(&mut train("--steps 3"));
    let before = listing(&model.file("run"));
    assert_refused(&mut train("--steps 2"), "run has checkpoint-3 already; give --resume, --overwrite");
    assert_refused(&mut train("--overwrite --validation missing"), "cannot read missing");
    assert_eq!(listing(&model.file("run")), before);

    records(&mut train("--steps 2 --overwrite"));
    assert_eq!(listing(&model.file("run")).join(" "), before.join(" ").replace("-3", "-2"));
    assert_eq!(fs::read_to_string(model.file("run/metrics.jsonl")).unwrap().lines().count(), 2);
    fs::remove_dir_all(model.file("run/checkpoint-2")).unwrap();
    assert_refused(&mut train("--resume"), "run has config.json but no checkpoint");

    let lock = fs::File::open(model.file("run")).unwrap();
    lock.lock().unwrap();
    assert_refused(&mut train("--overwrite"), "another run is writing to run");
}
