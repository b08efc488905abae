//! Data as users have it. At a rate of 0, a step's loss tells what its batch was.

use std::{io::Write, process::Stdio};

use super::*;
use crate::cli::words;

fn run(model: &Scratch, name: &str, contents: impl AsRef<[u8]>, flags: &str) -> Vec<Value> {
    model.write(name, contents);
    records(&mut model.train(&format!("--data {name} --lr 0 --no-shuffle {flags}")))
}

#[test]
fn oracle_every_form_of_the_same_rows_gives_the_same_steps() {
    let (model, flags) = (Scratch::new(), "--batch 2 --seq-len 3");
    let end = model.size("eos_token_id") as u32;
    let rows = [&[1, 2, 3, end][..], &[end, 5, 6, end], &[end, end]];
    let ids = json_lines(rows.map(|row| json!({"input_ids": row})));
    let expected = run(&model, "ids.jsonl", &ids, flags);
    assert_eq!(column(&expected, "tokens"), [6.0, 4.0]);

    let text = &format!("w1 w2\n\nw3 w{end} w5\n w6 w{end} w{end}");
    let windows = |text: &str| format!("\u{feff}\r\n{}\r\n \r\n", text.replace('\n', "\r\n\r\n"));
    let masked = |row: &[u32]| {
        let (ids, mask) = ([row, &[0]].concat(), [vec![1; row.len()], vec![0]].concat());
        json!({"id": "x", "input_ids": ids, "labels": ids, "attention_mask": mask})
    };
    let files: [(&str, Vec<u8>); 8] = [
        ("book.txt", text.as_str().into()),
        ("windows.txt", windows(text).into()),
        ("wide.txt", windows(text).encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("windows.data", windows(&ids).into()),
        ("mac.data", ids.replace('\n', "\r").into()),
        ("texts.jsonl", json_lines(rows.map(|row| json!({"text": words(row)}))).into()),
        (
            "long.jsonl",
            json_lines([json!({"text": ""}), json!({"text": text}), json!({"input_ids": [9]})]).into(),
        ),
        ("masked.jsonl", json_lines(rows.map(masked)).into()),
    ];
    for (name, contents) in files {
        assert_eq!(run(&model, name, contents, flags), expected, "{name}");
    }
    let mut piped = model.train(&format!("--data /dev/stdin --lr 0 --no-shuffle --json {flags}"));
    let mut child = piped.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(ids.as_bytes()).unwrap();
    let printed = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(
        Vec::from_iter(printed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap())),
        expected
    );
}

#[test]
fn oracle_a_long_text_loses_no_token_between_its_pieces() {
    let (model, ids) = (Scratch::new(), Vec::from_iter((0..60_001).map(|at| at * 7 % 53)));
    let flags = "--batch 500 --seq-len 8 --steps 1 --shuffle";
    let ended = [&ids[..], &[model.size("eos_token_id") as u32]].concat();
    let expected = run(&model, "ids.jsonl", json!({"input_ids": ended}).to_string(), flags);
    assert_eq!(run(&model, "book.txt", words(&ids), flags), expected);
}

#[test]
fn oracle_rows_repeat_are_shuffled_on_request_and_count_by_their_tokens() {
    let model = Scratch::with_rows(7);
    let run =
        |flags: &str| records(&mut model.train(&format!("--data data.jsonl --lr 0 --no-shuffle {flags}")));
    let alone = run("--batch 1 --steps 14");
    let (losses, tokens) = (column(&alone, "loss"), column(&alone, "tokens"));
    assert_eq!((&losses[..7], &tokens[..7]), (&losses[7..], &[2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0][..]));

    let mean = (0..7).map(|at| losses[at] * tokens[at]).sum::<f64>() / tokens[..7].iter().sum::<f64>();
    assert_near(&column(&run("--batch 7 --micro-batches 3 --ranks 2"), "loss"), &[mean], 1e-5);
    let validated =
        run("--batch 3 --steps 3 --validation data.jsonl --validate-every 2 --dropout 0.5 --ranks 2");
    assert!(validated[0].get("validation_loss").is_none());
    assert_near(&column(&validated[1..], "validation_loss"), &[mean, mean], 1e-5);

    let shuffled = column(&run("--batch 1 --steps 14 --shuffle"), "tokens");
    assert!(shuffled[..7] != tokens[..7] && shuffled[..7] != shuffled[7..]);
    assert!(shuffled.chunks(7).all(|pass| tokens.iter().all(|count| pass.contains(count))), "{shuffled:?}");
    assert_ne!(column(&run("--batch 1 --steps 14 --shuffle --seed 1"), "tokens"), shuffled);
}

