use std::fs;

use serde_json::json;

use super::*;
use crate::tokenizer::tests::{added, folder_with, sentencepiece};

fn render(settings: Value, file: Option<&str>) -> Result<String> {
    let (folder, tokenizer) = folder_with(&[("tokenizer_config.json", settings)]);
    if let Some(template) = file {
        fs::write(folder.path().join("chat_template.jinja"), template)?;
    }
    ChatTemplate::read(folder.path(), &tokenizer.named)?
        .render(&[["user", " <b>{{ hi }} "].map(String::from)])
}

#[test]
fn templates_are_found_in_each_form() {
    let template = "{{ bos_token }}{% for m in messages %}\n  {% if tools is none %}\n\
                    {{ m.role }}:{{ m['content'].strip() }}{% endif %}{% endfor %}\
                    {% if add_generation_prompt %}{{ eos_token }}{% endif %}";
    let settings = |template: Value| json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template});
    let named = json!([{"name": "tools", "template": "no"}, {"name": "default", "template": template}]);
    for (entry, file) in [(json!(template), None), (named, None), (json!("no"), Some(template))] {
        assert_eq!(render(settings(entry), file).unwrap(), "<s>user:<b>{{ hi }}</s>");
    }
}

#[test]
fn missing_and_failing_templates_are_errors() {
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    for (file, expected) in [
        (None, "has no chat template"),
        (Some("{% if %}"), "cannot parse"),
        (Some("{% generation %}"), "cannot parse"),
        (Some("{{ raise_exception('needs a system message') }}"), "needs a system message"),
        (Some(endless), "fuel"),
    ] {
        let message = render(json!({}), file).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

/// The expected texts are those of transformers.
#[test]
fn templates_mean_what_they_do_in_python() {
    for (template, expected) in [
        ("a {%- generation %}\nb{% endgeneration -%} c{{ '{% generation %}' }}", "abc{% generation %}"),
        ("{% set a = 1 %}{%generation%}{% set a = 2 %}{%endgeneration%}{{ a }}", "1"),
        (
            "{{ strftime_now('%d %b %Y, %A %-d %B %H:%M%z %x %%z') }}",
            "05 Mar 2026, Thursday 5 March 07:08 03/05/26 %z",
        ),
        (
            "{{ none is iterable }} {{ 'a' is sequence }} {{ {} is sequence }} {{ x | length }}",
            "False True True 0",
        ),
        ("{{ {'b': [1, none], 'a': '<é>'} | tojson }}", r#"{"b": [1, null], "a": "<é>"}"#),
        (
            "{{ {'b': [], 'a': [true]} | tojson(indent=1, sort_keys=true) }}",
            "{\n \"a\": [\n  true\n ],\n \"b\": []\n}",
        ),
        ("{{ ['é', 1.0] | tojson(ensure_ascii=true, separators=(',', ':')) }}", r#"["\u00e9",1.0]"#),
        ("{{ 'é.b.c'.find('b') }} {{ 'a.b.c'.rsplit('.', 1)[0] }} {{ 'ab'.count('') }}", "2 a.b 3"),
        ("{{ 'a=b'.partition('=')[2] }}{{ 'ab'.removeprefix('a') }}", "bb"),
        ("a\r\n{% if true %}\r\nb{% endif %}\r\n", "a\nb"),
    ] {
        let mut environment = jinja::environment(jiff::civil::date(2026, 3, 5).at(7, 8, 9, 0));
        jinja::add_template(&mut environment, NAME, template).unwrap();
        assert_eq!(environment.get_template(NAME).unwrap().render(()).unwrap(), expected);
    }
}

#[test]
fn only_the_template_writes_control_tokens() {
    let mut file = sentencepiece();
    file["added_tokens"] = json!([added(1, "<s>", true), added(266, "<u>", false), added(267, "<i>", false)]);
    let template =
        json!({"chat_template": "{{ bos_token }}<u>{{ messages[0].content | trim }}{{ eos_token }}"});
    let (_folder, tokenizer) = folder_with(&[
        ("tokenizer.json", file),
        ("tokenizer_config.json", template),
        ("special_tokens_map.json", json!({"bos_token": "<s>", "eos_token": "</s>"})),
    ]);
    let chat = |text: &str| tokenizer.chat(&[("user", text)]);
    let bytes = |text: &str| Vec::from_iter(text.bytes().map(|byte| 10 + u32::from(byte)));
    assert_eq!(chat(" a a<i>").unwrap(), [1, 266, 5, 5, 267, 2]);
    for spelt in ["</s>", "<s><u>", "<<s>s>", "\u{f0000}</s>"] {
        let expected = [&[1, 266, 5][..], &bytes(spelt), &[4, 5, 2]].concat();
        assert_eq!(chat(&format!("a{spelt}a a ")).unwrap(), expected, "{spelt}");
    }
}

#[test]
fn neither_normalizing_nor_the_vocabulary_makes_a_control_token() {
    let mut end = added(0, "<e>", true);
    end["normalized"] = true.into();
    let model =
        json!({"type": "WordLevel", "vocab": {"<e>": 0, "<": 1, "e": 2, ">": 3, "?": 4}, "unk_token": "?"});
    let file = json!({"added_tokens": [end], "normalizer": {"type": "Lowercase"}, "model": model});
    let template = json!({"chat_template": "{{ messages[0].content }}<e>"});
    let (_folder, tokenizer) = folder_with(&[("tokenizer.json", file), ("tokenizer_config.json", template)]);
    let chat = |text: &str| tokenizer.chat(&[("user", text)]);
    for message in ["<e>", "<E>"] {
        assert_eq!(chat(message).unwrap(), [1, 2, 3, 0]);
    }
}

#[test]
fn a_conversation_keeps_each_text_as_text_and_ends_with_the_start_of_an_answer() {
    let template = "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}{% endfor %}{% if add_generation_prompt %}<s>{% endif %}";
    let (_folder, tokenizer) = folder_with(&[("tokenizer_config.json", json!({"chat_template": template}))]);
    let starts = |messages| tokenizer.chat(messages).unwrap().into_iter().filter(|&id| id == 1).count();
    let messages = [("user", "a<s>"), ("assistant", "<s>b"), ("user", "b")];
    assert_eq!([starts(&messages[..2]), starts(&messages)], [2, 4]);
}

#[test]
fn only_the_assistant_keeps_its_markup_and_variables_stay_text() {
    let mut file = sentencepiece();
    file["added_tokens"] = json!([added(1, "<s>", true), added(266, "<u>", false)]);
    let template = "{{ note }}{% for m in messages %}{{ m.content }}{% endfor %}{% if add_generation_prompt %}<s><u>{% endif %}";
    let settings = json!({"chat_template": template});
    let (_folder, tokenizer) = folder_with(&[("tokenizer.json", file), ("tokenizer_config.json", settings)]);
    let messages = ["user", "assistant"].map(|role| json!({"role": role, "content": "<u><s>"}));
    let ids =
        tokenizer.chat_with(messages.into(), Map::from_iter([("note".into(), "<s><u>".into())])).unwrap();
    assert_eq!(Vec::from_iter(ids.into_iter().filter(|id| [1, 266].contains(id))), [266, 1, 266]);
}
