//! What the command prints, for each way to give prompts.

use std::{
    fs::{self, File},
    process::Command,
};

use serde_json::{Value, json};

use super::{Scratch, assert_refused, generate, launchers, list, new_ids, records, with, words};
use crate::{
    models::{greedy_cases, json, made_checkpoint, tiny},
    support::{command_line, output_of},
};

#[test]
fn oracle_prompts_of_all_kinds_are_answered_once_and_in_order() {
    let (model, (prompts, answers)) = (Scratch::new(), greedy_cases(&tiny("llama")));
    model.write("prompts.txt", format!("{}\r\n\r\n", words(&prompts[0])));
    let record = |i: usize| json!({"prompt_ids": prompts[i], "ids": answers[i], "text": words(&answers[i]), "finish_reason": "length"});
    for launcher in launchers() {
        let mut command = launcher();
        command.args(["--device", "cpu", "--max-new-tokens", &answers[0].len().to_string()]);
        command.arg("--model").arg(model.path()).args(["--prompt-ids", &list(&prompts[2])]);
        command.arg("--prompt-file").arg(model.path().join("prompts.txt"));
        command.args(["--prompt", &words(&prompts[1]), "--prompt-file", "-"]);
        command.stdin(File::open(model.path().join("prompts.txt")).unwrap());
        assert_eq!(records(&mut command), [2, 0, 1, 0].map(record));
    }
}

#[test]
fn oracle_plain_output_is_text_or_else_ids() {
    let (model, (prompts, answers)) = (Scratch::new(), greedy_cases(&tiny("llama")));
    model.write("prompts.txt", format!("{}\n{}", words(&prompts[0]), words(&prompts[1])));
    let stdin = File::open(model.path().join("prompts.txt")).unwrap();
    let text = output_of(generate(model.path()).args(["--max-new-tokens", "3"]).stdin(stdin));
    assert_eq!(text, format!("[1] {}\n[2] {}\n", words(&answers[0][..3]), words(&answers[1][..3])));
    let text = output_of(generate(tiny("llama")).args([
        "--max-new-tokens",
        "3",
        "--prompt-ids",
        &list(&prompts[0]),
    ]));
    assert_eq!(text, list(&answers[0][..3]) + "\n");
}

#[test]
fn oracle_a_full_disk_is_reported_and_a_reader_that_left_is_not() {
    let command = || with(generate(tiny("llama")), ["--ranks", "2", "--prompt-ids", "1"]);
    assert_refused(command().stdout(File::create("/dev/full").unwrap()), "cannot write to standard output");
    let closed = std::io::pipe().unwrap().1;
    let output = command().stdout(closed).output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(1), &b""[..]));
}

#[test]
fn oracle_text_stops_at_its_end_unless_told_not_to() {
    let (model, (prompts, answers)) = (Scratch::new(), greedy_cases(&tiny("llama")));
    let answer = &answers[0];
    let stop = answer.iter().position(|&id| id == answer[2]).unwrap();
    model.write("generation_config.json", json!({"eos_token_id": [answer[stop]]}).to_string());
    let mut command = generate(model.path());
    command.args(["--prompt-ids", &list(&prompts[0]), "--max-new-tokens", &answer.len().to_string()]);
    assert_eq!(output_of(&mut command), words(&answer[..stop]) + "\n");
    assert_eq!(new_ids(command.arg("--ignore-eos")), answers[..1]);
}

#[test]
fn oracle_chat_wraps_the_prompt_in_the_template() {
    let model = Scratch::new();
    let template = "{{ bos_token }} {{ messages[0].content }}{% if add_generation_prompt %} w3{% endif %}";
    model.write("tokenizer_config.json", json!({"bos_token": "w1", "chat_template": template}).to_string());
    let found = records(generate(model.path()).args(["--chat", "--prompt", "w2", "--max-new-tokens", "1"]));
    assert_eq!(found[0]["prompt_ids"], json!([1, 2, 3]));
}

#[test]
fn oracle_sampling_follows_its_flags() {
    let (prompts, answers) = greedy_cases(&tiny("llama"));
    let sample = |flags: &str| {
        let mut command = generate(tiny("llama"));
        command.args(["--prompt-ids", &list(&prompts[0]), "--max-new-tokens", "8"]);
        new_ids(command.args(flags.split(' '))).concat()
    };
    let first = sample("--temperature 2 --seed 1");
    assert_eq!(first, sample("--temperature 2 --seed 1 --ranks 2"));
    assert_ne!(first, sample("--temperature 2 --seed 2"));
    assert_eq!(sample("--temperature 2 --seed 1 --top-p 0.000001"), answers[0][..8]);
}

/// The line of `--stats` after `new` tokens that follow a prompt of `length`.
fn stats(command: &mut Command, length: u32, new: usize) -> Value {
    let prompt = list(&(0..length).collect::<Vec<_>>());
    command.args(["--stats", "--ignore-eos", "--prompt-ids", &prompt, "--max-new-tokens", &new.to_string()]);
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stderr}");
    serde_json::from_str(stderr.lines().last().unwrap()).unwrap()
}

/// The elements that the cache needs for each token.
fn cache_width(config: &Value) -> u64 {
    let sizes =
        ["num_hidden_layers", "num_key_value_heads", "head_dim"].map(|field| config[field].as_u64().unwrap());
    2 * sizes.iter().product::<u64>()
}

#[test]
fn oracle_stats_count_steps_and_bytes() {
    let folder = tiny("llama_bf16");
    let stats = stats(&mut generate(&folder), 5, 10);
    assert_eq!(stats["decode_tokens"], 8);
    assert_eq!(
        stats["weight_bytes"],
        json(folder.join("model.safetensors.index.json"))["metadata"]["total_size"]
    );
    // The tokens take one page of 16, and padding another.
    assert_eq!(stats["cache_bytes"], cache_width(&json(folder.join("config.json"))) * 2 * 16 * 2);
    for field in ["decode_tokens_per_second", "first_step_seconds", "peak_bytes"] {
        assert!(stats[field].as_f64().unwrap() > 0.0, "{stats}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_memory_is_within_a_tenth_of_weights_and_cache() {
    let folder = made_checkpoint("llama-1b");
    let weights = fs::metadata(folder.join("model.safetensors")).unwrap().len();
    for length in [32, 4000] {
        let mut command = Command::new(command_line());
        let stats =
            stats(command.args(["generate", "--device", "cuda", "--model"]).arg(&folder), length, 128);
        let cache = cache_width(&json(folder.join("config.json"))) * u64::from(length + 128) * 2;
        let peak = stats["peak_bytes"].as_u64().unwrap();
        assert!((weights..=(weights + cache) * 11 / 10).contains(&peak), "{stats}");
    }
}
