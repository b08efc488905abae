use serde_json::json;

use super::*;

fn read(rules: Rules, name: &str, contents: &str) -> Result<Dataset> {
    let folder = tempfile::tempdir()?;
    let (spool, path) = (folder.path(), folder.path().join(name));
    std::fs::copy("../tests/sentencepiece.json", spool.join("tokenizer.json"))?;
    std::fs::write(spool.join("tokenizer_config.json"), json!({"eos_token": "</s>"}).to_string())?;
    let tokenizer = Tokenizer::read(spool)?.unwrap();
    std::fs::write(&path, contents)?;
    let reading =
        Reading { tokenizer: Some(&tokenizer), vocab: 300, length: 8, spool, is_cancelled: &|| false, rules };
    Ok(reading.read(&path)?.unwrap())
}

fn rows(data: &Dataset) -> Vec<Row> {
    (0..data.rows).map(|at| data.row(Order::File, at).unwrap()).collect()
}

#[test]
fn text_ends_with_one_end_token_and_ids_stay_as_given() {
    let lines = [
        json!({"text": "a a"}),
        json!({"text": "<s>a</s>"}),
        json!({"text": ""}),
        json!({"input_ids": [5, 5]}),
    ];
    let data = read(Rules::Current, "data", &lines.map(|line| line.to_string()).join("\n")).unwrap();
    assert_eq!(rows(&data), [&[1, 5, 5, 2][..], &[1, 5, 2], &[5, 5]]);
    assert_eq!((data.format, data.documents, data.tokens, data.too_short), ("JSON Lines", 3, 9, 1));
}

#[test]
fn a_long_text_is_the_same_in_a_file_and_in_a_row() {
    let text = "a ".repeat(70_000) + "a";
    let ids = [vec![1], vec![5; 70_001], vec![2]].concat();
    let expected = read(Rules::Current, "data", &json!({"input_ids": ids}).to_string()).unwrap();
    for (contents, format) in [(json!({"text": text}).to_string(), "JSON Lines"), (text, "text")] {
        let data = read(Rules::Current, "data", &contents).unwrap();
        assert_eq!((data.format, data.tokens, data.fingerprint), (format, 70_003, expected.fingerprint));
    }
}

#[test]
fn a_field_that_would_change_the_loss_is_refused() {
    let chat = json!([{"role": "user", "content": "a"}]);
    for (row, name) in [
        (json!({"input_ids": [4, 5], "completion_mask": [0, 1]}), "completion_mask"),
        (json!({"input_ids": [4, 5], "assistant_masks": [true, false]}), "assistant_masks"),
        (json!({"input_ids": [4, 5, 4], "position_ids": [0, 1, 0]}), "position_ids"),
        (json!({"input_ids": [4, 5, 4], "seq_lengths": [2, 1]}), "seq_lengths"),
        (json!({"text": "a", "loss_mask": [0, 1]}), "loss_mask"),
        (json!({"text": "a", "labels": [-100, 5]}), "labels"),
        (json!({"text": "a", "messages": chat}), "messages"),
        (json!({"conversations": chat}), "conversations"),
        (json!({"prompt": "a", "completion": "b"}), "completion"),
    ] {
        let error = read(Rules::Current, "data", &row.to_string()).err().unwrap().to_string();
        assert!(
            error.starts_with("line 1 of") && error.contains(&format!("has a `{name}` field that")),
            "{error}"
        );
    }
    for row in [
        json!({"input_ids": [1, 5, 2, 0], "attention_mask": [1, 1, 1, 0], "completion_mask": [1, 1, 1, 0]}),
        json!({"input_ids": [1, 5, 2], "special_tokens_mask": [1, 0, 1], "position_ids": [0, 1, 2], "messages": chat}),
        json!({"text": "a", "labels": [3], "prompt": "b", "messages": null}),
    ] {
        assert_eq!(rows(&read(Rules::Current, "data", &row.to_string()).unwrap()), [[1, 5, 2]]);
    }
}

/// The fingerprints are from the notes of runs that shardstep 0.1.0 made of these files.
#[test]
fn version_1_gives_the_rows_that_it_always_gave() {
    let masked = "{\"input_ids\": [4, 5, 6], \"completion_mask\": [0, 1, 1]}\n";
    let long_row = format!("{{\"text\": \"{}\"}}", "a ".repeat(40_000));
    for (name, contents, fingerprint) in [
        ("words.txt", "a b, aa\r\n".repeat(16_000), 0xa32f_e13d_5725_515d),
        ("lines.txt", "€€\n€".repeat(14_000), 0x61fd_a89d_c3ae_04de),
        ("run.txt", "€".repeat(30_000), 0x6d98_c26c_be4d_9d05),
        (
            "rows",
            format!("\r\n{{\"text\": \"<s>a</s>\", \"messages\": [1]}}\r{masked}{long_row}"),
            0xf90e_d394_c8d2_421c,
        ),
        ("table.csv", "id,text\n1,a\n".into(), 0x30a1_6e08_603a_6aee),
        ("array", "[{\"text\": \"a\"}]".into(), 0x6350_6e84_2988_102e),
        ("cut", format!("a\"}}\n{masked}"), 0xdb45_64fe_5484_3bbc),
    ] {
        assert_eq!(read(Rules::Version1, name, &contents).unwrap().fingerprint, fingerprint, "{name}");
    }
}
