//! Losses on answers, against transformers' on every kind of axis, and what surrounds such a run.

use super::*;
use crate::{models::json, support::oracle};

impl Scratch {
    /// A folder with the oracle's `model`, its `adapter` and its data.
    pub(super) fn of_tuning() -> Self {
        let scratch = Scratch(tempfile::tempdir().unwrap());
        output_of(Command::new("cp").arg("-R").arg(oracle().join("tuning/.")).arg(scratch.path()));
        scratch
    }

    pub(super) fn records(&self, arguments: &str) -> Vec<Value> {
        records(&mut self.command(arguments))
    }

    /// What `eval` gives with these `flags`.
    pub(super) fn loss(&self, flags: &str) -> f64 {
        column(&self.records(&format!("eval {flags}")), "loss")[0]
    }
}

pub(super) fn reference() -> Value {
    json(oracle().join("tuning/expected.json"))
}

/// `eval`, and the first step and the validation of `train`, for the oracle's data with this `name`.
fn check_losses(device: &str, name: &str, mesh: &str, savings: &str) {
    let (folder, expected) = (Scratch::of_tuning(), &reference()[name]);
    let run = |arguments: &str| {
        let flags =
            format!("{arguments} --model model --data {name}.jsonl --dtype f32 --device {device} {mesh}");
        records(folder.command(&flags).env_remove("CUDA_VISIBLE_DEVICES")).remove(0)
    };
    let score = run("eval --batch 4");
    let step =
        run(&format!("train --epochs 1 --batch 7 --lr 0 --no-save --validation {name}.jsonl {savings}"));
    assert_eq!([&score["tokens"], &step["tokens"]], [&expected["targets"]; 2], "{mesh}");
    let losses = [&score["loss"], &step["loss"], &step["validation_loss"]].map(|loss| loss.as_f64().unwrap());
    assert_near(&losses, &[expected["loss"].as_f64().unwrap(); 3], 2e-5);
    assert_near(&[score["perplexity"].as_f64().unwrap().ln()], &losses[..1], 1e-9);
}

#[test]
fn oracle_losses_on_answers_are_those_of_transformers() {
    ["chats", "pairs", "documents"].into_iter().for_each(|name| check_losses("cpu", name, "", ""));
    check_losses("cpu", "pairs", "--mesh dp=4 --pack --seq-len 100", "");
    check_losses("cpu", "chats", "--mesh fsdp=2,tp=2", "--micro-batches 2 --recompute");
    check_losses("cpu", "chats", "--mesh pp=2,cp=2", "--lora-rank 2");
    check_losses("cpu", "chats", "--mesh any=2 --memory-limit 2GiB", "");
}

#[test]
#[ignore = "needs a GPU"]
fn oracle_gpu_losses_on_answers_are_those_of_transformers() {
    check_losses("cuda", "chats", "", "--lora-rank 2");
    check_losses("cuda", "pairs", "--ranks 2 --pack --seq-len 100", "--micro-batches 2");
}

#[test]
fn oracle_uneven_rows_train_alike_on_every_mesh() {
    let folder = Scratch::of_tuning();
    let run = |flags: &str| {
        let common = "--model model --data chats.jsonl pairs.jsonl --batch 5 --steps 3 --lr 0.01 --dropout 0.2 --no-save";
        let found = folder.records(&format!("train {common} {flags}"));
        [column(&found, "loss"), column(&found, "grad_norm")].concat()
    };
    let alone = run("");
    for flags in ["--mesh dp=3 --micro-batches 2", "--mesh cp=2,tp=2", "--mesh pp=2 --offload"] {
        assert_near(&run(flags), &alone, 5e-5);
    }
}

#[test]
fn oracle_epochs_take_each_row_so_often_and_the_rate_falls_in_a_line() {
    let folder = Scratch::of_tuning();
    fs::create_dir_all(folder.file("all/more")).unwrap();
    for (from, to) in [
        ("chats.parquet", "all/chats.parquet"),
        ("pairs.jsonl", "all/more/pairs.jsonl"),
        ("README.md", "all/README.md"),
    ] {
        fs::copy(folder.file(from), folder.file(to)).unwrap();
    }
    let found = folder.records(
        "train --model model --data all --epochs 2 --batch 7 --schedule linear --lr 0.004 --no-save",
    );
    let targets: f64 =
        ["chats", "pairs"].iter().map(|name| reference()[name]["targets"].as_f64().unwrap()).sum();
    assert_eq!(column(&found, "tokens").iter().sum::<f64>(), 2.0 * targets);
    assert_near(&column(&found, "lr"), &[0.004, 0.003, 0.002, 0.001], 1e-12);

    let ids = reference()["chats"]["ids"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row.as_array().unwrap().len() - 1)
        .sum::<usize>();
    assert_eq!(folder.records("eval --model model --data chats.jsonl --loss-on all")[0]["tokens"], ids);
    let notes = stderr_of(folder.command("eval --model model --data chats.jsonl --seq-len 60"));
    assert!(notes.contains("are longer than --seq-len 60"), "{notes}");
}

#[test]
fn oracle_a_resumed_run_keeps_its_tokens_and_its_events() {
    let folder = Scratch::of_tuning();
    let flags = "train --model model --data chats.jsonl --validation pairs.jsonl --batch 2 --out run --resume --steps";
    assert!(!stderr_of(folder.command(&format!("{flags} 2"))).contains("tokens come from"));
    assert_eq!(stderr_of(folder.command(&format!("{flags} 3"))).matches("tokens come from").count(), 2);
    // Step 3 is done again, from tokens that are made again.
    fs::remove_dir_all(folder.file("run/checkpoint-3")).unwrap();
    folder.write("run/data.tokens", &fs::read(folder.file("run/data.tokens")).unwrap()[..900]);
    let loss = column(&folder.records(&format!("{flags} 3")), "loss")[0] as f32;
    let events = fs::read(folder.file("run/events.out.tfevents.shardstep")).unwrap();
    let count = |part: &[u8]| events.windows(part.len()).filter(|own| *own == part).count();
    assert_eq!(
        [count(b"train/loss"), count(&[&b"train/loss\x15"[..], &loss.to_le_bytes()].concat())],
        [3, 1]
    );
    folder.write("chats.jsonl", fs::read(folder.file("pairs.jsonl")).unwrap());
    assert_refused(&mut folder.command(&format!("{flags} 4")), "cannot go on with another --data");
}

#[test]
fn oracle_another_tokenizer_brings_its_template_and_its_end() {
    let folder = Scratch::of_tuning();
    fs::create_dir(folder.file("chat")).unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::rename(folder.file("model").join(name), folder.file("chat").join(name)).unwrap();
    }
    let mut config = json(folder.file("model/config.json"));
    config["eos_token_id"] = 0.into();
    folder.write("model/config.json", config.to_string());
    assert_refused(&mut folder.command("eval --model model --data chats.jsonl"), "give --tokenizer");
    for (out, more) in [("whole", ""), ("low", "--lora-rank 1")] {
        folder.records(&format!(
            "train --model model --tokenizer chat --data chats.jsonl --lr 0 --out {out} {more}"
        ));
        let loss = folder.loss(&format!("--model {out} --data chats.jsonl"));
        assert_near(&[loss], &[reference()["chats"]["loss"].as_f64().unwrap()], 2e-5);
        assert_eq!(json(folder.file(out).join("generation_config.json"))["eos_token_id"], json!([0, 1]));
    }
}
