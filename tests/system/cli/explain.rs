//! `explain`, `links`, and generating within a memory limit.

use std::{fs, process::Command};

use serde_json::{Value, json};

use super::{Scratch, assert_refused, generate, launchers, list, new_ids, with};
use crate::{
    models::{greedy_cases, tiny},
    support::{command_line, output_of},
};

/// `explain` on a folder that has nothing but the config of a Llama of eight layers.
fn explain<const N: usize>(folder: &tempfile::TempDir, flags: [&str; N]) -> Command {
    let config = json!({
        "model_type": "llama", "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672,
        "num_hidden_layers": 8, "num_attention_heads": 64, "num_key_value_heads": 8, "torch_dtype": "bfloat16",
    });
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let mut command = with(Command::new(command_line()), ["explain", "--model", "."]);
    command.current_dir(folder.path()).args(flags);
    command
}

#[test]
fn a_large_mesh_is_explained_from_a_config_in_each_form() {
    let folder = tempfile::tempdir().unwrap();
    let run =
        |form| output_of(&mut explain(&folder, ["--mesh=dp=*,tp=8", "--ranks=1024", "--batch=256", form]));
    let plan: Value = serde_json::from_str(&run("--json")).unwrap();
    let collectives = plan["collectives"].as_array().unwrap();
    assert_eq!((collectives.len(), &plan["mesh"][0]["size"]), (2 * 8 + 1, &json!(128)));
    for collective in collectives {
        assert_eq!((&collective["kind"], &collective["axes"]), (&json!("all-reduce"), &json!(["tp"])));
        assert!(collective["source"].as_str().unwrap().starts_with("models/src/"));
        assert!(collective["runner_up"]["extra_seconds"].is_number(), "{collective}");
    }
    let weights =
        plan["inputs"].as_array().unwrap().iter().map(|input| input["shard_bytes"].as_u64().unwrap());
    assert_eq!(plan["memory"]["arguments"], weights.sum::<u64>());

    let text = run("--html=plan.html");
    assert!(
        text.contains("all-reduce over tp: 16384*tokens bytes 8 times, in layers.* at models/src/decoder/")
            && text.contains("  runner-up: "),
        "{text}"
    );
    let page = fs::read_to_string(folder.path().join("plan.html")).unwrap();
    assert!(page.contains("<svg") && page.contains("all-reduce over tp"));
    assert!(["<script", "<link", "src=", "href=", "url("].iter().all(|outside| !page.contains(outside)));
    assert!(
        output_of(&mut explain(&folder, ["--mesh=dp=2"]))
            .contains("warning: the input model.model.embed_tokens.weight")
    );
}

#[test]
fn a_pipeline_is_explained_with_its_schedule_and_its_stages() {
    let folder = tempfile::tempdir().unwrap();
    let text =
        output_of(&mut explain(&folder, ["--work=train", "--mesh=pp=2,tp=2", "--interleave=2", "--offload"]));
    for part in [
        "pipeline along pp: interleaved 1F1B, micro-batches 8, bubble ",
        "\nstage 1: state.model.",
        "\n  runs F0.0",
        " on the host",
    ] {
        assert!(text.contains(part), "{part:?} is not in {text}");
    }
    assert!(output_of(&mut explain(&folder, ["--mesh=pp=2"])).contains("forward only, bubble 50.0%"));
}

#[test]
fn oracle_generate_runs_on_a_pipeline() {
    for (launcher, model) in launchers().into_iter().zip(["gpt2", "mixtral"]) {
        let (prompts, answers) = greedy_cases(&tiny(model));
        let mut command = with(
            launcher(),
            ["--mesh=pp=2", "--device=cpu", "--max-new-tokens=4", "--prompt-ids", &list(&prompts[0])],
        );
        assert_eq!(new_ids(command.arg("--model").arg(tiny(model))), [&answers[0][..4]]);
    }
}

#[test]
fn what_cannot_be_explained_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    for (flag, cause) in [
        ("--memory-limit=1MiB", "the smallest limit that would fit is"),
        ("--memory-limit=lots", "a size such as"),
        ("--mesh=cp=2", "the axis `cp`"),
        ("--mesh=pp=512", "needs 512 chunks"),
        ("--recompute", "--recompute needs --work train"),
        ("--seq-len=9999", "context of 2048"),
        ("--links=nowhere", "cannot read links from nowhere"),
        ("--html=no/folder.html", "cannot write no/folder.html"),
    ] {
        assert_refused(&mut explain(&folder, [flag]), cause);
    }
}

#[test]
fn oracle_measured_links_serve_generate_and_explain() {
    let model = Scratch::new();
    let path = model.path().join("links.json");
    let printed = output_of(
        with(Command::new(command_line()), ["links", "--ranks=2", "--device=cpu", "--out"]).arg(&path),
    );
    assert_eq!(printed, fs::read_to_string(&path).unwrap());
    let (prompts, answers) = greedy_cases(&tiny("llama"));
    let mut command =
        with(generate(model.path()), ["--ranks=2", "--max-new-tokens=3", "--prompt-ids", &list(&prompts[0])]);
    assert_eq!(new_ids(command.arg("--links").arg(&path)), [&answers[0][..3]]);
    let mut command = with(Command::new(command_line()), ["explain", "--ranks=64", "--json", "--model"]);
    let plan: Value =
        serde_json::from_str(&output_of(command.arg(model.path()).arg("--links").arg(&path))).unwrap();
    assert_ne!(plan["mesh"][0]["latency_seconds"], 25e-6);
}

/// Asks for the smallest limit, and generates within it.
fn check_smallest_limit(launcher: fn() -> Command, model: &str, device: &str) {
    let (prompts, answers) = greedy_cases(&tiny(model));
    let run = |limit: &str| {
        let mut command = with(
            launcher(),
            ["--mesh=any=2", "--device", device, "--memory-limit", limit, "--json", "--stats"],
        );
        command.args(["--max-new-tokens", &answers[0].len().to_string(), "--model"]).arg(tiny(model));
        command.args(prompts.iter().map(|prompt| format!("--prompt-ids={}", list(prompt))));
        command.output().unwrap()
    };
    let refusal = String::from_utf8(run("1").stderr).unwrap();
    let least = refusal.split("would fit is ").nth(1).expect(&refusal).split(' ').next().unwrap();
    let output = run(least);
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    let found = out.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["ids"].clone());
    assert_eq!(Value::from_iter(found), json!(answers), "{err}");
    let stats: Value = serde_json::from_str(err.lines().last().unwrap()).unwrap();
    let stored = fs::metadata(tiny(model).join("model.safetensors")).unwrap().len();
    assert!(stats["weight_bytes"].as_u64().unwrap() < stored * 6 / 10, "{stats}");
}

#[test]
fn oracle_generate_runs_the_plan_that_a_limit_gives() {
    for (launcher, model) in launchers().into_iter().zip(["llama", "qwen3"]).chain([(launchers()[0], "gpt2")])
    {
        check_smallest_limit(launcher, model, "cpu");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_oracle_generate_runs_the_plan_that_a_limit_gives() {
    check_smallest_limit(launchers()[0], "llama", "cuda");
}
