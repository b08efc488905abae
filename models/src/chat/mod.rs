//! A checkpoint's chat template, rendered as transformers renders it.

mod jinja;
mod python;
#[cfg(test)]
mod tests;

use std::path::Path;

use minijinja::{Environment, context};
use serde_json::Value;

use crate::{
    Result, Tokenizer,
    config::{Fields, read_text},
    tokenizer::Controls,
};

const NAME: &str = "chat template";

/// Wraps a prompt as a user's message, followed by the start of the assistant's answer.
pub struct ChatTemplate<'a> {
    environment: Environment<'static>,
    controls: Controls<'a>,
}

impl<'a> ChatTemplate<'a> {
    /// Reads `chat_template.jinja` in a folder, or else the template in its `tokenizer_config.json`. The template's
    /// clock stands still at this moment, so that all prompts have one date.
    pub fn read(folder: &Path, tokenizer: &'a Tokenizer) -> Result<Self> {
        let settings = Fields::read(&folder.join("tokenizer_config.json"))?;
        let source = read_text(&folder.join("chat_template.jinja"))?
            .or_else(|| default_template(settings.as_ref()?.get("chat_template")?).map(str::to_owned))
            .ok_or_else(|| {
                format!(
                    "{} has no chat template, in chat_template.jinja or tokenizer_config.json",
                    folder.display()
                )
            })?;

        let mut environment = jinja::environment(jiff::ZonedDateTime::now().datetime());
        for (name, spelling) in tokenizer.named_tokens() {
            environment.add_global(name.clone(), spelling.as_str());
        }
        jinja::add_template(&mut environment, NAME, &source)
            .map_err(|error| format!("cannot parse the chat template of {}: {error}", folder.display()))?;
        Ok(ChatTemplate { environment, controls: Controls::new(tokenizer, &source) })
    }

    /// The ids of a conversation in which the user has said `message`. A special token's spelling within the message
    /// stays text.
    pub fn encode(&self, message: &str) -> Result<Vec<u32>> {
        self.controls.encode(message, |message| self.render(message))
    }

    fn render(&self, message: &str) -> Result<String> {
        let messages = vec![context! { role => "user", content => message }];
        let variables = context! { messages, add_generation_prompt => true, tools => (), documents => () };
        let text = self.environment.get_template(NAME)?.render(variables);
        Ok(text.map_err(|error| format!("the chat template failed: {error}"))?)
    }
}

/// The only template, or the default one of a named list.
fn default_template(templates: &Value) -> Option<&str> {
    match templates {
        Value::Array(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        template => template.as_str(),
    }
}
