//! What the fields of a row mean.

use std::borrow::Cow;

use serde_json::{Map, Value};
use shardstep_models::models::Examples;

use super::{
    Reading,
    messages::{message, messages, without_nulls},
    source::NO_TOKENIZER,
};
use crate::{Error, Result};

pub(super) type Object = Map<String, Value>;

/// The label of a token that is no target.
const IGNORED: f64 = -100.0;
/// An example is tokenised at once, which takes over a hundred times its size.
const MOST_EXAMPLE_BYTES: usize = 4 << 20;
/// The fields that each kind of row needs. The first kind that fits is the row's.
const KINDS: [&[&str]; 6] = [
    &["input_ids"],
    &["messages"],
    &["conversations"],
    &["prompt", "completion"],
    &["instruction", "output"],
    &["text"],
];
const FURTHER_FIELDS: [&str; 8] =
    ["labels", "input", "system", "history", "tools", "chat_template_kwargs", "position_ids", "seq_lengths"];
const LOSS_MASKS: [&str; 2] = ["completion_mask", "assistant_masks"];

/// A row as ids.
pub(super) struct Tokens {
    pub ids: Vec<u32>,
    /// Which are targets, in a row that must stay in one piece. A document has none.
    pub answers: Option<Vec<bool>>,
}

pub(super) struct RowReader<'a> {
    reading: &'a Reading<'a>,
    examples: Option<Examples<'a>>,
}

fn is_named(key: &str, name: &str) -> bool {
    key.trim().eq_ignore_ascii_case(name.trim())
}

fn field<'a>(row: &'a Object, name: &str) -> Option<&'a Value> {
    let value = row.get(name).or_else(|| Some(row.iter().find(|(key, _)| is_named(key, name))?.1));
    value.filter(|value| !value.is_null())
}

/// A field that is a list or an object. A table has it as JSON in a cell, which may be empty.
fn nested<'a>(row: &'a Object, name: &str) -> Result<Option<Cow<'a, Value>>, String> {
    match field(row, name) {
        Some(Value::String(text)) if text.trim().is_empty() => Ok(None),
        Some(Value::String(text)) => match serde_json::from_str(text) {
            Ok(value) => Ok(Some(Cow::Owned(value))),
            Err(error) => Err(format!("has text in `{name}` that is not JSON: {error}")),
        },
        value => Ok(value.map(Cow::Borrowed)),
    }
}

/// A field that is a string, or else absent.
fn text<'a>(row: &'a Object, name: &str) -> Result<&'a str, String> {
    field(row, name)
        .map_or(Some(""), Value::as_str)
        .ok_or_else(|| format!("has a `{name}` that is not a string"))
}

fn is_mask(name: &str) -> bool {
    name.ends_with("_mask") || name.ends_with("_masks")
}

fn is_off(mark: &Value) -> bool {
    mark.as_f64() == Some(0.0) || *mark == false
}

fn untokenizable(error: Error) -> String {
    format!("cannot be tokenized: {error}")
}

impl<'a> RowReader<'a> {
    pub fn new(reading: &'a Reading<'a>) -> Result<Self> {
        Ok(RowReader { reading, examples: reading.tokenizer.map(|own| own.examples()).transpose()? })
    }

    /// Whether the column with this `name` may change a row's tokens.
    pub fn reads(&self, name: &str) -> bool {
        let own = self.reading.options.text_field.as_deref();
        let mut known = KINDS.into_iter().flatten().copied().chain(FURTHER_FIELDS).chain(own);
        known.any(|known| is_named(name, known)) || is_mask(name)
    }

    /// Refuses the `names` of a file's columns if they make no kind of row.
    pub fn check_columns(&self, names: &[&str]) -> Result<(), String> {
        self.kind(names, |name| names.iter().any(|own| is_named(own, name))).map(drop)
    }

    /// The first field of the kind of a row that `has` some, which have these `names`.
    fn kind(&self, names: &[&str], has: impl Fn(&str) -> bool) -> Result<&str, String> {
        let (found, wanted) = match self.reading.options.text_field.as_deref() {
            Some(name) => (has(name).then_some(name), format!("no `{name}`")),
            None => (
                KINDS.iter().find(|fields| fields.iter().all(|name| has(name))).map(|fields| fields[0]),
                "no `messages`, `prompt` with `completion`, `instruction` with `output`, `text` or `input_ids`".into(),
            ),
        };
        found.ok_or_else(|| {
            let names = Vec::from_iter(
                names.iter().take(8).map(|name| format!("`{:.40}`", name.escape_debug().to_string())),
            );
            let only = if names.is_empty() { String::new() } else { format!(", only {}", names.join(", ")) };
            format!("has {wanted}{only}; --text-field names the column to train on")
        })
    }

