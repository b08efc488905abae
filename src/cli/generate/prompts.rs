//! From the prompts as the user gave them to token ids that the model accepts.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use serde_json::{Map, Value, json};
use shardstep::models::{Config, Result, Tokenizer};

use super::{lines, rows::Row};
use crate::cli::loading::MAX_BYTES_PER_TOKEN;

const NO_TOKENIZER: &str = "the model has no tokenizer.json, so it needs --prompt-ids";

/// One flag's worth of prompts.
pub enum PromptSource {
    Text(String),
    Ids(Vec<u32>),
    File(PathBuf),
}

/// What turns a model's prompts into ids.
pub struct Encoder<'a> {
    pub config: &'a Config,
    pub tokenizer: Option<&'a Tokenizer>,
    /// Whether each text is a user's message.
    pub chat: bool,
    /// The system message of each conversation that has none of its own.
    pub system: Option<&'a str>,
}

impl Encoder<'_> {
    /// The ids of every prompt, in order. Without sources, they come from standard input.
    pub fn encode(&self, sources: &[PromptSource]) -> Result<Vec<Vec<u32>>> {
        if sources.is_empty() {
            if io::stdin().is_terminal() {
                return Err("there is no prompt; give --prompt, --prompt-ids or --prompt-file".into());
            }
            return self.encode(&[PromptSource::File("-".into())]);
        }
        let mut prompts = Vec::new();
        for source in sources {
            let place = format!("prompt {}", prompts.len() + 1);
            match source {
                PromptSource::Text(text) => prompts.push(self.text(&place, text)?),
                PromptSource::Ids(ids) => prompts.push(self.checked(&place, ids.clone())?),
                PromptSource::File(path) => {
                    for (place, row) in lines::read(path)? {
                        prompts.push(match row {
                            Row::Text(text) => self.text(&place, &text)?,
                            Row::Conversation { messages, variables } => {
                                self.conversation(&place, messages, variables)?
                            }
                        });
                    }
                }
            }
        }
        Ok(prompts)
    }

    fn text(&self, place: &str, text: &str) -> Result<Vec<u32>> {
        self.tokenized(place, text.len(), |tokenizer| {
            let system = self.system.map(|system| ("system", system));
            let messages = Vec::from_iter(system.into_iter().chain([("user", text)]));
            if self.chat { tokenizer.chat(&messages) } else { tokenizer.encode(text) }
        })
    }

    fn conversation(
        &self,
        place: &str,
        mut messages: Vec<Value>,
        variables: Map<String, Value>,
    ) -> Result<Vec<u32>> {
        let bytes = messages.iter().filter_map(|message| message["content"].as_str()).map(str::len).sum();
        if !messages.iter().any(|message| message["role"] == "system" || message["role"] == "developer") {
            messages.splice(..0, self.system.map(|system| json!({"role": "system", "content": system})));
        }
        self.tokenized(place, bytes, |tokenizer| tokenizer.chat_with(messages, variables))
    }

    /// What `encode` makes of a text of so many `bytes`.
    fn tokenized(
        &self,
        place: &str,
        bytes: usize,
        encode: impl FnOnce(&Tokenizer) -> Result<Vec<u32>>,
    ) -> Result<Vec<u32>> {
        let context = self.config.context;
        if bytes == 0 {
            return Err(format!("{place} is empty").into());
        }
        if bytes > context * MAX_BYTES_PER_TOKEN {
            return Err(format!(
                "{place} has {bytes} bytes, too many for the model's context of {context} tokens"
            )
            .into());
        }
        let ids = encode(self.tokenizer.ok_or(NO_TOKENIZER)?);
        self.checked(place, ids.map_err(|error| format!("cannot tokenize {place}: {error}"))?)
    }

    fn checked(&self, place: &str, ids: Vec<u32>) -> Result<Vec<u32>> {
        self.config.check_prompt(place, &ids)?;
        Ok(ids)
    }
}
