use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{windows::STRIDE, *};

pub fn added(id: u32, spelling: &str, is_special: bool) -> Value {
    json!({"id": id, "content": spelling, "special": is_special,
           "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
}

/// A SentencePiece tokenizer as Llama 2 has, saved with truncation on. The byte `b` has the id `10 + b`.
pub fn sentencepiece() -> Value {
    serde_json::from_slice(&fs::read("../tests/sentencepiece.json").unwrap()).unwrap()
}

/// A model's folder with these JSON files, and its tokenizer.
pub fn folder_with(files: &[(&str, Value)]) -> (TempDir, Tokenizer) {
    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in [("tokenizer.json", sentencepiece())].iter().chain(files) {
        fs::write(folder.path().join(name), contents.to_string()).unwrap();
    }
    let tokenizer = Tokenizer::read(folder.path()).unwrap().unwrap();
    (folder, tokenizer)
}

fn document(tokenizer: &Tokenizer, end_ids: &[u32], text: &str) -> Result<Vec<u32>> {
    let mut document = Document::new(tokenizer, end_ids);
    Ok([document.push(text)?, document.finish()?].concat())
}

#[test]
fn a_prompt_is_never_truncated_and_has_one_bos() {
    let (_folder, tokenizer) = folder_with(&[]);
    for text in ["a a€", "<s>a a€"] {
        assert_eq!(tokenizer.encode(text).unwrap(), [1, 5, 5, 236, 140, 182]);
    }
    assert_eq!(tokenizer.encode("a<s>").unwrap(), [1, 5, 1]);
}

#[test]
fn a_stream_keeps_spaces_and_whole_characters() {
    let (_folder, tokenizer) = folder_with(&[]);
    let mut stream = tokenizer.stream(&[4]);
    let pieces = [5, 236, 140, 182, 5, 236].map(|id| stream.push(id).unwrap());
    assert_eq!(pieces, [" a", "", "", "€", " a", ""]);
    assert_eq!(stream.pending().unwrap(), "\u{fffd}");
}

#[test]
fn a_stream_holds_back_what_may_become_a_stop_string() {
    let (_folder, tokenizer) = folder_with(&[]);
    let run = |stops: &[&str], text: &str| {
        let mut stream = tokenizer.stream(&[4]).stop_at(stops.iter().copied());
        let pieces = Vec::from_iter(text.bytes().map(|byte| stream.push(10 + u32::from(byte)).unwrap()));
        (pieces.join("|") + "/" + &stream.finish().unwrap(), stream.is_stopped())
    };
    assert_eq!(run(&["xxy"], "xxxyz"), ("||x||/".into(), true));
    assert_eq!(run(&["xy", ""], "xzx"), ("|xz|/x".into(), false));
    assert_eq!(run(&["y", "€y"], "x€y"), ("x||||/".into(), true));
}

#[test]
fn the_context_of_a_long_prompt_begins_with_a_whole_character() {
    let (_folder, tokenizer) = folder_with(&[]);
    let mut stream = tokenizer.stream(&[236, 140, 182].repeat(20));
    assert_eq!([236, 140, 182].map(|id| stream.push(id).unwrap()), ["", "", "€"]);
}

#[test]
fn a_token_has_its_space_and_its_part_of_a_character() {
    let (_folder, tokenizer) = folder_with(&[]);
    assert_eq!([5, 236].map(|id| tokenizer.token_bytes(id).unwrap()), [&b" a"[..], b"\xe2"]);
    let model = json!({"type": "BPE", "vocab": {"Ġa": 0, "ĠâĤ": 1, "Ń": 2}, "merges": []});
    let decoder = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    let (_folder, tokenizer) =
        folder_with(&[("tokenizer.json", json!({"model": model, "decoder": decoder}))]);
    assert_eq!([0, 1, 2].map(|id| tokenizer.token_bytes(id).unwrap()), [&b" a"[..], b" \xe2\x82", b"\xad"]);
}

#[test]
fn special_tokens_are_found_in_each_file() {
    let (config, map) = ("tokenizer_config.json", "special_tokens_map.json");
    let decoder = json!({"266": added(266, "<t>", true), "2": added(2, "</s>", true)});
    for files in [
        &[(config, json!({"eos_token": "</s>", "additional_special_tokens": ["<t>"]}))][..],
        &[
            (config, json!({"eos_token": "b"})),
            (map, json!({"eos_token": {"content": "</s>"}, "pad_token": "<t>"})),
        ],
        &[(config, json!({"added_tokens_decoder": decoder})), (map, json!({"eos_token": "a"}))],
        &[("added_tokens.json", json!({"<t>": 266})), (config, json!({"tokenizer_class": "LlamaTokenizer"}))],
    ] {
        assert_eq!(folder_with(files).1.encode("a</s><t>").unwrap(), [1, 5, 2, 266], "{files:?}");
    }
}

#[test]
fn llamas_class_places_space_marks_by_its_settings() {
    for (settings, expected) in [
        (json!({"tokenizer_class": "PreTrainedTokenizerFast"}), [1, 5, 1, 5]),
        (json!({"tokenizer_class": "LlamaTokenizer"}), [1, 5, 1, 4]),
        (json!({"tokenizer_class": "LlamaTokenizerFast", "legacy": true}), [1, 5, 1, 5]),
        (json!({"tokenizer_class": "LlamaTokenizer", "add_prefix_space": false}), [1, 4, 1, 4]),
    ] {
        assert_eq!(folder_with(&[("tokenizer_config.json", settings)]).1.encode("a<s>a").unwrap(), expected);
    }
}

#[test]
fn a_document_has_one_bos_and_one_end() {
    let (_folder, tokenizer) = folder_with(&[
        ("tokenizer_config.json", json!({"eos_token": "</s>", "pad_token": "<t>"})),
        ("config.json", json!({"eos_token_id": [266, 9999]})),
    ]);
    let end_ids = tokenizer.end_ids().unwrap();
    assert_eq!(end_ids, [2, 266]);
    for (text, expected) in [
        ("a", &[1, 5, 2][..]),
        ("<s>a</s>", &[1, 5, 2]),
        ("a<t>", &[1, 5, 266]),
        ("a</s>\n", &[1, 5, 2, 3, 20]),
        ("a</s>a", &[1, 5, 2, 5, 2]),
        ("", &[]),
    ] {
        assert_eq!(document(&tokenizer, end_ids, text).unwrap(), expected, "{text:?}");
    }
}

#[test]
fn a_long_document_has_the_tokens_of_the_whole_text() {
    let mut in_threes = sentencepiece();
    let split =
        json!({"type": "Split", "pattern": {"Regex": "a{1,3}"}, "behavior": "Isolated", "invert": false});
    (in_threes["normalizer"], in_threes["pre_tokenizer"]) = (Value::Null, split);
    let mut closed = sentencepiece();
    closed["post_processor"] = json!({"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]});

    let words = ["a", " ", "aaa", "€", "<s>", "b\n", "  ", "🙂"];
    let mixed =
        (0..STRIDE as u64).map(|at| words[xxhash_rust::xxh3::xxh3_64(&at.to_le_bytes()) as usize % 8]);
    let texts =
        [mixed.collect(), "a ".repeat(STRIDE / 2) + "a", "a".repeat(2 * STRIDE + 5), " ".repeat(STRIDE + 9)];
    for file in [sentencepiece(), in_threes, closed] {
        let (_folder, tokenizer) = folder_with(&[("tokenizer.json", file)]);
        for text in &texts {
            let is_same = document(&tokenizer, &[], text).unwrap() == tokenizer.encode(text).unwrap();
            assert!(is_same, "{text:.20?}");
        }
    }
}

#[test]
fn a_word_may_span_windows_up_to_a_limit() {
    let model = json!({"type": "WordLevel", "vocab": {"?": 0, "a": 1}, "unk_token": "?"});
    let (_folder, tokenizer) = folder_with(&[("tokenizer.json", json!({"model": model}))]);
    assert_eq!(document(&tokenizer, &[], &"b".repeat(3 * STRIDE)).unwrap(), [0]);
    let error = document(&tokenizer, &[], &"b".repeat(17 * STRIDE)).unwrap_err();
    assert!(error.to_string().contains("a word or a gap of about 1 MiB"), "{error}");
}
