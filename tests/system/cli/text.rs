//! A user's text stays text, on its way to the model and back.

use std::{
    fs::File,
    io::Read,
    os::fd::{FromRawFd, OwnedFd},
    process::{Command, Stdio},
    ptr::{null, null_mut},
    thread,
    time::Duration,
};

use serde_json::{Map, Value, json};

use super::{Scratch, assert_refused, generate, launchers, records, with};
use crate::support::output_of;

/// A model whose every token is `text`, followed by its id.
fn model_that_says(text: &str) -> Scratch {
    let model = Scratch::new();
    let vocab: Map<_, _> =
        (0..model.size("vocab_size")).map(|id| (format!("{text}{id}"), id.into())).collect();
    let words = json!({"type": "WordLevel", "vocab": vocab, "unk_token": ""});
    model.write("tokenizer.json", json!({"model": words}).to_string());
    model
}

/// What `command` writes to a terminal.
fn shown_by(mut command: Command) -> String {
    let (mut screen, mut terminal) = (0, 0);
    // SAFETY: `openpty` takes null for the settings, and on success gives two descriptors that nothing else owns.
    let (mut screen, terminal) = unsafe {
        assert_eq!(libc::openpty(&mut screen, &mut terminal, null_mut(), null(), null()), 0);
        (File::from_raw_fd(screen), OwnedFd::from_raw_fd(terminal))
    };
    assert!(command.stdout(terminal).status().unwrap().success());
    let mut shown = Vec::new();
    while !shown.ends_with(b"\r\n") {
        let mut byte = [0];
        screen.read_exact(&mut byte).unwrap();
        shown.extend(byte);
    }
    String::from_utf8(shown).unwrap().replace("\r\n", "\n")
}

#[test]
fn oracle_control_characters_reach_a_pipe_but_no_terminal() {
    let model = model_that_says("\u{1b}[2J\u{9b}\r\t");
    let flags = ["--prompt-ids", "5", "--max-new-tokens", "1", "--ignore-eos"];
    let command = || with(generate(model.path()), flags);
    let record = records(&mut command()).remove(0);
    let id = &record["ids"][0];
    assert_eq!(output_of(&mut command()), format!(" \u{1b}[2J\u{9b}\r\t{id}\n"));
    assert_eq!(shown_by(command()), format!(" \\u001b[2J\\u009b\\u000d\t{id}\n"));
    let line = shown_by(with(command(), ["--json"]));
    assert!(!line.trim_end().contains(char::is_control), "{line:?}");
    assert_eq!(serde_json::from_str::<Value>(&line).unwrap(), record);
}

#[test]
fn oracle_a_slow_reader_runs_no_rank_into_the_timeout() {
    // Far more than the pipes hold, with mpirun's own buffers.
    let model = model_that_says(&"x".repeat(20_000));
    for launcher in launchers() {
        let mut command =
            with(launcher(), ["--device", "cpu", "--timeout", "3", "--ignore-eos", "--prompt-ids", "5"]);
        command.args(["--max-new-tokens", "50", "--model"]).arg(model.path());
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        thread::sleep(Duration::from_secs(5));
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(output.stdout.iter().filter(|&&byte| byte == b'x').count(), 50 * 20_000);
    }
}

#[test]
fn oracle_a_special_token_in_a_message_is_text_and_the_date_is_todays() {
    let model = Scratch::new();
    let template =
        "{% if strftime_now('%Y') | int > 2024 %}w3{% endif %} {{ messages[0].content }} {{ eos_token }}";
    model.write("chat_template.jinja", template);
    model.write("special_tokens_map.json", json!({"eos_token": "w77"}).to_string());
    for launcher in launchers() {
        let mut command =
            with(launcher(), ["--device", "cpu", "--chat", "--prompt", "w2 w77", "--max-new-tokens", "1"]);
        let found = records(command.arg("--model").arg(model.path()));
        // The three characters are unknown words.
        assert_eq!(found[0]["prompt_ids"], json!([3, 2, 0, 0, 0, 77]));
    }
}

#[test]
fn oracle_a_file_of_rows_is_not_taken_for_prompts() {
    let model = Scratch::new();
    for (rows, format) in [("[\n \"w1\",\n \"w2\"\n]\n", "a JSON array"), ("id,prompt\n1,w1\n", "a table")] {
        model.write("rows", rows);
        let path = model.path().join("rows");
        assert_refused(generate(model.path()).arg("--prompt-file").arg(&path), &format!("rows is {format}"));
        let cause = format!("standard input is {format}");
        assert_refused(generate(model.path()).stdin(File::open(path).unwrap()), &cause);
    }
}
