//! The tokens of prompts and conversations, and which of them are answers.
//!
//! A template need not mark the answers. Rendering a conversation once more, with a mark in the place of one message's text, shows where
//! that text lies, even if the template trims it or treats the last turn in its own way.

use std::ops::Range;

use minijinja::Value as Variable;
use serde_json::{Map, Value};

use super::{Tokenizer, literal::Controls};
use crate::{Result, chat::ChatTemplate};

/// A private-use character, which no template writes or trims.
const MARK: &str = "\u{f8ff}";
const ASSISTANT: &str = "assistant";

/// Gives each id of an example with whether it belongs to an answer.
pub struct Examples<'a> {
    tokenizer: &'a Tokenizer,
    template: Result<&'a ChatTemplate, String>,
    /// What a user's text may not spell. An answer may use the template's markup, such as `<think>`, but no special token.
    controls: Controls<'a>,
    special: Controls<'a>,
    /// The ids that end a turn of the assistant.
    endings: Vec<u32>,
}

impl<'a> Examples<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Result<Self> {
        let template = tokenizer.template().map_err(|error| error.to_string());
        let [controls, special] = [template.as_ref().map_or("", |own| &own.source), ""]
            .map(|source| Controls::new(tokenizer, source));
        let endings = tokenizer.end_ids()?.to_vec();
        let mut examples = Examples { tokenizer, template, controls, special, endings };
        examples.endings.extend([2, 3].map(|turns| examples.end_of_turn(turns)).into_iter().flatten());
        Ok(examples)
    }

    /// The control token that follows the answer in a conversation of so many `turns`. The last turn may have its own.
    fn end_of_turn(&self, turns: usize) -> Option<u32> {
        let all = [["user", "a"], [ASSISTANT, MARK], ["user", "a"]].map(|turn| turn.map(String::from));
        let text = self.template.as_ref().ok()?.render(&all[..turns]).ok()?;
        let ids = self.tokenizer.encode_verbatim(text.rsplit_once(MARK)?.1.trim_start()).ok()?;
        ids.first().copied().filter(|&id| self.controls.has(id))
    }

    /// Whether the tokenizer has a chat template, even a faulty one.
    pub fn has_template(&self) -> bool {
        !self.template.as_ref().is_err_and(|error| error.contains("has no chat template"))
    }

    /// The two texts as one document. The answer is the `completion` with the end-of-text token.
    pub fn completion(&self, prompt: &str, completion: &str) -> Result<Vec<(u32, bool)>> {
        let tokens = self.controls.tokens(&format!("{prompt}{completion}"), &Default::default())?;
        let (ids, end_ids) = (tokens.get_ids(), self.tokenizer.end_ids()?);
        let mut all = Vec::from_iter(self.tokenizer.missing_opening(ids).iter().map(|&id| (id, false)));
        all.extend(ids.iter().zip(tokens.get_offsets()).map(|(&id, &(_, end))| (id, end > prompt.len())));
        all.extend(self.tokenizer.missing_closing(ids).iter().map(|&id| (id, true)));
        if !all.last().is_some_and(|(id, is_answer)| *is_answer && end_ids.contains(id)) {
            all.extend(end_ids.first().map(|&id| (id, true)));
        }
        Ok(all)
    }

    /// The `messages` in the chat template, which also gets the `variables`, such as `tools`. The answers are the assistant's
    /// turns from the message `first` on, each with its end-of-turn token.
    pub fn conversation(
        &self,
        mut messages: Vec<Value>,
        first: usize,
        variables: &Map<String, Value>,
    ) -> Result<Vec<(u32, bool)>> {
        let (template, variables) = (self.template.clone()?, Variable::from_serialize(variables));
        let mut places = Vec::new();
        for message in &mut messages {
            let controls = if message["role"] == ASSISTANT { &self.special } else { &self.controls };
            texts_in(message, &mut |text| places.push((text, controls)));
        }
        let (hidden, stand_ins) =
            Controls::hide(&Vec::from_iter(places.iter().map(|(text, own)| (text.as_str(), *own))))?;
        places.into_iter().zip(hidden).for_each(|((text, _), hidden)| *text = hidden);

        let turns = Vec::from_iter(messages.iter().map(Variable::from_serialize));
        let text = template.render_with(&turns, false, &variables)?;
        let tokens = self.controls.tokens(&text, &stand_ins)?;
        let (ids, offsets) = (tokens.get_ids(), tokens.get_offsets());
        let mut all = Vec::from_iter(ids.iter().map(|&id| (id, false)));
        for (index, message) in
            messages.iter().enumerate().skip(first).filter(|(_, own)| own["role"] == ASSISTANT)
        {
            let (bytes, has_calls) = locate(template, &variables, &turns, (index, message), &text)
                .ok_or_else(|| {
                    format!("the chat template does not show where message {} begins", index + 1)
                })?;
            let start = offsets.partition_point(|&(_, end)| end <= bytes.start);
            let end = offsets.partition_point(|&(start, _)| start < bytes.end).max(start);
            // The arguments of a call lie between its name and the end of the turn.
            let is_blank =
                |at: usize| text.get(offsets[at].0..offsets[at].1).is_some_and(|own| own.trim().is_empty());
            let ends_turn = |at: &usize| self.endings.contains(&ids[*at]);
            let last =
                (end..ids.len()).find(|at| ends_turn(at) || !(has_calls || is_blank(*at))).filter(ends_turn);
            all[start..last.map_or(end, |last| last + 1)].iter_mut().for_each(|token| token.1 = true);
        }
        Ok(all)
    }
}

/// The bytes of the whole `text` from where the model would begin to write the `message` at `index` to the end of its words, or
/// else to the name of its last call of a tool, and whether that is so.
fn locate(
    template: &ChatTemplate,
    variables: &Variable,
    turns: &[Variable],
    (index, message): (usize, &Value),
    text: &str,
) -> Option<(Range<usize>, bool)> {
    let place_of = |pointer: &str| {
        let (mut message, mut marked) = (message.clone(), turns.to_vec());
        *message.pointer_mut(pointer)? = MARK.into();
        marked[index] = Variable::from_serialize(message);
        let other = template.render_with(&marked, false, variables).ok().filter(|other| other != text)?;
        let (own, other) = (text.as_bytes(), other.as_bytes());
        let start = own.iter().zip(other).take_while(|(a, b)| a == b).count();
        let after = own[start..].iter().rev().zip(other[start..].iter().rev()).take_while(|(a, b)| a == b);
        Some(start..own.len() - after.count())
    };
    let prompt = template.render_with(&turns[..index], true, variables).ok();
    let prompted = prompt.filter(|prompt| text.starts_with(prompt)).map(|prompt| prompt.len());
    let last = message["tool_calls"].as_array().and_then(|calls| calls.len().checked_sub(1));
    let call = last.and_then(|last| {
        ["/function", ""].iter().find_map(|within| place_of(&format!("/tool_calls/{last}{within}/name")))
    });
    let (call, words) = (call.map(|name| name.start), place_of("/content"));
    let start = [prompted, words.as_ref().map(|words| words.start), call].into_iter().flatten().min()?;
    Some((start..call.or(words.map(|words| words.end)).unwrap_or(start), call.is_some()))
}

pub(super) fn texts_in<'v>(value: &'v mut Value, take: &mut impl FnMut(&'v mut String)) {
    match value {
        Value::String(text) => take(text),
        Value::Array(items) => items.iter_mut().for_each(|item| texts_in(item, take)),
        Value::Object(fields) => fields.values_mut().for_each(|item| texts_in(item, take)),
        _ => {}
    }
}
