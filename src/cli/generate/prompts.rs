//! From the prompts as the user gave them to token ids that the model accepts.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use shardstep::models::{Config, Result, Tokenizer};

use super::lines;

/// No real text has longer tokens on average, so a longer one is refused without the wait for its tokens.
const MAX_BYTES_PER_TOKEN: usize = 64;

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
                    for (place, text) in lines::read(path)? {
                        prompts.push(self.text(&place, &text)?);
                    }
                }
            }
        }
        Ok(prompts)
    }

    fn text(&self, place: &str, text: &str) -> Result<Vec<u32>> {
        let (bytes, context) = (text.len(), self.config.context);
        if bytes == 0 {
            return Err(format!("{place} is empty").into());
        }
        if bytes > context * MAX_BYTES_PER_TOKEN {
            return Err(format!(
                "{place} has {bytes} bytes, too many for the model's context of {context} tokens"
            )
            .into());
        }
        let tokenizer = self.tokenizer.ok_or(NO_TOKENIZER)?;
        let ids = if self.chat { tokenizer.chat(&[("user", text)]) } else { tokenizer.encode(text) };
        self.checked(place, ids.map_err(|error| format!("cannot tokenize {place}: {error}"))?)
    }

    fn checked(&self, place: &str, ids: Vec<u32>) -> Result<Vec<u32>> {
        self.config.check_prompt(place, &ids)?;
        Ok(ids)
    }
}
