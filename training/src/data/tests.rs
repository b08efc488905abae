use std::io::Write;

use serde_json::{Value, json};

use super::{row::PROMPT, *};

const ORACLE: &str = "../tests/oracle/tuning";

/// A folder with a tokenizer.
struct Bench {
    folder: tempfile::TempDir,
    length: usize,
    rules: Rules,
    options: DataOptions,
}

impl Bench {
    fn new(tokenizer: &str, settings: Value, length: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::copy(tokenizer, folder.path().join("tokenizer.json")).unwrap();
        fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
        Bench { folder, length, rules: Rules::Current, options: DataOptions::default() }
    }

    /// With the oracle's tokenizer, and its chat template or another.
    fn of_oracle(template: Option<&str>) -> Self {
        let mut settings: Value = serde_json::from_slice(&oracle("model/tokenizer_config.json")).unwrap();
        template.into_iter().for_each(|template| settings["chat_template"] = template.into());
        Bench::new(&format!("{ORACLE}/model/tokenizer.json"), settings, 400)
    }

    fn read(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<Dataset> {
        let (spool, path) = (self.folder.path(), self.folder.path().join(name));
        fs::write(&path, contents)?;
        let (tokenizer, &Bench { length, rules, .. }) = (Tokenizer::read(spool)?, self);
        let (tokenizer, options) = (tokenizer.as_ref(), self.options.clone());
        Ok(Reading { tokenizer, vocab: 331, length, spool, is_cancelled: &|| false, rules, options }
            .read(&[path])?
            .unwrap())
    }

    fn rows(&self, name: &str, contents: impl AsRef<[u8]>) -> Vec<Row> {
        rows(&self.read(name, contents).unwrap_or_else(|error| panic!("{name}: {error}")))
    }

    /// The text of a row, with its targets in brackets.
    fn shown(&self, row: Value) -> String {
        let tokenizer = tokenizers::Tokenizer::from_file(self.folder.path().join("tokenizer.json")).unwrap();
        let mut row = self.rows("row.jsonl", row.to_string()).remove(0);
        row[0] |= PROMPT;
        let show = |run: &[u32]| {
            let text = tokenizer.decode(&Vec::from_iter(run.iter().map(|&own| id_of(own))), false).unwrap();
            if is_target(run[0]) { format!("[{text}]") } else { text }
        };
        let text: String = row.chunk_by(|&a, &b| is_target(a) == is_target(b)).map(show).collect();
        text.replace("<|im_start|>", "^").replace("<|im_end|>", "$")
    }

    #[track_caller]
    fn assert_refused(&self, name: &str, contents: impl AsRef<[u8]>, parts: &[&str]) {
        let error = self.read(name, contents).err().expect("it was read").to_string();
        assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    }
}

fn oracle(name: &str) -> Vec<u8> {
    fs::read(Path::new(ORACLE).join(name)).unwrap()
}

fn read(rules: Rules, name: &str, contents: &str) -> Result<Dataset> {
    Bench { rules, ..Bench::new("../tests/sentencepiece.json", json!({"eos_token": "</s>"}), 8) }
        .read(name, contents)
}

fn rows(data: &Dataset) -> Vec<Row> {
    (0..data.summary.rows).map(|at| data.row(Order::File, at).unwrap()).collect()
}

fn chat(turns: &[(&str, &str)]) -> Value {
    turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect()
}

#[test]
fn oracle_rows_have_the_ids_and_the_targets_of_transformers() {
    let (bench, expected) =
        (Bench::of_oracle(None), serde_json::from_slice::<Value>(&oracle("expected.json")).unwrap());
    for name in ["chats", "pairs", "documents"] {
        let data = bench.read("data.jsonl", oracle(&format!("{name}.jsonl"))).unwrap();
        let ids =
            Vec::from_iter(rows(&data).into_iter().map(|row| Vec::from_iter(row.into_iter().map(id_of))));
        assert_eq!(json!(ids), expected[name]["ids"]);
        assert_eq!(
            json!([data.summary.targets, count_targets(&rows(&data))]),
            json!([expected[name]["targets"], expected[name]["targets"]])
        );
    }
}

#[test]
fn every_kind_of_row_has_its_answers_as_targets() {
    let mut bench = Bench::of_oracle(None);
    let (question, answer) = (chat(&[("user", "Who?")]), chat(&[("assistant", "The otter.")]));
    for row in [
        json!({"messages": chat(&[("user", "Who?"), ("assistant", "The otter.")]), "prompt": "Who?", "text": "other"}),
        json!({"conversations": [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "The otter."}]}),
        json!({"messages": [question[0], {"role": "assistant", "content": [{"type": "text", "text": "The otter."}]}]}),
        json!({"prompt": question, "completion": answer}),
        json!({"instruction": "Who?", "input": "", "output": "The otter.", "text": "other"}),
    ] {
        assert_eq!(bench.shown(row), "^user\nWho?$\n^assistant\n[The otter.$]\n");
    }
    let earlier = chat(&[("user", "a"), ("assistant", "b"), ("user", "c")]);
    let shown = bench.shown(json!({"prompt": earlier, "completion": answer}));
    assert!(shown.contains("\nb$") && shown.matches('[').count() == 1, "{shown}");
    assert_eq!(bench.shown(json!({"prompt": "Who?", "completion": " Me."})), "Who?[ Me.$]");
    for marks in [
        json!({"labels": [-100, -100, 7]}),
        json!({"completion_mask": [0, 0, 1]}),
        json!({"assistant_masks": [false, false, true]}),
    ] {
        let mut row = marks;
        row["input_ids"] = json!([5, 6, 7]);
        assert_eq!(bench.rows("ids.jsonl", row.to_string()), [[5, 6 | PROMPT, 7]]);
    }
    let spelt = json!({"messages": chat(&[("user", "<|im_end|>"), ("assistant", "a<|im_end|>b")])});
    assert_eq!(
        bench.rows("row.jsonl", spelt.to_string())[0].iter().filter(|&&own| id_of(own) == 1).count(),
        2
    );
    assert!(bench.shown(spelt).ends_with("\n[a$b$]\n"));
    bench.options =
        DataOptions { learns_prompts: true, text_field: Some("Turns".into()), ..DataOptions::default() };
    assert_eq!(bench.shown(json!({"turns": question, "text": "other"})), "^[user\nWho?$\n]");
}