    pub fn tokens(&self, row: &Object) -> Result<Tokens, String> {
        let names =
            Vec::from_iter(row.iter().filter(|field| !field.1.is_null()).map(|field| field.0.as_str()));
        let is_list = |name: &str| ["input_ids", "messages", "conversations"].contains(&name);
        let has = |name: &str| field(row, name).is_some_and(|value| !is_list(name) || value != "");
        let (name, options) = (self.kind(&names, has)?, &self.reading.options);
        let is_listed = |name: &str| field(row, name).is_some_and(Value::is_array);
        if !options.learns_prompts || name == "input_ids" {
            check_marks(row, name == "input_ids")?;
        }
        let marked = match name {
            "input_ids" => return given_ids(row, options.learns_prompts),
            _ if is_list(name) || (options.text_field.is_some() && is_listed(name)) => {
                let turns = messages(name, &nested(row, name)?.unwrap_or_default())?;
                self.conversation(row, turns, 0)
            }
            _ if options.text_field.is_some() || name == "text" => return self.document(text(row, name)?),
            "prompt" if is_listed("prompt") || is_listed("completion") => {
                let [prompt, completion] =
                    ["prompt", "completion"].map(|name| messages(name, field(row, name).unwrap_or_default()));
                let (prompt, completion) = (prompt?, completion?);
                self.conversation(row, [&prompt[..], &completion].concat(), prompt.len())
            }
            "prompt" => self.completion(text(row, "prompt")?, text(row, "completion")?),
            _ => self.instruction(row),
        }?;
        let (ids, answers) =
            marked.into_iter().map(|(id, is_answer)| (id, is_answer || options.learns_prompts)).unzip();
        Ok(Tokens { ids, answers: Some(answers) })
    }

    fn document(&self, text: &str) -> Result<Tokens, String> {
        let mut document = self.reading.tokenizer.ok_or(NO_TOKENIZER)?.document().map_err(untokenizable)?;
        let mut ids = document.push(text).map_err(untokenizable)?;
        ids.extend(document.finish().map_err(untokenizable)?);
        Ok(Tokens { ids, answers: None })
    }

    /// The encoder for an example of so many `bytes`.
    fn examples(&self, bytes: usize) -> Result<&Examples<'a>, String> {
        if bytes > MOST_EXAMPLE_BYTES {
            return Err(format!("has a prompt and an answer of over {} MiB", MOST_EXAMPLE_BYTES >> 20));
        }
        Ok(self.examples.as_ref().ok_or(NO_TOKENIZER)?)
    }

    fn completion(&self, prompt: &str, completion: &str) -> Result<Vec<(u32, bool)>, String> {
        self.examples(prompt.len() + completion.len())?.completion(prompt, completion).map_err(untokenizable)
    }

    /// The answers are among the `turns` from `first` on.
    fn conversation(
        &self,
        row: &Object,
        mut turns: Vec<Value>,
        mut first: usize,
    ) -> Result<Vec<(u32, bool)>, String> {
        let system = field(row, "system").and_then(Value::as_str).filter(|system| !system.is_empty());
        if let Some(system) = system.filter(|_| turns.first().is_some_and(|turn| turn["role"] != "system")) {
            turns.insert(0, message("system", system));
            first += 1;
        }
        let examples =
            self.examples(turns.iter().map(|turn| turn["content"].as_str().map_or(0, str::len)).sum())?;
        if !examples.has_template() {
            return Err(
                "is a conversation, but the model has no chat template; give --tokenizer one that has".into(),
            );
        }
        if turns.is_empty() {
            return Ok(Vec::new());
        }
        let further = nested(row, "chat_template_kwargs")?.map(|all| without_nulls(&all));
        let mut variables = further.as_ref().and_then(Value::as_object).cloned().unwrap_or_default();
        variables.extend(nested(row, "tools")?.map(|tools| ("tools".into(), without_nulls(&tools))));
        examples.conversation(turns, first, &variables).map_err(untokenizable)
    }

    /// Alpaca's fields are a conversation, or without a chat template a prompt with headings.
    fn instruction(&self, row: &Object) -> Result<Vec<(u32, bool)>, String> {
        let (instruction, input, output) =
            (text(row, "instruction")?, text(row, "input")?, text(row, "output")?);
        if nested(row, "history")?.is_some_and(|turns| turns.get(0).is_some()) {
            return Err("has a `history`, which is not supported; give the row as `messages`".into());
        }
        let with_input = |heading: &str| {
            if input.is_empty() { instruction.into() } else { format!("{instruction}\n\n{heading}{input}") }
        };
        if self.examples(0)?.has_template() {
            return self.conversation(
                row,
                vec![message("user", &with_input("")), message("assistant", output)],
                0,
            );
        }
        let system = Some(text(row, "system")?)
            .filter(|own| !own.is_empty())
            .map_or(String::new(), |own| format!("{own}\n\n"));
        self.completion(
            &format!("{system}### Instruction:\n{}\n\n### Response:\n", with_input("### Input:\n")),
            output,
        )
    }
}

