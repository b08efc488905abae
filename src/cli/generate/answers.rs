//! Printing answers in the order of their prompts, as early as that order allows.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use serde::Serialize;
use shardstep::models::{Event, Result, Stop, TextStream, Tokenizer};

use crate::cli::output::{may_be_terminal, unwritable, without_controls};

/// A line of `--json`.
#[derive(Serialize)]
struct Record<'a> {
    prompt_ids: &'a [u32],
    ids: &'a [u32],
    text: Option<&'a str>,
}

/// What a prompt has been continued with so far.
struct Answer<'a> {
    stream: Option<TextStream<'a>>,
    ids: Vec<u32>,
    /// What is not printed yet. Without a tokenizer, this lists the ids.
    text: String,
    stop: Option<Stop>,
}

impl Answer<'_> {
    fn record(&mut self, event: Event) -> Result {
        if let Some(id) = event.token {
            match &mut self.stream {
                Some(_) if event.stop == Some(Stop::EndOfText) => {}
                Some(stream) => self.text += &stream.push(id)?,
                None => self.text += &format!("{}{id}", if self.ids.is_empty() { "" } else { "," }),
            }
            self.ids.push(id);
        }
        self.stop = event.stop;
        if let (Some(stream), Some(_)) = (&self.stream, self.stop) {
            self.text += &stream.pending()?;
        }
        Ok(())
    }
}

/// Streams the first unfinished answer, and holds back the later ones.
pub struct Printer<'a> {
    /// Whether the output may reach a terminal.
    is_shown: bool,
    json: bool,
    prompts: &'a [Vec<u32>],
    tokenizer: Option<&'a Tokenizer>,
    answers: BTreeMap<usize, Answer<'a>>,
    /// The prompt whose answer is being printed, and whether any of that has been.
    current: usize,
    begun: bool,
}

impl<'a> Printer<'a> {
    pub fn new(json: bool, prompts: &'a [Vec<u32>], tokenizer: Option<&'a Tokenizer>) -> Self {
        let is_shown = may_be_terminal();
        Printer { is_shown, json, prompts, tokenizer, answers: BTreeMap::new(), current: 0, begun: false }
    }

    pub fn record(&mut self, event: Event) -> Result {
        let answer = self.answers.entry(event.prompt).or_insert_with(|| Answer {
            stream: self.tokenizer.map(|tokenizer| tokenizer.stream(&self.prompts[event.prompt])),
            ids: Vec::new(),
            text: String::new(),
            stop: None,
        });
        answer.record(event)?;
        while self.print_current().map_err(unwritable)? {
            self.answers.remove(&self.current);
            (self.current, self.begun) = (self.current + 1, false);
        }
        Ok(())
    }

    /// Prints what can be printed of the current answer, and tells whether it is finished.
    fn print_current(&mut self) -> io::Result<bool> {
        let Some(answer) = self.answers.get_mut(&self.current) else { return Ok(false) };
        let (number, prompt_ids) = (self.current + 1, &self.prompts[self.current]);
        let mut printed = String::new();
        if !self.json {
            // Every line carries its prompt's number, so no generated text can pass for another answer.
            let label = if self.prompts.len() > 1 { format!("[{number}] ") } else { String::new() };
            let start = if std::mem::replace(&mut self.begun, true) { "" } else { &label };
            printed =
                format!("{start}{}", std::mem::take(&mut answer.text).replace('\n', &format!("\n{label}")));
        } else if answer.stop.is_some() {
            let text = answer.stream.is_some().then_some(answer.text.as_str());
            printed = serde_json::to_string(&Record { prompt_ids, ids: &answer.ids, text })?;
        }
        printed.extend(answer.stop.map(|_| '\n'));
        let mut out = io::stdout();
        out.write_all(if self.is_shown { without_controls(&printed) } else { printed }.as_bytes())?;
        out.flush()?;
        if answer.stop == Some(Stop::Context) {
            let length = prompt_ids.len() + answer.ids.len();
            eprintln!("note: prompt {number} stopped at the model's context of {length} tokens");
        }
        Ok(answer.stop.is_some())
    }
}