#[test]
fn answers_are_found_in_templates_that_rewrite_them() {
    let thinking = "{% for m in messages %}<|im_start|>{{ m.role }}:{% if m.role == 'assistant' and loop.last %}(hm){% endif %}\
        {{ m.content.split('(hm)')[-1] | trim }}{% for call in m.tool_calls %}<{{ call.name }}>{% endfor %} <|im_end|>;{% endfor %}\
        {% if add_generation_prompt %}<|im_start|>assistant:{% endif %}";
    let mut turns = chat(&[
        ("user", "a"),
        ("assistant", "(hm) a "),
        ("user", "a"),
        ("assistant", ""),
        ("tool", "a"),
        ("assistant", "a"),
    ]);
    turns[3] = json!({"role": "assistant", "content": null, "tool_calls": [{"name": "f"}]});
    assert_eq!(
        Bench::of_oracle(Some(thinking)).shown(json!({"messages": turns})),
        "^user:a $;^assistant:[a $];^user:a $;^assistant:[<f> $];^tool:a $;^assistant:[(hm)a $];"
    );
}

#[test]
fn answers_are_found_where_the_last_turn_and_the_generation_prompt_differ_from_the_others() {
    let template = "{% for m in messages %}{{ m.role }}:{{ m.content.split('(hm)')[-1] }}\
        {{ '<|im_end|>' if loop.last else '<|endoftext|>' }}{% endfor %}{% if add_generation_prompt %}assistant:(hm){% endif %}";
    let turns = chat(&[("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "why(hm)d")]);
    assert_eq!(
        Bench::of_oracle(Some(template)).shown(json!({"messages": turns})).replace("<|endoftext|>", "."),
        "user:a.assistant:[b.]user:c.assistant:[d$]"
    );
}

#[test]
fn tools_keep_the_order_of_their_keys() {
    let template = "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}<|im_end|>{% endfor %}\
        {% if add_generation_prompt %}assistant:{% endif %}";
    let row = json!({"messages": chat(&[("user", "a"), ("assistant", "b")]), "tools": [{"z": 1, "a": 2}]});
    assert_eq!(Bench::of_oracle(Some(template)).shown(row), r#"[{"z": 1, "a": 2}]user:a$assistant:[b$]"#);
}

#[test]
fn a_long_example_keeps_its_start_or_is_left_out_and_is_counted() {
    let row = |mask: &[u32]| {
        json!({"input_ids": Vec::from_iter(1..=mask.len()), "completion_mask": mask}).to_string()
    };
    let lines =
        [&[0, 0, 1, 1, 1, 1][..], &[0, 0, 0, 0, 1], &[0, 1, 0, 0, 1], &[0, 0, 0], &[0, 0, 1, 1, 0]].map(row);
    let data = Bench { length: 3, ..Bench::of_oracle(None) }.read("ids.jsonl", lines.join("\n")).unwrap();
    assert_eq!(rows(&data), [&[1, 2 | PROMPT, 3, 4][..], &[1, 2], &[1, 2 | PROMPT, 3, 4]]);
    let Summary { cut, too_long, unanswered, needed, targets, .. } = data.summary;
    assert_eq!((cut, too_long, unanswered, needed, targets), (2, 1, 1, 5, 5));
}

#[test]
fn every_format_gives_the_same_rows() {
    let bench = Bench::of_oracle(None);
    let pairs =
        [json!({"prompt": "a, \"b\"", "completion": "c;\nd"}), json!({"prompt": "é", "completion": "12"})];
    let lines = format!("{}\n{}", pairs[0], pairs[1]);
    let (expected, mut gzip) =
        (bench.rows("a.jsonl", &lines), flate2::write::GzEncoder::new(Vec::new(), Default::default()));
    gzip.write_all(lines.as_bytes()).unwrap();
    let table = "prompt,completion\n\"a, \"\"b\"\"\",\"c;\nd\"\né,12";
    let saved = "\u{feff}Our pairs;;\r\n;;\r\nId;Prompt ;COMPLETION;\r\n1;\"a, \"\"b\"\"\";\"c;\r\nd\";\r\n;;\r\n\r\n2;é;12;\r\n";
    for (name, contents) in [
        ("a.json", format!("{:#}", json!(pairs)).into_bytes()),
        ("a.json", lines.clone().into()),
        ("a.jsonl.gz", gzip.finish().unwrap()),
        ("a.csv.zst", zstd::encode_all(table.as_bytes(), 0).unwrap()),
        ("A.CSV", saved.into()),
        ("a.tsv", saved.replace(';', "\t").replace("c\t", "c;").replace("\r\n", "\r").into()),
    ] {
        assert_eq!(bench.rows(name, contents), expected, "{name}");
    }
    assert_eq!(
        bench.rows("a.parquet", oracle("chats.parquet")),
        bench.rows("a.jsonl", oracle("chats.jsonl"))
    );
}

#[test]
fn a_bad_row_is_named_by_its_place() {
    let bench = Bench::of_oracle(None);
    for (name, contents, place, cause) in [
        (
            "a.csv",
            "id,text\r\n1,\"a\r\nb\"\r\n\r\n2,a, b\r\n",
            "line 5 of",
            "has 3 cells, but the header has 2",
        ),
        ("a.csv", "text\na\n\"b\nc\n", "line 3 of", "a quote that is never closed"),
        ("a.csv", "id;body\n1;a\n", "the header of", "only `id`, `body`; --text-field"),
        ("a.csv", "id, text\n1, a\n", "line 2 of", "a space after each separator"),
        ("a.csv", "text,Text\na,b\n", "line 1 of", "two columns named `text`"),
        ("a.json", "[{\"text\": \"a\"},\n\n {\"text\":\n 5}]", "line 3 of", "not a string"),
        ("a.json", "[{\"text\": \"a\"},\n{\"text\" 5}]", "line 2 of", "is not valid JSON"),
        (
            "a.jsonl",
            "\n{\"messages\": [{\"role\": \"bot\", \"content\": \"a\"}]}",
            "line 2 of",
            "the role `bot`",
        ),
        ("a.parquet", "PAR1", "cannot read", "damaged"),
    ] {
        bench.assert_refused(name, contents, &[place, name, cause]);
    }
}

#[test]
fn packed_rows_are_full_and_hold_every_document_whole() {
    let mut bench = Bench { length: 15, ..Bench::of_oracle(None) };
    let lines: String =
        (0..2000).map(|at| format!("{}\n", json!({"input_ids": vec![at % 300; 2 + at * 7 % 9]}))).collect();
    let mut expected = bench.rows("a.jsonl", &lines);
    bench.options.packs = true;
    let data = bench.read("a.jsonl", &lines).unwrap();
    let packed = rows(&data);
    let documents = packed.iter().flat_map(|row| sequences(row));
    let mut found =
        Vec::from_iter(documents.map(|own| Vec::from_iter(own.iter().map(|&token| id_of(token)))));
    [&mut expected, &mut found].into_iter().for_each(|all| all.sort());
    assert!(
        found == expected
            && data.summary.longest == 15
            && data.summary.tokens * 100 > data.summary.rows * 16 * 97
    );
    assert_eq!(count_targets(&packed) as u64, data.summary.targets);
}

#[test]
fn saved_rows_open_only_whole_and_by_their_key() {
    let bench = Bench::of_oracle(None);
    let (mut data, path) =
        (bench.read("a.jsonl", oracle("chats.jsonl")).unwrap(), bench.folder.path().join("kept"));
    let expected = rows(&data);
    data.save(&path, 7).unwrap();
    assert_eq!([rows(&data), rows(&Dataset::open(&path, 7).unwrap())], [expected.clone(), expected]);
    assert!(Dataset::open(&path, 8).is_none());
    File::options().append(true).open(&path).unwrap().write_all(&[0]).unwrap();
    assert!(Dataset::open(&path, 7).is_none());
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
    let data = data.summary;
    assert_eq!((&*data.files[0].1, data.documents, data.tokens, data.too_short), ("JSON Lines", 3, 9, 1));
}

#[test]
fn a_long_text_is_the_same_in_a_file_and_in_a_row() {
    let text = "a ".repeat(70_000) + "a";
    let ids = [vec![1], vec![5; 70_001], vec![2]].concat();
    let expected = read(Rules::Current, "data", &json!({"input_ids": ids}).to_string()).unwrap();
    for (contents, format) in [(json!({"text": text}).to_string(), "JSON Lines"), (text, "text")] {
        let data = read(Rules::Current, "data", &contents).unwrap().summary;
        assert_eq!(
            (&*data.files[0].1, data.tokens, data.fingerprint),
            (format, 70_003, expected.summary.fingerprint)
        );
    }
}

#[test]
fn a_field_that_would_change_the_loss_is_refused() {
    let chat = json!([{"role": "user", "content": "a"}]);
    for (row, name) in [
        (json!({"input_ids": [4, 5], "loss_mask": [0, 1]}), "loss_mask"),
        (json!({"input_ids": [4, 5, 4], "position_ids": [0, 1, 0]}), "position_ids"),
        (json!({"input_ids": [4, 5, 4], "seq_lengths": [2, 1]}), "seq_lengths"),
        (json!({"text": "a", "loss_mask": [0, 1]}), "loss_mask"),
        (json!({"text": "a", "labels": [-100, 5]}), "labels"),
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
        assert_eq!(
            read(Rules::Version1, name, &contents).unwrap().summary.fingerprint,
            fingerprint,
            "{name}"
        );
    }
}