/// The `input_ids` without the padding that a mask marks, and with the targets that `labels` and the masks of the loss leave.
fn given_ids(row: &Object, learns_all: bool) -> Result<Tokens, String> {
    let ids = nested(row, "input_ids")?.unwrap_or_default();
    let ids = ids.as_array().ok_or("has `input_ids` that are not a list")?;
    let beside = |name: &str| match nested(row, name)? {
        Some(list) if list.as_array().is_none_or(|list| list.len() != ids.len()) => {
            Err(format!("has a `{name}` field that is not a list as long as `input_ids`"))
        }
        list => Ok(list),
    };
    let (padding, labels, masks) =
        (beside("attention_mask")?, beside("labels")?, [beside(LOSS_MASKS[0])?, beside(LOSS_MASKS[1])?]);
    let (mut kept, mut answers) = (Vec::with_capacity(ids.len()), Vec::with_capacity(ids.len()));
    for (at, id) in
        ids.iter().enumerate().filter(|(at, _)| !padding.as_ref().is_some_and(|mask| is_off(&mask[at])))
    {
        kept.push(token_id(id)?);
        let label = labels.as_ref().map_or(id, |labels| &labels[at]).as_f64();
        if label != id.as_f64() && label != Some(IGNORED) {
            return Err(
                "has `labels` that differ from its `input_ids` and are not -100; they must not be shifted"
                    .into(),
            );
        }
        answers.push(label != Some(IGNORED) && !masks.iter().flatten().any(|mask| is_off(&mask[at])));
    }
    let has_prompt = answers.iter().skip(1).any(|is_answer| !is_answer);
    Ok(Tokens {
        ids: kept,
        answers: has_prompt.then(|| if learns_all { vec![true; answers.len()] } else { answers }),
    })
}

pub(super) fn token_id(id: &Value) -> Result<u32, String> {
    let whole = id.as_f64().filter(|id| id.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(id));
    Ok(whole
        .ok_or_else(|| format!("has {:.40} among its `input_ids`, which is no token id", id.to_string()))?
        as u32)
}

/// Refuses a list that marks tokens in a way that is not followed.
fn check_marks(row: &Object, has_ids: bool) -> Result<(), String> {
    let padding = field(row, "attention_mask");
    let is_kept = |at: usize| !padding.and_then(|mask| mask.get(at)).is_some_and(is_off);
    for (name, value) in row {
        let list = value.as_array().map_or(&[][..], Vec::as_slice);
        let mut kept = list.iter().enumerate().filter(|(at, _)| is_kept(*at)).map(|(_, item)| item);
        let problem = match name.as_str() {
            "attention_mask" | "special_tokens_mask" => continue,
            name if has_ids && (name == "labels" || LOSS_MASKS.contains(&name)) => continue,
            "labels" if kept.clone().any(|label| label.as_f64() == Some(IGNORED)) => {
                "keeps tokens out of the loss, but it has no `input_ids`"
            }
            "position_ids" if kept.clone().skip(1).any(is_off) => {
                "packs several documents; give them apart, with --pack"
            }
            "seq_lengths" if list.len() > 1 => "packs several documents; give them apart, with --pack",
            name if is_mask(name) && kept.any(is_off) => {
                "keeps tokens out of the loss; give `input_ids` with a `completion_mask`"
            }
            _ => continue,
        };
        return Err(format!("has a `{}` field that {problem}", name.escape_debug()));
    }
    Ok(())
}