#[test]
fn oracle_a_bad_row_is_named_by_its_line_before_any_step() {
    let model = Scratch::new();
    let too_large = json!({"input_ids": [1, model.size("vocab_size")]}).to_string();
    for (row, cause) in [
        (&b"{\"text\": \"w1"[..], "is not a whole JSON object"),
        (b"[1, 2]", "is not a JSON object"),
        (b"{\"txt\": \"w1\"}", "has no `messages`, `prompt` with `completion`"),
        (b"{\"text\": 5}", "has a `text` that is not a string"),
        (b"{\"input_ids\": [1, -2]}", "has -2 among its `input_ids`"),
        (b"{\"input_ids\": [1, 2], \"labels\": [2, 3]}", "has `labels` that differ"),
        (b"{\"input_ids\": [1, 2], \"attention_mask\": [1]}", "has a `attention_mask` field"),
        (too_large.as_bytes(), "has the token id"),
        (b"{\"text\": \"caf\xe9\"}", "is not valid text"),
    ] {
        model.write("bad.jsonl", [b"{\"input_ids\": [1, 2]}\r\n\r\n", row].concat());
        assert_refused(
            &mut model.train("--data bad.jsonl --ranks 2"),
            &format!("line 3 of bad.jsonl {cause}"),
        );
    }
    model.write("bad.txt", ["w1 w2\n".repeat(30_000).as_bytes(), b"caf\xe9"].concat());
    model.write("short.txt", "\n");
    fs::create_dir(model.file("empty")).unwrap();
    for (file, cause) in [
        ("bad.txt", "line 30001 of bad.txt is not valid text"),
        ("short.txt", "short.txt has nothing to train on"),
        ("model.safetensors", "is not valid text"),
        ("missing", "cannot read missing"),
        ("empty", "the folder empty has no file named"),
    ] {
        assert_refused(&mut model.train(&format!("--data {file}")), cause);
    }
    fs::remove_file(model.file("tokenizer.json")).unwrap();
    assert_refused(&mut model.train("--data short.txt"), "the model has no tokenizer.json");
}

#[test]
fn oracle_rows_whose_format_is_not_named_are_refused_from_a_file_and_from_a_pipe() {
    let model = Scratch::new();
    for (contents, cause) in [
        ("id,text\n1,w1 w2\n", "is a table (CSV or TSV); give --format csv"),
        ("[\n  {\"text\": \"w1 w2\"}\n]", "is a JSON array; give --format json"),
        ("xt\": \"w1\"}\n{\"text\": \"w1 w2\"}\n", "is not a whole JSON object"),
        ("{\"input_ids\": [1, 2], \"loss_mask\": [0, 1]}", "has a `loss_mask` field"),
    ] {
        model.write("data.txt", contents);
        assert_refused(&mut model.train("--data data.txt"), &format!("data.txt {cause}"));
        let (pipe, mut writer) = std::io::pipe().unwrap();
        writer.write_all(contents.as_bytes()).unwrap();
        drop(writer);
        assert_refused(model.train("--data /dev/stdin").stdin(pipe), &format!("/dev/stdin {cause}"));
    }
}

#[test]
fn oracle_a_pipe_has_the_format_that_is_given() {
    let folder = Scratch::of_tuning();
    let (pipe, mut writer) = std::io::pipe().unwrap();
    writer.write_all(&fs::read(folder.file("chats.parquet")).unwrap()).unwrap();
    drop(writer);
    let piped = records(folder.command("eval --model model --data /dev/stdin --format parquet").stdin(pipe));
    assert_eq!(piped, folder.records("eval --model model --data chats.jsonl"));
}

#[test]
fn oracle_a_long_row_takes_little_memory() {
    let model = Scratch::new();
    model.write("long.jsonl", json!({"text": "w1 w2 w3 ".repeat(350_000)}).to_string());
    let mut command = model.train("--data long.jsonl --steps 1 --batch 1 --seq-len 8");
    #[expect(clippy::zombie_processes, reason = "`wait4` waits for it")]
    let child =
        command.env("RAYON_NUM_THREADS", "2").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let mut status = 0;
    // SAFETY: zeros are a valid `rusage`, and `wait4` only writes to that and to `status`.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert!(libc::wait4(child.id() as i32, &mut status, 0, &mut usage) > 0);
        usage
    };
    // Tokenizing these 3 MB at once takes over 400 MB.
    assert!(status == 0 && usage.ru_maxrss < 250_000, "{status}, with {} kB", usage.ru_maxrss);
}
