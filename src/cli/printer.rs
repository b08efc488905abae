//! Printing answers in the order of their prompts, as early as that order allows.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    sync::mpsc::Receiver,
};

use serde::Serialize;
use shardstep::DType;
use shardstep::models::{Logprobs, Prompt, Result, Stop, Tokenizer};

use super::{
    answer::{Answer, finite},
    driver::{ENGINE_STOPPED, Orders, Report},
    output::{may_be_terminal, unwritable, without_controls},
    sampling::Choosing,
};

/// A line of `--json`.
#[derive(Serialize)]
struct Record<'a> {
    prompt_ids: &'a [u32],
    ids: &'a [u32],
    text: Option<&'a str>,
    finish_reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<Vec<Chosen>>,
}

#[derive(Serialize)]
struct Chosen {
    logprob: f32,
    top: Vec<Likely>,
}

#[derive(Serialize)]
struct Likely {
    id: u32,
    logprob: f32,
}

impl From<&Logprobs> for Chosen {
    fn from(logprobs: &Logprobs) -> Self {
        let top = logprobs.top.iter().map(|&(id, logprob)| Likely { id, logprob: finite(logprob) });
        Chosen { logprob: finite(logprobs.chosen), top: top.collect() }
    }
}

/// Streams the first unfinished answer, and holds back the later ones.
pub struct Printer<'a> {
    /// Whether the output may reach a terminal.
    is_shown: bool,
    json: bool,
    tokenizer: Option<&'a Tokenizer>,
    stops: &'a [String],
    /// The model's context, and the type that it computes in.
    context: usize,
    dtype: DType,
    /// Whether an answer's text goes on from its prompt's, with a space where one belongs, or stands alone.
    pub continues: bool,
}

impl<'a> Printer<'a> {
    pub fn new(
        json: bool,
        tokenizer: Option<&'a Tokenizer>,
        choosing: &'a Choosing,
        context: usize,
        dtype: DType,
    ) -> Self {
        Printer {
            is_shown: may_be_terminal(),
            json,
            tokenizer,
            stops: &choosing.stop,
            context,
            dtype,
            continues: true,
        }
    }

    /// Prints the answers to `prompts`, which the engine has under the ids from `first` on, and passes on each one's text.
    pub fn print(
        &self,
        first: usize,
        prompts: &[Prompt],
        orders: &Orders,
        reports: &Receiver<Report>,
        mut take: impl FnMut(String),
    ) -> Result {
        let mut answers = BTreeMap::new();
        for (index, prompt) in prompts.iter().enumerate() {
            // Every line carries its prompt's number, so no generated text can pass for another answer.
            let label = if prompts.len() > 1 { format!("[{}] ", index + 1) } else { String::new() };
            let (id, mut start, mut shown) = (first + index, &*label, 0);
            let answer = loop {
                if let Some(answer) = answers.get(&id).filter(|_| !self.json) {
                    let Answer { text, .. } = answer;
                    let new = text[shown..].replace('\n', &format!("\n{label}"));
                    self.write(format!("{}{new}", std::mem::take(&mut start)))?;
                    shown = text.len();
                }
                if answers.get(&id).is_some_and(|answer| answer.stop.is_some())
                    && let Some(answer) = answers.remove(&id)
                {
                    break answer;
                }
                let events = reports.recv().map_err(|_| ENGINE_STOPPED)?.events;
                for event in events.into_iter().filter(|event| event.prompt >= id) {
                    let own = event.prompt;
                    let context = if self.continues { &prompts[own - first].ids[..] } else { &[] };
                    let answer = answers
                        .entry(own)
                        .or_insert_with(|| Answer::new(self.tokenizer, context, self.stops));
                    if answer.record(event)? {
                        orders.cancel(own);
                    }
                    answer.check(own + 1, self.dtype)?;
                }
            };
            self.finish(id + 1, prompt, &answer)?;
            take(answer.text);
        }
        Ok(())
    }

    fn finish(&self, number: usize, prompt: &Prompt, answer: &Answer) -> Result {
        let record = || Record {
            prompt_ids: &prompt.ids,
            ids: &answer.ids,
            text: self.tokenizer.map(|_| answer.text.as_str()),
            finish_reason: answer.finish_reason(),
            logprobs: prompt.sampling.logprobs.map(|_| answer.logprobs.iter().map(Chosen::from).collect()),
        };
        self.write(if self.json { serde_json::to_string(&record())? } else { String::new() } + "\n")?;
        if answer.stop == Some(Stop::Context) {
            let length = prompt.ids.len() + answer.ids.len();
            let limit = if length == self.context { "the model's context" } else { "the length limit" };
            eprintln!("note: prompt {number} stopped at {limit} of {length} tokens");
        }
        Ok(())
    }

    fn write(&self, text: String) -> Result {
        let (mut out, text) = (io::stdout(), if self.is_shown { without_controls(&text) } else { text });
        Ok(out.write_all(text.as_bytes()).and_then(|()| out.flush()).map_err(unwritable)?)
    }
}
