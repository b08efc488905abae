//! The flags of `generate` that choose tokens and end answers, and its files of JSON Lines.

use serde_json::{Value, json};

use super::{Scratch, assert_refused, generate, launchers, list, new_ids, records, with, words};
use crate::models::{greedy_cases, tiny};

#[test]
fn oracle_a_stop_string_cuts_the_text_and_the_ids() {
    let (model, (prompts, answers)) = (Scratch::new(), greedy_cases(&tiny("llama")));
    let answer = &answers[0];
    let start = answer.windows(3).position(|ids| ids == &answer[2..5]).unwrap();
    let expected = json!({"prompt_ids": prompts[0], "ids": answer[..start + 3], "text": words(&answer[..start]), "finish_reason": "stop"});
    for launcher in launchers() {
        let mut command =
            with(launcher(), ["--device", "cpu", "--stop", "never", "--stop", &words(&answer[2..5])]);
        command.args([
            "--prompt-ids",
            &list(&prompts[0]),
            "--prompt",
            &words(&prompts[0]),
            "--max-running",
            "1",
        ]);
        assert_eq!(records(command.arg("--model").arg(model.path())), [expected.clone(), expected.clone()]);
    }
    assert_refused(generate(tiny("llama")).args(["--prompt-ids", "1", "--stop", "1"]), "--stop needs");
}

#[test]
fn oracle_filters_penalties_and_logprobs_follow_their_flags() {
    let command = |flags: &str| {
        let mut command =
            with(generate(tiny("llama")), ["--prompt-ids", "5,7", "--max-new-tokens", "30", "--ignore-eos"]);
        command.args(flags.split(' '));
        command
    };
    let ids = |flags| new_ids(&mut command(flags)).remove(0);
    let greedy = records(&mut command("--logprobs 2")).remove(0);
    for (place, logprobs) in greedy["logprobs"].as_array().unwrap().iter().enumerate() {
        assert_eq!(logprobs["top"][0], json!({"id": greedy["ids"][place], "logprob": logprobs["logprob"]}));
        assert!(logprobs["top"][1]["logprob"].as_f64().unwrap() <= logprobs["logprob"].as_f64().unwrap());
    }
    assert_eq!(
        [json!(ids("--top-k 1")), json!(ids("--min-p 1"))],
        [greedy["ids"].clone(), greedy["ids"].clone()]
    );
    assert_ne!(json!(ids("--top-k 50")), greedy["ids"]);
    for flags in ["--presence-penalty 100", "--frequency-penalty 100"] {
        assert_eq!(std::collections::BTreeSet::from_iter(ids(flags)).len(), 30, "{flags}");
    }
    assert_eq!(records(&mut command("--max-length 6"))[0]["ids"].as_array().unwrap().len(), 4);
    assert_refused(&mut command("--logprobs 21 --json"), "--logprobs");
    assert_refused(&mut command("--repetition-penalty 0"), "above 0");
    assert_refused(&mut command("--max-length 2"), "prompt 1");
}

#[test]
fn oracle_sample_takes_the_models_settings_unless_flags_differ() {
    let model = Scratch::new();
    let command = |flags: &str| {
        let mut command =
            with(generate(model.path()), ["--prompt", "w5", "--max-new-tokens", "30", "--ignore-eos"]);
        command.args(flags.split(' '));
        command
    };
    let ids = |flags| new_ids(&mut command(flags));
    let configure = |settings: Value| model.write("generation_config.json", settings.to_string());
    assert_refused(&mut command("--sample"), "has no generation_config.json");
    configure(
        json!({"do_sample": true, "temperature": 3, "repetition_penalty": 1.3, "num_beams": 1, "typical_p": 1.0}),
    );
    assert_eq!(ids("--sample"), ids("--temperature 3 --top-k 50 --repetition-penalty 1.3"));
    assert_eq!(ids("--sample --top-k 0 --repetition-penalty 1"), ids("--temperature 3"));
    configure(json!({"temperature": 3}));
    assert_eq!(ids("--sample"), ids("--temperature 0"));
    configure(json!({"do_sample": true, "no_repeat_ngram_size": 3}));
    assert_refused(&mut command("--sample"), "no_repeat_ngram_size is 3, which is not supported");
}

#[test]
fn oracle_json_lines_hold_prompts_or_conversations() {
    let model = Scratch::chatty();
    let command = |rows: &str| {
        model.write("rows", rows);
        let mut command = with(generate(model.path()), ["--max-new-tokens", "1", "--prompt-file"]);
        command.arg(model.path().join("rows"));
        command
    };
    let prompts =
        |mut command| json!(Vec::from_iter(records(&mut command).iter().map(|record| &record["prompt_ids"])));
    let rows = r#"{"id": 1, "prompt": "w10\nw11"}
        {"messages": [{"role": "user", "content": "w12"}], "chat_template_kwargs": {"mood": "w8"}, "prompt": null}
        {"messages": [{"role": "system", "content": "w13"}, {"role": "user", "content": "w14"}]}"#;
    assert_eq!(prompts(command(rows)), json!([[10, 11], [8, 2, 12, 3], [1, 13, 2, 14, 3]]));
    let expected = json!([[1, 9, 2, 10, 11, 3], [8, 1, 9, 2, 12, 3], [1, 13, 2, 14, 3]]);
    assert_eq!(prompts(with(command(rows), ["--system", "w9"])), expected);
    for (row, cause) in [
        (r#"{"prompt": "w1"#, "is not a whole JSON object"),
        (r#"{"text": "w1"}"#, "has neither `prompt` nor `messages`"),
        (r#"{"prompt": "w1", "temperature": 1}"#, "has `temperature`"),
        (r#"{"messages": [{"role": "assistant", "content": "w1"}]}"#, "ends with the assistant's"),
        (r#"{"messages": []}"#, "is empty"),
    ] {
        assert_refused(
            &mut command(&format!("{rows}\n{row}")),
            &format!("line 4 of {}/rows {cause}", model.path().display()),
        );
    }
}
