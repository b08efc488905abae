//! `--mesh auto`, and the verdict of `explain`.

use std::{fs, process::Command};

use serde_json::{Value, json};

use super::{Scratch, assert_refused, launchers, list, new_ids, records, with};
use crate::{
    models::{greedy_cases, json, tiny},
    support::{command_line, oracle, output_of},
};

/// A folder with only the config of a Llama.
fn llama([layers, width, heads, hidden]: [u64; 4], key_heads: u64) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": "llama", "vocab_size": 131072, "hidden_size": width, "intermediate_size": hidden, "max_position_embeddings": 65536,
        "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": key_heads, "torch_dtype": "bfloat16",
    });
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

fn explain(folder: &tempfile::TempDir, flags: &str) -> Command {
    let mut command = with(Command::new(command_line()), ["explain", "--model", "."]);
    command.current_dir(folder.path()).args(flags.split_whitespace());
    command
}

fn plan(folder: &tempfile::TempDir, flags: &str) -> Value {
    records(&mut explain(folder, flags)).remove(0)
}

fn seconds(plan: &Value) -> f64 {
    plan["seconds"].as_f64().unwrap()
}

#[test]
fn a_large_model_gets_its_verdict_first_and_few_lines() {
    let folder = llama([80, 8192, 64, 28672], 8);
    let text = output_of(&mut explain(&folder, "--work train --mesh pp=8,dp=2,fsdp=8,tp=8 --batch 128"));
    let lines = Vec::from_iter(text.lines());
    assert!(
        lines[0].starts_with("fits: ")
            && lines[1].contains("tokens a second")
            && lines[2].starts_with("memory "),
        "{text}"
    );
    assert!(lines.len() < 100 && !text.contains("warning"), "{text}");
    let text = output_of(&mut explain(&folder, "--ranks 1"));
    assert!(text.starts_with("does not fit: ") && text.contains("\nprefill "), "{text}");
}

#[test]
fn tensor_parallelism_gets_no_warning() {
    let folder = llama([2, 8192, 64, 28672], 8);
    for work in ["train", "prefill"] {
        let own = plan(&folder, &format!("--work {work} --mesh tp=8 --batch 4 --seq-len 4096"));
        assert_eq!(own["warnings"], json!([]), "{work}");
    }
}

#[test]
fn among_many_hosts_no_usual_mesh_beats_the_chosen_one() {
    let folder = llama([8, 8192, 64, 28672], 8);
    let flags = "--work train --batch 128 --seq-len 4096";
    let chosen = plan(&folder, &format!("{flags} --mesh auto --ranks 128"));
    for mesh in ["fsdp=128", "fsdp=128 --recompute", "dp=16,fsdp=8", "fsdp=16,tp=8", "pp=4,dp=8,tp=4"] {
        let other = plan(&folder, &format!("{flags} --mesh {mesh}"));
        assert!(
            other["fits"] == false || seconds(&other) >= seconds(&chosen),
            "{mesh}: {}",
            chosen["candidates"]
        );
    }
}

#[test]
fn the_chosen_mesh_is_the_fastest_that_fits() {
    let folder = llama([4, 4096, 32, 14336], 8);
    let flags = "--work train --batch 16 --seq-len 8192 --gpu a100-40gb";
    let chosen = plan(&folder, &format!("{flags} --mesh Auto --ranks 4 --html plan.html"));
    let candidates = chosen["candidates"].as_array().unwrap();
    assert!(
        candidates.len() >= 5 && candidates.is_sorted_by(|a, b| seconds(a) <= seconds(b)),
        "{candidates:?}"
    );
    assert!(candidates.iter().all(|own| own["memory"].as_u64() <= chosen["gpu"]["memory"].as_u64()));
    let [mesh, settings] = ["mesh", "settings"].map(|field| candidates[0][field].as_str().unwrap());
    assert_eq!(plan(&folder, &format!("{flags} --mesh {mesh} {settings}"))["seconds"], chosen["seconds"]);
    for mesh in ["dp=4", "fsdp=4", "tp=4", "pp=2,fsdp=2", "fsdp=2,tp=2", "fsdp=2,cp=2"] {
        for count in [1, 2, 4] {
            let other = plan(&folder, &format!("{flags} --mesh {mesh} --micro-batches {count}"));
            assert!(
                other["fits"] == false || seconds(&other) >= seconds(&chosen),
                "{mesh} in {count} beats {candidates:?}"
            );
        }
    }
    assert!(fs::read_to_string(folder.path().join("plan.html")).unwrap().contains("<circle"));
}

