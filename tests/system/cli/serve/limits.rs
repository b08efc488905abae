//! What the server refuses, and clients that leave or stall.

use std::{io::Read, net::TcpListener, process::Command};

use serde_json::{Map, json};

use super::{CHAT, COMPLETIONS, HEADERS, Response, Server, and, endless, serve, streamed};
use crate::{
    cli::{Scratch, assert_refused},
    support::command_line,
};

#[test]
fn oracle_a_field_that_is_wrong_or_lacking_is_named_and_never_logged() {
    let server = Server::new(&Scratch::chatty(), "--max-length 64");
    let body = json!({"prompt": "w1 private", "max_tokens": 1});
    let wrong = json!({
        "echo": true, "suffix": "a", "best_of": 2, "mirostat": 1, "temperature": -1, "top_p": "1", "top_k": 0.5, "n": 0,
        "min_p": 2, "repetition_penalty": 0, "presence_penalty": 1e39, "logprobs": 21, "logit_bias": {"101": 1},
        "stop": [""], "seed": 1.5, "stream": 1, "stream_options": {"other": 1}, "max_tokens": 63, "prompt": null,
    });
    for (name, value) in wrong.as_object().unwrap() {
        server.post(COMPLETIONS, &and(&body, json!({name: value}))).assert_refused(400, &format!("`{name}"));
    }
    for prompt in [
        json!(""),
        json!([]),
        json!([[]]),
        json!([101]),
        json!([-1]),
        json!(vec![1; 64]),
        json!("a".repeat(9999)),
    ] {
        server.post(COMPLETIONS, &json!({"prompt": prompt})).assert_refused(400, "`prompt`");
    }
    let message = json!({"role": "user", "content": "private"});
    let chat = json!({"messages": [message], "max_tokens": 1});
    let saying = |fields| json!({"messages": [message, and(&message, fields)]});
    for (fields, name) in [
        (json!({"tools": [{"type": "function"}]}), "`tools`"),
        (json!({"response_format": {"type": "json_object"}}), "`response_format`"),
        (json!({"top_logprobs": 2}), "`top_logprobs`"),
        (json!({"messages": []}), "`messages`"),
        (saying(json!({"role": "tool"})), "`messages[1].role`"),
        (saying(json!({"tool_calls": [{}]})), "`messages[1].tool_calls`"),
        (saying(json!({"content": [{"type": "image_url"}]})), "`messages[1].content[0].type` is `image_url`"),
    ] {
        server.post(CHAT, &and(&chat, fields)).assert_refused(400, name);
    }
    let neutral = json!({"tools": [], "response_format": {"type": "text"}, "user": "me", "audio": null, "best_of": 1.0});
    assert_eq!(server.post(CHAT, &and(&chat, neutral)).gist().1[1], 1);
    Response::read(server.send("POST /v1/completions", HEADERS, "{\"prompt\": \"private"))
        .assert_refused(400, "JSON");
    server.get(COMPLETIONS).assert_refused(405, "POST");
    server.get("/v1/embeddings").assert_refused(404, "/v1/embeddings");
    server.get("/v1/models/big%2Fone").assert_refused(404, "`big/one`");
    assert_eq!(server.log(), "");
}

#[test]
fn oracle_only_those_who_may_ask_get_an_answer() {
    let model = Scratch::new();
    let command = |flags| serve(Command::new(command_line()), &model, flags);
    assert_refused(&mut command("--host 0.0.0.0 --port 0"), "--api-key");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    assert_refused(command("--port").arg(taken.local_addr().unwrap().port().to_string()), "cannot listen on");

    let ask = |server: &Server, headers: &str| {
        Response::read(server.send("POST /v1/completions", headers, "{\"prompt\": [1]}"))
    };
    let (server, foreign) = (Server::new(&model, ""), HEADERS.replace("localhost", "pages.example"));
    assert!(server.address.starts_with("127.0.0.1:"));
    ask(&server, &foreign).assert_refused(403, "Host");
    ask(&server, &HEADERS.replace("application/json", "text/plain")).assert_refused(415, "Content-Type");
    assert_eq!(
        ask(&server, "Host: [::1]:80\r\nContent-Type: application/json; charset=utf-8\r\n").status,
        200
    );

    let mut keyed = command("");
    keyed.env("SHARDSTEP_API_KEY", "secret");
    let server = Server::start(keyed);
    for headers in ["", "Authorization: Bearer secre\r\n", "Authorization: secret\r\n"] {
        ask(&server, &format!("{HEADERS}{headers}")).assert_refused(401, "API key");
    }
    assert_eq!(ask(&server, &format!("{foreign}Authorization: Bearer secret\r\n")).status, 200);
    assert_eq!(["/health", "/metrics"].map(|path| server.get(path).status), [200, 401]);
}

#[test]
fn oracle_a_large_or_slow_request_is_cut_off() {
    let server = Server::new(&Scratch::new(), "--max-body 100 --client-timeout 1");
    let start = |rest: &str| server.open(&format!("POST /v1/completions HTTP/1.1\r\n{HEADERS}{rest}"));
    let (mut headless, slow) = (start(""), start("Content-Length: 50\r\n\r\n{"));
    Response::read(start("Content-Length: 101\r\n\r\n")).assert_refused(413, "100 bytes");
    Response::read(start(&format!("Transfer-Encoding: chunked\r\n\r\n70\r\n{:112}\r\n", "")))
        .assert_refused(413, "100 bytes");
    Response::read(slow).assert_refused(408, "--client-timeout");
    let mut status = [0; 12];
    start(&format!("Padding: {}\r\n\r\n", "x".repeat(66_000))).read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 431");
    assert_eq!(headless.read(&mut [0]).unwrap(), 0);
}

#[test]
fn oracle_a_full_queue_refuses_and_clients_that_leave_make_room() {
    let ((model, body), short) = (endless(), json!({"prompt": [1], "max_tokens": 1}));
    for server in Server::of_two_ranks(&model, "--max-running 1 --max-queue 2") {
        server.post(COMPLETIONS, &and(&short, json!({"n": 4}))).assert_refused(400, "the queue holds 3");
        let running = server.begin(COMPLETIONS, &body);
        server.wait_for("answers_running", 1.0);
        let waiting = [&body, &streamed(&body)].map(|body| server.begin(COMPLETIONS, body));
        server.wait_for("answers_waiting", 2.0);
        server.post(COMPLETIONS, &short).assert_refused(503, "the queue is full");
        drop(waiting);
        server.wait_for("answers_waiting", 0.0);
        drop(running);
        server.wait_until_idle();
        assert_eq!(server.post(COMPLETIONS, &short).status, 200);
    }
}

#[test]
fn oracle_a_client_that_stalls_is_dropped_and_holds_up_nobody() {
    let (model, body) = endless();
    // Such words soon fill the socket's buffers.
    let vocab = Map::from_iter((0..model.size("vocab_size")).map(|id| (format!("{id:20000}"), id.into())));
    model.write(
        "tokenizer.json",
        json!({"model": {"type": "WordLevel", "vocab": vocab, "unk_token": ""}}).to_string(),
    );
    let server = Server::new(&model, "--client-timeout 2");
    let _unread = server.begin(COMPLETIONS, &streamed(&body));
    server.wait_for("answers_running", 1.0);
    assert_eq!(server.post(COMPLETIONS, &and(&body, json!({"max_tokens": 3}))).gist().1[1], 3);
    server.wait_until_idle();
    assert!(server.metric("new_tokens_total") < 99_000.0);
}
