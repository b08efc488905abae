//! `shardstep chat`, from a pipe.

use std::{fs::File, process::Command};

use serde_json::{Value, json};

use super::{Scratch, assert_refused, generate, list, new_ids, records, with, words};
use crate::{
    models::ids,
    support::{command_line, output_of},
};

fn chat(mut command: Command, model: &Scratch, lines: &str) -> Command {
    model.write("lines", lines);
    command
        .args(["chat", "--device", "cpu", "--max-new-tokens", "3", "--ignore-eos", "--model"])
        .arg(model.path());
    command.stdin(File::open(model.path().join("lines")).unwrap());
    command
}

#[test]
fn oracle_each_answer_follows_the_whole_conversation() {
    let model = Scratch::chatty();
    let answer = |prompt: &[u32]| {
        let flags = ["--prompt-ids", &list(prompt), "--max-new-tokens", "3", "--ignore-eos"];
        new_ids(generate(model.path()).args(flags)).remove(0)
    };
    let first = answer(&[1, 9, 2, 10, 3]);
    let second = answer(&[&[1, 9, 2, 10, 3][..], &first, &[2, 11, 3]].concat());
    let expected = [&first, &second, &first].map(|ids| words(ids)[1..].to_owned() + "\n").concat();
    let lines = "\u{feff}w10\r\n\nw11\n/clear\nw10";
    let commands = [
        with(chat(Command::new(command_line()), &model, lines), ["--ranks", "2"]),
        #[cfg(feature = "mpi")]
        chat(crate::support::mpirun(2, command_line()), &model, lines),
    ];
    for mut command in commands {
        assert_eq!(output_of(command.args(["--system", "w9"])), expected);
    }
}

#[test]
fn oracle_a_full_context_loses_only_the_message_that_does_not_fit() {
    let model = Scratch::chatty();
    let lines = format!("w10\n{}\nw11\n/forget\nw12\n", words(&[7; 20]));
    let output = chat(Command::new(command_line()), &model, &lines)
        .args(["--max-length", "20", "--json"])
        .output()
        .unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(
        err.contains("the context is full") && err.contains("error: 1 of 4 messages got no answer"),
        "{err}"
    );
    let turns = Vec::from_iter(out.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    for (turn, before, word) in [(1, 10, 11), (2, 11, 12)] {
        let expected = [vec![2, before, 3], ids(&turns[turn - 1]["ids"]), vec![2, word, 3]].concat();
        assert_eq!(turns[turn]["prompt_ids"], json!(expected));
    }
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn oracle_a_chat_needs_a_template_but_no_message() {
    assert_refused(&mut chat(Command::new(command_line()), &Scratch::new(), "w1"), "has no chat template");
    assert!(records(&mut chat(Command::new(command_line()), &Scratch::chatty(), "")).is_empty());
}
