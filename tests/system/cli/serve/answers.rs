//! What the server answers.

use std::process::Command;

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, Server, and, streamed};
use crate::{
    cli::{Scratch, generate, list, records, words},
    models::{greedy_cases, tiny},
    support::output_of,
};

#[test]
fn oracle_every_form_of_prompt_gets_the_reference_answer() {
    let (model, (prompts, answers)) = (Scratch::new(), greedy_cases(&tiny("llama")));
    let expected = |count: usize, n: usize| {
        let choices = answers[..count].iter().flat_map(|ids| vec![(words(&ids[..6]), json!("length")); n]);
        (Vec::from_iter(choices), [json!(prompts[..count].concat().len()), json!(6 * count * n)])
    };
    for server in Server::of_two_ranks(&model, "") {
        for (prompt, count, n) in [
            (json!(prompts[0]), 1, 1),
            (json!(words(&prompts[0])), 1, 2),
            (json!(prompts[..2]), 2, 3),
            (json!([words(&prompts[0]), words(&prompts[1])]), 2, 1),
        ] {
            let body = json!({"model": "tiny", "prompt": prompt, "n": n, "max_tokens": 6, "temperature": 0, "stop": null});
            assert_eq!(server.post(COMPLETIONS, &body).gist(), expected(count, n));
            assert_eq!(server.post(COMPLETIONS, &streamed(&body)).gist(), expected(count, n));
        }
    }
}

#[test]
fn oracle_an_answer_ends_at_a_stop_string_or_the_end_of_text() {
    let (model, (prompts, answers)) = (Scratch::new(), greedy_cases(&tiny("llama")));
    let answer = &answers[0];
    model.write("generation_config.json", json!({"eos_token_id": answer[2]}).to_string());
    let server = Server::new(&model, "");
    let body = json!({"prompt": prompts[0], "max_tokens": 500, "temperature": 0});
    let expected = |kept: usize, count: usize| {
        (vec![(words(&answer[..kept]), json!("stop"))], [json!(prompts[0].len()), json!(count)])
    };
    let end = answer.iter().position(|&id| id == answer[2]).unwrap();
    let stopped = and(&body, json!({"stop": ["never", words(&answer[2..5])], "ignore_eos": true}));
    let start = answer.windows(3).position(|ids| ids == &answer[2..5]).unwrap();
    for (body, expected) in [(body, expected(end, end + 1)), (stopped, expected(start, start + 3))] {
        assert_eq!(server.post(COMPLETIONS, &body).gist(), expected);
        assert_eq!(server.post(COMPLETIONS, &streamed(&body)).gist(), expected);
    }
    server.wait_until_idle();
}

#[test]
fn oracle_a_chat_is_its_template_and_its_messages_stay_text() {
    let model = Scratch::chatty();
    model.write("special_tokens_map.json", json!({"eos_token": "w77"}).to_string());
    let server = Server::new(&model, "");
    let parts = json!([{"type": "text", "text": "w11"}, {"type": "text", "text": " w77"}]);
    let messages = json!([{"role": "developer", "content": "w10"}, {"role": "user", "content": parts}]);
    let greedy = json!({"max_tokens": 5, "temperature": 0});
    let body = json!({"messages": messages, "max_completion_tokens": 5, "temperature": 0, "chat_template_kwargs": {"mood": "w9"}});
    // The three characters of the special token are unknown words.
    let (mut choices, usage) =
        server.post(COMPLETIONS, &and(&greedy, json!({"prompt": [9, 1, 10, 2, 11, 0, 0, 0, 3]}))).gist();
    choices[0].0.remove(0);
    assert_eq!(server.post(CHAT, &body).gist(), (choices.clone(), usage.clone()));
    let response = server.post(CHAT, &streamed(&body));
    assert_eq!(response.gist(), (choices, usage));
    assert_eq!(response.chunks()[0]["choices"][0]["delta"]["role"], "assistant");
}