#[test]
fn that_nothing_fits_is_said_with_what_would() {
    let folder = llama([8, 8192, 64, 28672], 8);
    assert_refused(&mut explain(&folder, "--work train --mesh auto --ranks 1"), "; about 2 ranks would do");
    assert_refused(
        &mut explain(&folder, "--mesh auto --ranks 2 --memory-limit 4GiB"),
        "no mesh fits in 4.0 GiB a rank",
    );
    assert_refused(&mut explain(&folder, "--gpu v200"), "no profile of the GPU `v200`");
}

#[test]
fn oracle_meshes_of_one_host_rank_as_published() {
    let runs = json(oracle().join("clusters/ultrascale.json"));
    let folder = llama([16, 2048, 32, 8192], 32);
    let pair = |row: &Value| {
        let (mesh, count) = (format!("pp={},dp={},tp={}", row[4], row[2], row[3]), &row[7]);
        let own = plan(
            &folder,
            &format!("--work train --mesh {mesh} --batch {} --seq-len 4096 --micro-batches {count}", row[8]),
        );
        [own["tokens_per_second"].as_f64().unwrap(), row[9].as_f64().unwrap()]
    };
    // The others shard their optimizer's state as ZeRO-1 does, which none of our meshes do.
    let is_alike = |row: &&Value| row[0] == "1b" && row[1] == 8 && row[5] == 0;
    let pairs = Vec::from_iter(runs["rows"].as_array().unwrap().iter().filter(is_alike).map(pair));
    let place =
        |own: &[f64; 2], side: usize| pairs.iter().filter(|other| other[side] < own[side]).count() as f64;
    let (squares, count) =
        (pairs.iter().map(|own| (place(own, 0) - place(own, 1)).powi(2)).sum::<f64>(), pairs.len() as f64);
    let correlation = 1.0 - 6.0 * squares / (count * (count * count - 1.0));
    assert!(count > 10.0 && correlation >= 0.7, "{correlation} for {pairs:?}");
}

#[test]
fn oracle_generate_and_train_choose_their_meshes() {
    for (launcher, model) in launchers().into_iter().zip(["llama", "mixtral"]) {
        let (prompts, answers) = greedy_cases(&tiny(model));
        let mut command = with(
            launcher(),
            ["--mesh=auto", "--device=cpu", "--max-new-tokens=4", "--prompt-ids", &list(&prompts[0])],
        );
        assert_eq!(new_ids(command.arg("--model").arg(tiny(model))), [&answers[0][..4]]);
    }
    let model = Scratch::new();
    model.write("data.jsonl", "{\"input_ids\": [1, 2, 3, 4]}\n{\"input_ids\": [4, 7, 3]}");
    let [alone, chosen] = ["--ranks=1", "--ranks=2 --mesh=auto"].map(|flags| {
        let mut command =
            with(Command::new(command_line()), ["train", "--model=.", "--data=data.jsonl", "--device=cpu"]);
        let steps = records(
            command
                .args(["--no-save", "--steps=3", "--batch=2"])
                .args(flags.split(' '))
                .current_dir(model.path()),
        );
        steps[2]["loss"].as_f64().unwrap()
    });
    assert!((alone - chosen).abs() < 1e-4, "{alone} and {chosen}");
}
