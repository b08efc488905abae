//! The command line's JSON has every field that `tests/public-json.txt` promises. It may have more.

use std::{collections::HashMap, fs, process::Command};

use serde_json::Value;

use super::Scratch;
use crate::support::command_line;

const PROMISES: &str = include_str!("../../public-json.txt");

/// The lines of JSON from each source, by the name that the promises give it.
fn outputs() -> HashMap<&'static str, Vec<Value>> {
    let model = Scratch::new();
    model.write("data.jsonl", r#"{"input_ids": [1, 2, 3, 4]}"#);
    let run = |arguments: &str| {
        let mut command = Command::new(command_line());
        command.args(arguments.split(' ')).current_dir(model.path()).env("CUDA_VISIBLE_DEVICES", "");
        let output = command.output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{arguments}: {err}");
        (out, err)
    };
    let (answers, notes) =
        run("generate --model . --prompt w1 --max-new-tokens 4 --ignore-eos --logprobs 1 --json --stats");
    let (steps, _) =
        run("train --model . --data data.jsonl --validation data.jsonl --batch 1 --out run --json");
    let plans = ["--mesh dp=2,tp=2", "--work train --mesh pp=2,tp=2", "--mesh auto --ranks 2"]
        .map(|flags| run(&format!("explain --model . --batch 2 --json {flags}")).0);
    let texts = [
        ("generate --json", answers),
        ("generate --stats", notes.lines().last().unwrap().to_owned()),
        ("train --json", steps),
        ("metrics.jsonl", fs::read_to_string(model.path().join("run/metrics.jsonl")).unwrap()),
        ("eval --json", run("eval --model . --data data.jsonl --json").0),
        ("explain --json", plans.concat()),
        ("doctor --json", run("doctor --json").0),
        ("links", run("links --ranks 2").0),
    ];
    let parse = |line: &str| serde_json::from_str::<Value>(line).expect(line);
    texts.into_iter().map(|(source, text)| (source, text.lines().map(parse).collect())).collect()
}

/// The type of each value at `path`. A null on the way gives none, as a line of its own must allow it.
fn types_at(value: &Value, path: &[&str]) -> Vec<&'static str> {
    let Some((&step, rest)) = path.split_first() else { return vec![type_of(value)] };
    match (value, step) {
        (Value::Null, _) => Vec::new(),
        (Value::Array(items), "[]") => items.iter().flat_map(|item| types_at(item, rest)).collect(),
        (Value::Object(fields), "*") => fields.values().flat_map(|field| types_at(field, rest)).collect(),
        _ => value.get(step).map_or(vec!["missing"], |field| types_at(field, rest)),
    }
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

#[test]
fn oracle_every_promised_field_is_there_with_its_type() {
    let (outputs, mut broken) = (outputs(), Vec::new());
    for promise in PROMISES.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (source, field) = promise.split_once(": ").expect(promise);
        let (path, allowed) = field.split_once(' ').expect(promise);
        let path = path.replace("[]", ".[]");
        let path: Vec<_> = path.split('.').collect();
        let found: Vec<_> = outputs[source].iter().flat_map(|value| types_at(value, &path)).collect();
        let wrong = found.iter().copied().find(|&found| allowed.split('|').all(|allowed| allowed != found));
        if let Some(wrong) = wrong.or(found.is_empty().then_some("never reached")) {
            broken.push(format!("{promise}, but it is {wrong}"));
        }
    }
    assert!(broken.is_empty(), "\n{}", broken.join("\n"));
}
