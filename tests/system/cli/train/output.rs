//! What a run leaves in its folder.

use std::path::Path;

use safetensors::SafeTensors;

use super::*;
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
    let expected =
        "checkpoint-6 checkpoint-7 config.json loss.svg metrics.jsonl model.safetensors tokenizer.json";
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