#[test]
fn oracle_settings_mean_what_the_flags_of_generate_do() {
    let model = Scratch::new();
    let server = Server::new(&model, "");
    let body = json!({"prompt": [5, 7, 9], "max_tokens": 12, "ignore_eos": true});
    let settings = json!({"seed": 3, "temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "logprobs": 2,
                          "presence_penalty": 0.5, "frequency_penalty": -0.25, "repetition_penalty": 1.2});
    let mut command = generate(model.path());
    command.args(["--prompt-ids", "5,7,9", "--max-new-tokens", "12", "--ignore-eos"]);
    for (name, value) in settings.as_object().unwrap() {
        command.args([format!("--{}", name.replace('_', "-")), value.to_string()]);
    }
    let record = records(&mut command).remove(0);
    let choice = &server.post(COMPLETIONS, &and(&body, settings)).json()["choices"][0];
    assert_eq!(choice["text"], record["text"]);
    for place in 0..12 {
        let [found, expected] =
            [&choice["logprobs"]["token_logprobs"][place], &record["logprobs"][place]["logprob"]];
        assert!((found.as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 1e-4, "{choice}");
    }

    let texts = |fields: Value| server.post(COMPLETIONS, &and(&body, fields)).gist().0;
    assert_ne!(texts(json!({"temperature": 2})), texts(json!({"temperature": 2})));
    let seeded = texts(json!({"temperature": 2, "seed": -1, "n": 2}));
    assert!(seeded[0] != seeded[1] && seeded == texts(json!({"temperature": 2, "seed": -1, "n": 2})));
    assert_eq!(texts(json!({"logit_bias": {"42": 100}}))[0].0, words(&[42; 12]));
    assert_eq!(texts(json!({"top_p": 0})), texts(json!({"temperature": 0})));
    assert_eq!(texts(json!({"max_tokens": 0})), [(String::new(), json!("length"))]);
}

#[test]
fn oracle_a_prompt_that_was_seen_before_is_reported_as_cached() {
    let server = Server::new(&Scratch::new(), "");
    let body = json!({"prompt": Vec::from_iter((0..600).map(|at| at % 97)), "max_tokens": 1});
    let cached = || {
        server.post(COMPLETIONS, &body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]
            .as_f64()
            .unwrap()
    };
    let [first, second] = [cached(), cached()];
    assert!(first == 0.0 && (300.0..600.0).contains(&second), "{first}, {second}");
    assert_eq!(server.metric("cached_tokens_total"), second);
    assert_eq!(server.metric("request_seconds_bucket{le=\"+Inf\"}"), 2.0);
}

#[test]
fn oracle_a_model_without_a_tokenizer_takes_ids_and_gives_ids() {
    let (model, (prompts, answers)) = (Scratch::new(), greedy_cases(&tiny("llama")));
    std::fs::remove_file(model.path().join("tokenizer.json")).unwrap();
    let server = Server::new(&model, "");
    let body = json!({"prompt": prompts[0], "max_tokens": 4, "temperature": 0});
    assert_eq!(server.post(COMPLETIONS, &streamed(&body)).gist().0[0].0, list(&answers[0][..4]));
    for fields in [json!({"prompt": "w1"}), json!({"stop": "1"})] {
        server.post(COMPLETIONS, &and(&body, fields)).assert_refused(400, "no tokenizer.json");
    }
}

#[test]
fn oracle_numbers_that_are_not_finite_fail_the_request_and_not_the_server() {
    let model = Scratch::new();
    let mut weights = std::fs::read(model.path().join("model.safetensors")).unwrap();
    let data = safetensors::SafeTensors::read_metadata(&weights).unwrap().1.data_len();
    weights.iter_mut().rev().take(data).for_each(|byte| *byte = 0xff);
    model.write("model.safetensors", weights);
    let (server, body) = (Server::new(&model, ""), json!({"prompt": [5]}));
    server.post(COMPLETIONS, &body).assert_refused(500, "NaN or infinity");
    let stream = server.post(COMPLETIONS, &streamed(&body)).body;
    assert!(stream.starts_with("data: {\"error\"") && !stream.contains("[DONE]"), "{stream}");
    assert_eq!(server.get("/health").status, 200);
}

#[test]
fn oracle_the_openai_client_for_python_works() {
    let (model, (prompts, answers)) = (Scratch::chatty(), greedy_cases(&tiny("llama")));
    let server = Server::new(&model, "--api-key secret");
    let mut client = Command::new("python3");
    // `scripts/test` installs the package there.
    client.env("PYTHONPATH", ".tools").env("no_proxy", "*").arg("tests/openai_client.py");
    client.args([format!("http://{}/v1", server.address), words(&prompts[0]), words(&answers[0][..6])]);
    assert_eq!(output_of(&mut client), "passed\n");
}
